"""Objectives for `(queries, list)` scores and grades, where the grade -1 is padding."""

import keras
import numpy as np
from keras import ops

from keras_boostres._checks import check_number
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives.objective import Objective
from keras_boostres.objectives.regression import Poisson


def gains(grades: Tensor) -> Tensor:
    """Return `2**grade - 1`, divided by the query's `2**top` so that no grade overflows."""
    grades = ops.maximum(grades, 0.0)
    top = ops.max(grades, axis=-1, keepdims=True)
    return ops.power(2.0, grades - top) - ops.power(2.0, -top)


def discounts(grades: Tensor, score: Tensor, k: int | None = None) -> Tensor:
    """Return `1 / log2(1 + rank)` of each document, and 0 past rank `k`. Ties keep their order."""
    key = ops.where(grades >= 0, -score, float("inf"))
    position = ops.cumsum(ops.ones_like(key), axis=-1)
    # Count the documents ahead of each, because TensorFlow's sort may not be stable.
    ahead = ops.logical_or(
        key[:, None, :] < key[:, :, None],
        ops.logical_and(
            key[:, None, :] == key[:, :, None], position[:, None, :] < position[:, :, None]
        ),
    )
    rank = 1 + ops.sum(ops.cast(ahead, key.dtype), axis=-1)
    discount = 1 / ops.log2(1 + rank)
    return discount if k is None else ops.where(rank <= k, discount, 0.0)


def dcg(grades: Tensor, score: Tensor, k: int | None = None) -> Tensor:
    """Return each query's discounted cumulative gain, in the units of `gains`."""
    return ops.sum(gains(grades) * discounts(grades, score, k), axis=-1)


def _differences(values: Tensor) -> Tensor:
    return values[:, :, None] - values[:, None, :]


@keras.saving.register_keras_serializable(package="keras_boostres")
class Pairwise(Objective):
    """The pairwise loss of RankNet (Burges and others, 2005).

    It is the mean of `log(1 + exp(-sigma * (s_i - s_j)))` over a query's pairs in which document i
    has the higher grade.

    Args:
        sigma: The scale of the differences between scores.

    Example:
        >>> grades, score = keras.ops.array([[1.0, 0.0, -1.0]]), keras.ops.zeros((1, 3))
        >>> round(float(kb.objectives.Pairwise().value(grades, score)[0]), 3)  # log(2)
        0.693
    """

    name = "pairwise"
    listwise = True

    def __init__(self, sigma: float = 1.0) -> None:
        check_number("sigma", sigma)
        self.sigma = sigma

    def pair_weights(self, y: Tensor, score: Tensor) -> Tensor:
        """Return `(queries, i, j)` weights, positive where document i should rank above j."""
        pairs = self._ordered_pairs(y)
        return pairs / ops.maximum(ops.sum(pairs, axis=(1, 2), keepdims=True), 1.0)

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        losses = ops.softplus(-self.sigma * _differences(score))
        return ops.sum(self.pair_weights(y, score) * losses, axis=(1, 2))

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        pulls = self.sigma * self.pair_weights(y, score) * self._wrong_order(score)
        return ops.sum(pulls, axis=1) - ops.sum(pulls, axis=2)

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        rho = self._wrong_order(score)
        terms = self.sigma**2 * self.pair_weights(y, score) * rho * (1 - rho)
        return ops.sum(terms, axis=1) + ops.sum(terms, axis=2)

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    def get_config(self) -> Config:
        return {"sigma": self.sigma}

    def _ordered_pairs(self, y: Tensor) -> Tensor:
        return ops.cast(ops.logical_and(_differences(y) > 0, y[:, None, :] >= 0), y.dtype)

    def _wrong_order(self, score: Tensor) -> Tensor:
        return ops.sigmoid(-self.sigma * _differences(score))


@keras.saving.register_keras_serializable(package="keras_boostres")
class LambdaRank(Pairwise):
    """`Pairwise`, with each pair weighted by the change in NDCG that swapping it would make.

    See "Learning to Rank with Nonsmooth Cost Functions" (Burges, Ragno and Le, 2006).

    Args:
        sigma: The scale of the differences between scores.

    Example:
        >>> grades, score = keras.ops.array([[1.0, 0.0, -1.0]]), keras.ops.zeros((1, 3))
        >>> round(float(kb.objectives.LambdaRank().pair_weights(grades, score)[0, 0, 1]), 3)
        0.369
    """

    name = "lambdarank"

    def pair_weights(self, y: Tensor, score: Tensor) -> Tensor:
        swaps = ops.abs(_differences(gains(y)) * _differences(discounts(y, score)))
        return self._ordered_pairs(y) * swaps / ops.maximum(dcg(y, y), 1e-12)[:, None, None]


@keras.saving.register_keras_serializable(package="keras_boostres")
class IDivergence(Poisson):
    """The generalised I-divergence `y log(y / p) - y + p`, of each grade y from `p = exp(score)`.

    It scores documents one by one, so it takes plain rows as well as lists. GrowNet's paper
    (Badirli and others, 2020) ranks with it.

    Example:
        >>> y, score = keras.ops.ones((1, 1)), keras.ops.zeros((1, 1))
        >>> float(kb.objectives.IDivergence().value(y, score)[0])
        0.0
    """

    name = "i_divergence"

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return super().value(y, score) + ops.sum(y * ops.log(ops.maximum(y, 1e-30)) - y, -1)
