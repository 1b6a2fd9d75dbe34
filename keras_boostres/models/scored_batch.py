"""Rows and padded lists, in the shapes that objectives take."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import replica_sum
from keras_boostres._typing import Tensor
from keras_boostres.data.datasets import Batch
from keras_boostres.data.passes import SAMPLE_ROWS
from keras_boostres.objectives import Objective


class ScoredBatch:
    """An objective on one batch. Scores and derivatives are `(rows, outputs)`, lists or not.

    Attributes:
        labels: In float32, with a last axis.
        weights: The weight of each entry of `value`: a row, or for a listwise objective a query.
            Padding has weight 0.
    """

    def __init__(self, objective: Objective, data: Any, is_lists: bool | None = None) -> None:
        self.objective = objective
        self.x, self.y, self.sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        labels = ops.cast(self.y, "float32")
        if len(labels.shape) == 1:
            labels = labels[:, None]
        weights = ops.ones_like(labels[:, :1])
        if self.sample_weight is not None:
            weights = ops.reshape(ops.cast(self.sample_weight, "float32"), (-1, 1))

        self._row_weights = weights
        if len(self.x.shape) == 3 if is_lists is None else is_lists:
            real = ops.cast(labels >= 0, "float32")
            self._row_weights = ops.reshape(weights * real, (-1, 1))
            if objective.listwise:
                weights = weights * ops.max(real, axis=1, keepdims=True)
            else:
                labels, weights = ops.reshape(labels * real, (-1, 1)), self._row_weights
        elif objective.listwise:
            raise ValueError(
                f"{type(objective).__name__} takes (queries, list, features): see "
                f"kb.data.query_batches. Received labels of shape {labels.shape}."
            )
        self.labels, self.weights = labels, weights[:, 0]
        self._count = ops.maximum(replica_sum(ops.sum(ops.cast(weights > 0, "float32"))), 1.0)

    def value(self, score: Tensor) -> Tensor:
        return self.objective.value(self.labels, self._shaped(score))

    def gradient(self, score: Tensor) -> Tensor:
        gradient = self.objective.gradient(self.labels, self._shaped(score))
        return ops.reshape(gradient, (-1, score.shape[-1]))

    def curvature(self, score: Tensor) -> Tensor:
        curvature = self.objective.curvature(self.labels, self._shaped(score))
        return ops.reshape(curvature, (-1, score.shape[-1]))

    def replica_mean(self, terms: Tensor) -> Tensor:
        """This replica's part of the weighted mean, over the whole batch, of terms a row."""
        return ops.sum(terms * self._row_weights) / self._count

    def loss(self, score: Tensor) -> Tensor:
        """This replica's part of the batch's mean loss, with the objective's own gradient."""
        settled = ops.stop_gradient(score)
        value = ops.sum(self.value(settled) * self.weights) / self._count
        return value + self.replica_mean(self.gradient(settled) * (score - settled))

    def _shaped(self, score: Tensor) -> Tensor:
        return ops.reshape(score, ops.shape(self.labels)) if self.objective.listwise else score


def sampled_rows(
    batches: Iterable[Batch], is_lists: Callable[[Any], bool], *, keep_features: bool
) -> Batch:
    """Return the features, `(rows, any)` labels and weights of rows that have some weight.

    One batch gives them all. A long stream gives a uniform sample, of up to twice `SAMPLE_ROWS`.
    """
    rng, rate, count = np.random.default_rng(0), 1.0, 0
    parts: list[list[np.ndarray]] = []
    for x, y, weights in batches:
        if count > 2 * SAMPLE_ROWS:
            is_kept = rng.random(count) < 0.5
            parts = [[np.concatenate(arrays)[is_kept] for arrays in zip(*parts, strict=True)]]
            rate, count = rate / 2, int(is_kept.sum())
        if is_lists(x):
            real = y >= 0
            x, y, weights = x[real], y[real], np.broadcast_to(weights[:, None], y.shape)[real]
        is_kept = (weights > 0) & (rng.random(len(weights)) < rate)
        parts.append([each[is_kept] for each in (x if keep_features else weights, y, weights)])
        count += int(is_kept.sum())
    if not count:
        raise ValueError("The training data has no row with a weight above zero.")
    x, y, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return x, y.reshape(count, -1).astype(float), weights.astype(float)
