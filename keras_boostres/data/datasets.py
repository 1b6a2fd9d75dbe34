"""NumPy batches, their form as tf.data, and their padding."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_boostres._backend.ops import replica_count
from keras_boostres._typing import Tensor

if TYPE_CHECKING:
    import tensorflow as tf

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
    import tensorflow as tf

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
    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=signature)
    steps = tf.data.INFINITE_CARDINALITY if source.num_batches is None else source.num_batches
    return without_autotune(dataset.apply(tf.data.experimental.assert_cardinality(steps)))


def from_passes(
    one_pass: Callable[[np.random.Generator], Iterator[Any]],
    specs: Sequence[tuple[Sequence[int | None], str]],
    steps: int | None,
    seed: int = 0,
) -> "tf.data.Dataset":
    """Return a dataset that calls `one_pass` for each epoch, with that epoch's random generator.

    Args:
        one_pass: A generator function that yields tuples of arrays.
        specs: Each array's shape, without the batch axis, and dtype.
        steps: The number of batches in a pass, if that is known.
        seed: The seed of all the passes.
    """
    import tensorflow as tf

    epochs = itertools.count()
    dataset = tf.data.Dataset.from_generator(
        lambda: one_pass(np.random.default_rng([seed, next(epochs)])),
        output_signature=tuple(tf.TensorSpec((None, *shape), dtype) for shape, dtype in specs),
    )
    if steps is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return without_autotune(dataset.prefetch(2))


def without_autotune(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """Switch tf.data's tuning off, since the end of a pass can wait a minute for its thread."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def row_chunks(count: int, size: int, rng: np.random.Generator | None) -> list[np.ndarray]:
    """Return row numbers in batches of `size`, shuffled by `rng` if there is one."""
    order = np.arange(count) if rng is None else rng.permutation(count)
    return np.split(order, range(size, count, size))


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
    import tensorflow as tf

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
