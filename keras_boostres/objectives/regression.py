"""Objectives for real values, counts and amounts."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._checks import check_integer, check_number
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives.objective import Objective


class _Regression(Objective):
    """An objective whose scores are in the targets' own units."""

    def __init__(self, *, num_outputs: int = 1) -> None:
        check_integer("num_outputs", num_outputs)
        self.num_outputs = num_outputs

    def in_units_of(self, unit: float | np.ndarray) -> Objective | None:
        return self if self.tree_loss else None  # a subclass with another `value` has none

    def curvature(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.ones_like(score)

    def scale(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        spread = np.sqrt(np.average((y - np.average(y, 0, weights)) ** 2, 0, weights))
        return np.where(spread > 0, spread, 1.0)

    def check_labels(self, y: np.ndarray) -> None:
        super().check_labels(y)
        if y.shape[1] != self.num_outputs:
            raise ValueError(
                f"The objective has num_outputs={self.num_outputs}. "
                f"Received {y.shape[1]} targets a row."
            )

    def get_config(self) -> Config:
        return {"num_outputs": self.num_outputs}


@keras.saving.register_keras_serializable(package="keras_boostres")
class SquaredError(_Regression):
    """The loss `(score - y)**2 / 2`, which is least at the mean of the target.

    Args:
        num_outputs: The number of targets in a row. Their losses are added up.

    Example:
        >>> y, weights = np.array([[1.0], [2.0], [9.0]]), np.ones(3)
        >>> kb.objectives.SquaredError().baseline(y, weights)
        array([4.])
    """

    name = "squared_error"
    tree_loss = {"loss": "squared_error"}

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(ops.square(score - y), -1) / 2

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return score - y

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.average(y, 0, weights)


@keras.saving.register_keras_serializable(package="keras_boostres")
class Huber(_Regression):
    """Squared error for small errors and absolute error for large ones (Huber, 1964).

    Args:
        delta: The error, in the targets' units, at which the one becomes the other. It is one
            number, or a list with one for each target.
        num_outputs: The number of targets in a row.

    Example:
        >>> y, score = keras.ops.zeros((1, 1)), keras.ops.array([[3.0]])
        >>> float(kb.objectives.Huber(1.0).value(y, score)[0])
        2.5
    """

    name = "huber"
    tree_loss = {"loss": "absolute_error"}  # scikit-learn's nearest loss

    def __init__(self, delta: float | list[float] = 1.0, *, num_outputs: int = 1) -> None:
        super().__init__(num_outputs=num_outputs)
        deltas = delta if isinstance(delta, list) else [delta] * num_outputs
        if len(deltas) != num_outputs:
            raise ValueError(f"`delta` needs {num_outputs} numbers, or one. Received: {delta}.")
        for each in deltas:
            check_number("delta", each)
        self.delta = delta

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        clipped = self.gradient(y, score)
        return ops.sum(clipped * (score - y - clipped / 2), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        delta = ops.convert_to_tensor(self.delta, score.dtype)
        return ops.clip(score - y, -delta, delta)

    def in_units_of(self, unit: float | np.ndarray) -> Objective | None:
        if not super().in_units_of(unit):
            return None
        config = self.get_config() | {"delta": np.divide(self.delta, unit).tolist()}
        return self if np.all(unit == 1) else self.from_config(config)

    def balancing_units(self, spreads: np.ndarray) -> np.ndarray:
        return np.sqrt(spreads * np.minimum(spreads, self.delta))

    def get_config(self) -> Config:
        return {**super().get_config(), "delta": self.delta}


@keras.saving.register_keras_serializable(package="keras_boostres")
class Quantile(_Regression):
    """The pinball loss, which is least at a quantile of the target (Koenker and Bassett, 1978).

    Args:
        quantile: The level, between 0 and 1.
        num_outputs: The number of targets in a row.

    Example:
        >>> y, weights = np.array([[1.0], [2.0], [9.0]]), np.ones(3)
        >>> kb.objectives.Quantile(0.5).baseline(y, weights)
        array([2.])
    """

    name = "quantile"

    def __init__(self, quantile: float = 0.5, *, num_outputs: int = 1) -> None:
        super().__init__(num_outputs=num_outputs)
        check_number("quantile", quantile, 0, 1)
        self.quantile = quantile

    @property
    def tree_loss(self) -> dict[str, Any]:  # type: ignore[override]
        return {"loss": "quantile", "quantile": self.quantile}

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum((score - y) * self.gradient(y, score), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.cast(score > y, score.dtype) - self.quantile

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.zeros_like(score)

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.quantile(y, self.quantile, 0, weights=weights, method="inverted_cdf")

    def get_config(self) -> Config:
        return {**super().get_config(), "quantile": self.quantile}


class _LogLinked(Objective):
    """An objective for targets of 0 or more, whose score is the logarithm of their mean."""

    link_name = "exponential"

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(np.average(y, 0, weights), 1e-9))

    def check_labels(self, y: np.ndarray) -> None:
        super().check_labels(y)
        if y.min() < 0:
            name = type(self).__name__
            raise ValueError(f"{name} labels must not be negative. Received: {y.min()}.")


@keras.saving.register_keras_serializable(package="keras_boostres")
class Poisson(_LogLinked):
    """The loss `exp(score) - y * score`, for counts. Predictions are `exp(score)`.

    Example:
        >>> y, score = keras.ops.array([[3.0]]), keras.ops.zeros((1, 1))
        >>> float(kb.objectives.Poisson().gradient(y, score)[0, 0])
        -2.0
    """

    name = "poisson"
    tree_loss = {"loss": "poisson"}

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(self.link(score) - y * score, -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return self.link(score) - y

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        return self.link(score)


@keras.saving.register_keras_serializable(package="keras_boostres")
class Tweedie(_LogLinked):
    """The Tweedie loss, for amounts that are often zero, such as the cost of claims.

    It is `mu**(2 - p) / (2 - p) - y * mu**(1 - p) / (1 - p)`. Predictions are `mu = exp(score)`.

    Args:
        power: p, between Poisson's 1 and gamma's 2. The variance grows as `mu**p`.

    Example:
        >>> y, score = keras.ops.zeros((1, 1)), keras.ops.zeros((1, 1))
        >>> float(kb.objectives.Tweedie(1.5).value(y, score)[0])
        2.0
    """

    name = "tweedie"
    tree_loss = {"loss": "poisson"}  # scikit-learn's nearest: both are least at the mean

    def __init__(self, power: float = 1.5) -> None:
        check_number("power", power, 1, 2)
        self.power = power

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        own, observed = self._terms(y, score)
        return ops.sum(own / (2 - self.power) - observed / (1 - self.power), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        own, observed = self._terms(y, score)
        return own - observed

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        own, observed = self._terms(y, score)
        return (2 - self.power) * own - (1 - self.power) * observed

    def get_config(self) -> Config:
        return {"power": self.power}

    def _terms(self, y: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
        return ops.exp((2 - self.power) * score), y * ops.exp((1 - self.power) * score)


@keras.saving.register_keras_serializable(package="keras_boostres")
class Gamma(Objective):
    """The loss `score + y / mu`, for positive amounts. Predictions are `mu = exp(score)`.

    Example:
        >>> y, weights = np.array([[1.0], [2.0], [9.0]]), np.ones(3)
        >>> np.exp(kb.objectives.Gamma().baseline(y, weights)).round(3)
        array([4.])
    """

    name = "gamma"
    link_name = "exponential"
    tree_loss = {"loss": "gamma"}

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(score + y * ops.exp(-score), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return 1 - y * ops.exp(-score)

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
