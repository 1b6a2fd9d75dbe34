"""The base of every objective."""

from typing import Any, Self

import numpy as np
import scipy.optimize
from keras import ops

from keras_boostres._backend import gradients
from keras_boostres._typing import Config, Tensor


class Objective:
    """A loss of raw scores, with all that boosting needs to know about it.

    Scores have the shape `(rows, num_outputs)`, and labels `(rows, any)`, both in float32. To
    write your own, define `value` in `keras.ops`; the rest has defaults, from autodiff. To save it
    with a model, register it with Keras and return its arguments from `get_config`.

    Attributes:
        num_outputs: Scores a row.
        num_classes: A classifier's classes, or None.
        listwise: Whether scores and labels are `(queries, list)`, with label -1 as padding.

    Example:
        >>> class LogCosh(kb.objectives.Objective):
        ...     def value(self, y, score):
        ...         return keras.ops.sum(keras.ops.log(keras.ops.cosh(score - y)), -1)
        >>> float(LogCosh().hessian(keras.ops.zeros((1, 1)), keras.ops.zeros((1, 1)))[0, 0])
        1.0
    """

    num_outputs: int = 1
    num_classes: int | None = None
    listwise: bool = False

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        """The loss of each row, or of each query."""
        raise NotImplementedError(f"{type(self).__name__} must define `value(y, score)`.")

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        """The derivative of `value` by each score."""
        return gradients(lambda s: (ops.sum(self.value(y, s[0])), None), [score])[0][0]

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        """The second derivative of `value` by each score."""

        def diagonal(k: int) -> Tensor:
            slopes, _ = gradients(lambda s: (ops.sum(self.gradient(y, s[0])[:, k]), None), [score])
            return slopes[0][:, k]

        return ops.stack([diagonal(k) for k in range(score.shape[-1])], axis=-1)

    def curvature(self, y: Tensor, score: Tensor) -> Tensor:
        """The positive stand-in for `hessian` that a second-order stage uses."""
        return ops.maximum(self.hessian(y, score), 1e-6)

    def link(self, score: Tensor) -> Tensor:
        """Predictions from scores."""
        return score

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The constant scores of least loss."""
        labels, scale = ops.convert_to_tensor(y, "float32"), self.scale(y, weights)

        def loss_and_slope(constant: np.ndarray) -> tuple[float, np.ndarray]:
            score = ops.convert_to_tensor(np.tile(constant * scale, (len(y), 1)), "float32")
            loss, slope = (
                np.average(ops.convert_to_numpy(function(labels, score)), 0, weights)
                for function in (self.value, self.gradient)
            )
            return float(loss), slope * scale

        start = np.zeros(self.num_outputs)
        return scipy.optimize.minimize(loss_and_slope, start, jac=True).x * scale

    def scale(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The size of a typical score, by which learners' outputs are multiplied."""
        return np.ones(self.num_outputs)

    def check_labels(self, y: np.ndarray) -> None:
        """Raise ValueError for labels that the loss is not defined on."""
        if not np.isfinite(y).all():
            raise ValueError("Labels must be finite. Received NaN or infinity.")

    def get_config(self) -> Config:
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)
