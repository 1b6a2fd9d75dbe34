"""NumPy batches as tf.data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import tensorflow as tf

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, labels, weights


def as_batch(x: ArrayLike, y: ArrayLike | None, weights: ArrayLike | None = None) -> Batch:
    # Row-major, or taking a batch from the values of a DataFrame would copy them all.
    features, labels = np.asarray(x, "float32", order="C"), np.asarray(y, "float32")
    weights = np.asarray(np.ones(len(features)) if weights is None else weights, "float32")
    if not (labels.ndim and 0 < len(features) == len(labels) and weights.shape == labels.shape[:1]):
        raise ValueError(
            "Features, labels and weights need one entry a row, and at least one row. "
            f"Received shapes: {features.shape}, {labels.shape} and {weights.shape}."
        )
    if not (weights.min() >= 0 and weights.sum() < np.inf):
        raise ValueError("Sample weights must be finite and non-negative.")
    return features, labels, weights


def from_passes(
    one_pass: Callable[[np.random.Generator], Iterator[Any]],
    specs: Sequence[tuple[Sequence[int | None], str]],
    steps: int | None,
    seed: int = 0,
    epoch: int | None = None,
) -> "tf.data.Dataset":
    """A dataset that calls `one_pass` for each epoch, with that epoch's random generator.

    Args:
        one_pass: Yields tuples of arrays.
        specs: Each array's shape, without the batch axis, and dtype.
        steps: Batches a pass, if that is known.
        seed: Decides all the passes.
        epoch: Give that one pass every time.
    """
    import tensorflow as tf

    epochs = itertools.count() if epoch is None else itertools.repeat(epoch)
    dataset = tf.data.Dataset.from_generator(
        lambda: one_pass(np.random.default_rng([seed, next(epochs)])),
        output_signature=tuple(tf.TensorSpec((None, *shape), dtype) for shape, dtype in specs),
    )
    if steps is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return without_autotune(dataset.prefetch(2))


def without_autotune(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """The end of a pass can wait for tf.data's tuning thread, which sleeps for up to a minute."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def row_chunks(count: int, size: int, rng: np.random.Generator | None) -> list[np.ndarray]:
    """Row numbers in batches of `size`, shuffled by `rng` if there is one."""
    order = np.arange(count) if rng is None else rng.permutation(count)
    return np.split(order, range(size, count, size))
