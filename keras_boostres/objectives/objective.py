"""The base class of objectives, and their look-up by name."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import keras
import numpy as np
import scipy.optimize
from keras import ops

from keras_boostres._backend.ops import gradients
from keras_boostres._checks import check_choice
from keras_boostres._typing import Config, Tensor

LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda score: score,
    "exponential": ops.exp,
    "logistic": lambda score: ops.sigmoid(ops.concatenate([-score, score], -1)),
    "softmax": ops.softmax,
    "sigmoid": ops.sigmoid,
}
BY_NAME: dict[str, type["Objective"]] = {}


class Objective:
    """A loss of raw scores, with all that boosting needs to know about it.

    Scores have the shape `(rows, num_outputs)`, and labels `(rows, any)`, both in float32. To
    write your own, define `value` in `keras.ops`; the rest has defaults, from autodiff. To save it
    with a model, register it with Keras and return its arguments from `get_config`.

    Attributes:
        num_outputs: The number of scores for each row.
        num_classes: The number of a classifier's classes, or None.
        listwise: Whether scores and labels are `(queries, list)`, with label -1 as padding.
        name: The name that `kb.objectives.get` knows it by.
        link_name: Which function `link` is: "identity", "exponential", "logistic", "softmax" or
            "sigmoid". Set it, or override `link`, which makes it None.
        tree_loss: The arguments that give scikit-learn's histogram boosting the same loss, or
            None. Overriding `value` or `link` makes it None, unless you set it too.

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
    name: ClassVar[str | None] = None
    link_name: str | None = "identity"
    tree_loss: dict[str, Any] | None = None

    @property
    def keras_losses(self) -> tuple[str, ...]:
        """The names of the same loss in Keras, which `compile` accepts."""
        of_classes = ("sparse_categorical_crossentropy", "categorical_crossentropy")
        is_binary = self.link_name in ("logistic", "sigmoid")
        return (of_classes if self.num_classes else ()) + ("binary_crossentropy",) * is_binary

    def __init_subclass__(cls) -> None:
        # A subclass that replaces a method must not inherit its parent's description of it.
        own = vars(cls)
        if "link" in own and "link_name" not in own:
            cls.link_name = None
        if own.keys() & {"value", "link"} and "tree_loss" not in own:
            cls.tree_loss = None
        if own.get("name") and cls.__module__.startswith(f"{__package__}."):
            BY_NAME[own["name"]] = cls

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        """Return the loss of each row, or of each query."""
        raise NotImplementedError(f"{type(self).__name__} must define `value(y, score)`.")

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        """Return the derivative of `value` by each score."""
        return gradients(lambda s: (ops.sum(self.value(y, s[0])), None), [score])[0][0]

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        """Return the second derivative of `value` by each score."""

        def diagonal(k: int) -> Tensor:
            second, _ = gradients(lambda s: (ops.sum(self.gradient(y, s[0])[:, k]), None), [score])
            return second[0][:, k]

        return ops.stack([diagonal(k) for k in range(score.shape[-1])], axis=-1)

    def curvature(self, y: Tensor, score: Tensor) -> Tensor:
        """Return the positive stand-in for `hessian` that a second-order stage uses."""
        return ops.maximum(self.hessian(y, score), 1e-6)

    def link(self, score: Tensor) -> Tensor:
        """Turn scores into predictions."""
        return LINKS[self.link_name or "identity"](score)

    def has_link(self, name: str) -> bool:
        """Return whether `link` is the function of this name, such as "identity"."""
        if self.link_name is not None:
            return self.link_name == name
        # An overridden `link` has no name, so compare its values.
        score = ops.tile(ops.linspace(-3.0, 3.0, 7)[:, None], (1, self.num_outputs))
        return np.allclose(*(ops.convert_to_numpy(f(score)) for f in (self.link, LINKS[name])))

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the constant scores that have the least weighted loss on these labels."""
        labels, scale = ops.convert_to_tensor(y, "float32"), self.scale(y, weights)

        def loss_and_gradient(constant: np.ndarray) -> tuple[float, np.ndarray]:
            score = ops.convert_to_tensor(np.tile(constant * scale, (len(y), 1)), "float32")
            loss, gradient = (
                np.average(ops.convert_to_numpy(function(labels, score)), 0, weights)
                for function in (self.value, self.gradient)
            )
            return float(loss), gradient * scale

        start = np.zeros(self.num_outputs)
        return scipy.optimize.minimize(loss_and_gradient, start, jac=True).x * scale

    def scale(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the size of a typical score, by which learners' outputs are multiplied."""
        return np.ones(self.num_outputs)

    def in_units_of(self, unit: float | np.ndarray) -> "Objective | None":
        """Return the same objective for the targets `(y - offset) / unit`.

        Only a loss of `score - y` alone has one. Any other returns None.
        """
        return None

    def balancing_units(self, spreads: np.ndarray) -> np.ndarray:
        """Return a unit for each target of these spreads, in which all have about the same loss."""
        return spreads

    def check_labels(self, y: np.ndarray) -> None:
        """Raise ValueError for labels that the loss is not defined on."""
        if not np.isfinite(y).all():
            raise ValueError("Labels must be finite. Received NaN or infinity.")

    def get_config(self) -> Config:
        """Return the constructor's arguments."""
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make the objective from what `get_config` returned."""
        return cls(**config)


def get(
    objective: str | Objective | Config,
    *,
    num_classes: int | None = None,
    num_outputs: int | None = None,
) -> Objective:
    """Return an objective, given its name, its serialised form, or the objective itself.

    Args:
        objective: The `name` of one of this package's classes, such as "squared_error".
        num_classes: The number of classes, which "multiclass" needs.
        num_outputs: The number of targets in a row, for "multilabel" or a regression.

    Example:
        >>> kb.objectives.get("multiclass", num_classes=3).num_outputs
        3
    """
    if isinstance(objective, dict):
        found = keras.saving.deserialize_keras_object(objective)
    elif isinstance(objective, Objective):
        found = objective
    else:
        check_choice("objective", objective, BY_NAME)
        kind = BY_NAME[objective]
        sizes = {"num_classes": num_classes, "num_outputs": num_outputs}
        found = kind(
            **{
                name: sizes[name]
                for name, parameter in inspect.signature(kind).parameters.items()
                if name in sizes and (sizes[name] or parameter.default is parameter.empty)
            }
        )
    for name, asked in [("num_classes", num_classes), ("num_outputs", num_outputs)]:
        if asked not in (None, getattr(found, name)):
            raise ValueError(
                f"{type(found).__name__} has {name}={getattr(found, name)}. "
                f"Received: {name}={asked}."
            )
    return found
