"""The parts of NDCG, on `(queries, list)` tensors whose padding has the label -1."""

from keras import ops

from keras_boostres._typing import Tensor


def gains(grades: Tensor) -> Tensor:
    """`2**grade - 1`, divided by the query's `2**top` so that large grades do not overflow."""
    grades = ops.maximum(grades, 0.0)
    top = ops.max(grades, axis=-1, keepdims=True)
    return ops.power(2.0, grades - top) - ops.power(2.0, -top)


def discounts(grades: Tensor, score: Tensor, k: int | None = None) -> Tensor:
    """`1 / log2(1 + rank)` of each document by `score`; 0 past rank `k`. Ties keep their order."""
    key = ops.where(grades >= 0, -score, float("inf"))
    position = ops.cumsum(ops.ones_like(key), axis=-1)
    # Counted, because TensorFlow's sort does not promise to be stable.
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
    return ops.sum(gains(grades) * discounts(grades, score, k), axis=-1)
