from typing import Self

import keras
import numpy as np
import scipy.special
from keras import ops

from keras_boostres._checks import check_integer
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives.objective import Objective


@keras.saving.register_keras_serializable(package="keras_boostres")
class Multilabel(Objective):
    """The sum of `num_outputs` binary log losses. Predictions are a probability a label."""

    name = "multilabel"
    link_name = "sigmoid"

    def __init__(self, num_outputs: int) -> None:
        check_integer("num_outputs", num_outputs)
        self.num_outputs = num_outputs

    @classmethod
    def _for_outputs(cls, num_classes: int | None, num_outputs: int | None) -> Self:
        return cls(num_outputs)  # type: ignore[arg-type]

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(ops.softplus(score) - y * score, -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sigmoid(score) - y

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sigmoid(score) * ops.sigmoid(-score)

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return scipy.special.logit(np.average(y, 0, weights).clip(1e-6, 1 - 1e-6))

    def check_labels(self, y: np.ndarray) -> None:
        if y.shape[1] != self.num_outputs or not (y.min() >= 0 and y.max() <= 1):
            raise ValueError(
                f"Labels must be {self.num_outputs} numbers from 0 to 1 a row. "
                f"Received shape {y.shape} with the values {np.unique(y)[:10]}."
            )

    def get_config(self) -> Config:
        return {"num_outputs": self.num_outputs}
