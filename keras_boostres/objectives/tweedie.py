"""Objectives for amounts that are never negative, such as the cost of claims."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._checks import check_number
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives.objective import Objective


@keras.saving.register_keras_serializable(package="keras_boostres")
class Tweedie(Objective):
    """`mu**(2 - p) / (2 - p) - y * mu**(1 - p) / (1 - p)`. Predictions are `mu = exp(score)`.

    Args:
        power: p, between Poisson's 1 and gamma's 2. The variance grows as `mu**p`.
    """

    name = "tweedie"
    link_name = "exponential"

    def __init__(self, power: float = 1.5) -> None:
        check_number("power", power, 1, 2)
        self.power = power

    @property
    def tree_loss(self) -> dict[str, Any]:  # type: ignore[override]
        return {"loss": "poisson"}  # the nearest that it has: both are least at the mean

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        own, observed = self._terms(y, score)
        return ops.sum(own / (2 - self.power) - observed / (1 - self.power), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        own, observed = self._terms(y, score)
        return own - observed

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        own, observed = self._terms(y, score)
        return (2 - self.power) * own - (1 - self.power) * observed

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(np.average(y, 0, weights), 1e-9))

    def check_labels(self, y: np.ndarray) -> None:
        super().check_labels(y)
        if y.min() < 0:
            raise ValueError(f"Tweedie labels must not be negative. Received: {y.min()}.")

    def get_config(self) -> Config:
        return {"power": self.power}

    def _terms(self, y: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
        return ops.exp((2 - self.power) * score), y * ops.exp((1 - self.power) * score)


@keras.saving.register_keras_serializable(package="keras_boostres")
class Gamma(Objective):
    """`score + y / mu`, for positive amounts. Predictions are `mu = exp(score)`."""

    name = "gamma"
    link_name = "exponential"
    tree_loss = {"loss": "gamma"}

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(score + y * ops.exp(-score), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return 1 - y * ops.exp(-score)

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        return y * ops.exp(-score)

    def curvature(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.ones_like(score)  # the Hessian's expectation

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.average(y, 0, weights))

    def check_labels(self, y: np.ndarray) -> None:
        super().check_labels(y)
        if y.min() <= 0:
            raise ValueError(
                f"Gamma labels must be positive; 'tweedie' takes zeros. Received: {y.min()}."
            )
