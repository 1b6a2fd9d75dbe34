"""NumPy batches, their form as tf.data, and their padding."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_boostres._backend import tf
from keras_boostres._backend.ops import replica_count
from keras_boostres._typing import Tensor

Batch = tuple[Any, np.ndarray, np.ndarray]  # features, labels, weights


def as_batch(
    x: Any, y: ArrayLike | None, weights: ArrayLike | None = None, *, exact: bool = False
) -> Batch:
    """Check features, labels and weights, and return them as float32 arrays.

    `x` is an array, or a dict of them. With `exact`, its integers and text stay as they are.
    """
    named = x if isinstance(x, Mapping) else {"": x}
    arrays = {name: _as_input(values, exact) for name, values in named.items()}
    labels, shapes = np.asarray(y, "float32"), [array.shape for array in arrays.values()]
    weights = np.asarray(np.ones(labels.shape[:1]) if weights is None else weights, "float32")
    if not (
        weights.ndim == 1 and {s[:1] for s in [*shapes, labels.shape]} == {weights.shape} != {(0,)}
    ):
        raise ValueError(
            "Features, labels and weights need one entry a row, and at least one row. "
            f"Received shapes: {', '.join(map(str, shapes))}, {labels.shape} and {weights.shape}."
        )
    if not (weights.min() >= 0 and weights.sum() < np.inf):
        raise ValueError("Sample weights must be finite and non-negative.")
    return arrays if isinstance(x, Mapping) else arrays[""], labels, weights


def _as_input(values: ArrayLike, exact: bool) -> np.ndarray:
    array = np.asarray(values)
    is_text = array.size > 0 and isinstance(array.flat[0], str | bytes)
    keeps_dtype = exact and (is_text or array.dtype.kind in "iub")
    # A DataFrame's values are column-major, and taking a batch of those would copy them all.
    return np.asarray(array, None if keeps_dtype else "float32", order="C")


def from_py_dataset(source: Any) -> "tf.data.Dataset":
    """Return a `keras.utils.PyDataset`'s batches in order. Each pass is one of its epochs."""

    def one_pass() -> Iterator[Any]:
        source.on_epoch_begin()
        for index in itertools.islice(itertools.count(), source.num_batches):
            batch = keras.tree.lists_to_tuples(source[index])
            if index + 1 == source.num_batches:  # Keras may never ask for what follows the last
                batch = copy.deepcopy(batch)  # in case the source shuffles its arrays in place
                source.on_epoch_end()
            yield batch

    def spec(array: Any) -> tf.TensorSpec:
        tensor = tf.convert_to_tensor(array)
        return tf.TensorSpec((None, *tensor.shape[1:]), tensor.dtype)

    signature = tf.nest.map_structure(spec, keras.tree.lists_to_tuples(source[0]))
    steps = tf.data.INFINITE_CARDINALITY if source.num_batches is None else source.num_batches
    return from_generator(one_pass, signature, steps)


def from_generator(
    one_pass: Callable[[], Iterator[Any]], signature: Any, steps: int
) -> "tf.data.Dataset":
    """Return a dataset that calls `one_pass` for each epoch, and knows that it yields `steps`."""
    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=signature)
    return without_autotune(dataset.apply(tf.data.experimental.assert_cardinality(steps)))


def without_autotune(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """Switch tf.data's tuning off, since the end of a pass can wait a minute for its thread."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Split rows into batches of `size`, of which the last may be smaller."""
    return np.split(rows, range(size, len(rows), size))


def evenly_shared(rows: int) -> int:
    """Round a number of rows up to one that the replicas can share evenly."""
    return -(-rows // replica_count()) * replica_count()


def padded(batches: "tf.data.Dataset", size: int | None) -> "tf.data.Dataset":
    """Return batches of (x, y, weights), filled up by repeating their own rows at weight 0.

    XLA compiles anew for each shape of batch, and a TPU takes only one.

    Args:
        batches: A dataset of (x, y) or (x, y, weights).
        size: The rows of every batch, or None for each one's next power of two.
    """

    @tf.autograph.experimental.do_not_convert
    def pad(x: Tensor, y: Tensor, weights: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
        count = tf.shape(y)[0]
        powers = tf.constant([2**power for power in range(3, 31)])
        indices = tf.range(size or tf.reduce_min(powers[powers >= count]))
        weights = tf.ones([count]) if weights is None else tf.reshape(weights, [-1])
        x, y, weights = tf.nest.map_structure(
            lambda part: tf.ensure_shape(tf.gather(part, indices % count), [size, *part.shape[1:]]),
            (x, y, tf.cast(weights, "float32")),
        )
        return x, y, tf.where(indices < count, weights, 0.0)

    return batches.map(pad)
