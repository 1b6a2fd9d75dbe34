"""Documents grouped into padded lists."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_boostres._backend import is_tf_dataset, require_tensorflow, tf
from keras_boostres._backend.ops import takes_any_shape
from keras_boostres._checks import check_integer
from keras_boostres.data.datasets import (
    Batch,
    as_batch,
    evenly_shared,
    from_generator,
    in_batches,
    padded,
)

MAX_QUERY_LENGTH = 4096
_MAX_PAIRS_PER_BATCH = 2**20


def query_batches(
    x: ArrayLike,
    y: ArrayLike,
    qid: ArrayLike,
    *,
    batch_size: int | None = None,
    sample_weight: ArrayLike | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> "tf.data.Dataset":
    """Return batches of (features, grades, weights) for ranking, with a list for each query.

    Queries are bucketed by length and padded with the grade -1. A batch of long queries holds
    fewer of them, which bounds the memory that their pairs take. In the scope of a TPU's strategy
    all batches have one shape, and the last is filled up with queries of weight 0.

    Args:
        x: The `(documents, features)` matrix.
        y: Each document's grade, from 0.
        qid: Each document's query. A query has up to 4,096 rows, which need not be adjacent.
        batch_size: The largest number of queries in a batch. By default it is up to 16, and small
            enough to give a pass the 30 steps that a new learner needs.
        sample_weight: A weight for each document. A query's weight is the mean of its documents'.
        shuffle: Whether each pass draws a random order of queries.
        seed: The seed of all the passes.

    Example:
        >>> batches = kb.data.query_batches(np.ones((3, 5)), [1, 0, 2], list("aba"), batch_size=2)
        >>> next(batches.as_numpy_iterator())[1][:, :3]
        array([[ 1.,  2., -1.],
               [ 0., -1., -1.]], dtype=float32)
    """
    require_tensorflow("`query_batches`")
    features, grades, weights = as_batch(x, y, sample_weight)
    if not (np.shape(qid) == grades.shape == features.shape[:-1] and grades.min() >= 0):
        raise ValueError(
            "Ranking needs one query, and one grade of 0 or more, for each row of features. "
            f"Received shapes {np.shape(qid)} and {grades.shape}, and grades from {grades.min()}."
        )
    buckets = _buckets(qid, one_length=not takes_any_shape())
    if batch_size is None:
        batch_size = int(np.clip(sum(map(len, buckets.values())) // 30, 1, 16))
    check_integer("batch_size", batch_size)
    sizes = {length: min(batch_size, _MAX_PAIRS_PER_BATCH // length**2) or 1 for length in buckets}
    fixed_length = None if takes_any_shape() else max(buckets)
    epochs = itertools.count()

    def plan(rng: np.random.Generator | None) -> list[np.ndarray]:
        return [
            batch
            for length, lists in buckets.items()
            for batch in in_batches(lists if rng is None else rng.permutation(lists), sizes[length])
        ]

    def one_pass() -> Iterator[Batch]:
        rng = np.random.default_rng([seed, next(epochs)])
        batches = plan(rng if shuffle else None)
        if shuffle:
            rng.shuffle(batches)
        for rows in batches:
            real = rows >= 0
            query_weights = (weights[rows] * real).sum(1) / real.sum(1)
            yield features[rows] * real[..., None], np.where(real, grades[rows], -1), query_weights

    shapes = [None, fixed_length, features.shape[1]], [None, fixed_length], [None]
    signature = tuple(map(tf.TensorSpec, shapes))
    batches = from_generator(one_pass, signature, len(plan(None))).prefetch(2)
    return padded(batches, evenly_shared(sizes[fixed_length])) if fixed_length else batches


def has_lists_of_several_lengths(
    data: Any, is_lists: Callable[[Any], bool], steps: int | None
) -> bool:
    """Return whether `data` is a dataset whose first `steps` batches could not be joined."""
    if not is_tf_dataset(data):
        return False
    first = keras.tree.flatten(data.element_spec)[0]
    if first.shape.rank != 3 or first.shape[1] is not None or not is_lists(first):
        return False
    batches = data.take(-1 if steps is None else steps)
    return len({keras.tree.flatten(batch)[0].shape[1] for batch in batches}) > 1


def _buckets(qid: ArrayLike, one_length: bool) -> dict[int, np.ndarray]:
    """Pad each query's row numbers with -1 to a power of two, and group them by that length."""
    _, query_of_row, sizes = np.unique(qid, return_inverse=True, return_counts=True)
    if sizes.max() > MAX_QUERY_LENGTH:
        raise ValueError(
            f"A query has {sizes.max():,} documents, and the limit is {MAX_QUERY_LENGTH:,}."
        )
    buckets: dict[int, list[np.ndarray]] = {}
    for rows in np.split(np.argsort(query_of_row, kind="stable"), np.cumsum(sizes)[:-1]):
        length = max(8, 2 ** math.ceil(math.log2(sizes.max() if one_length else len(rows))))
        filled = np.pad(rows, (0, length - len(rows)), constant_values=-1)
        buckets.setdefault(length, []).append(filled)
    return {length: np.stack(lists) for length, lists in buckets.items()}
