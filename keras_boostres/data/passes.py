"""Training data that a growing model can pass over again and again.

On TensorFlow every pass is a `tf.data.Dataset`, which is quicker there than Keras's own adapters
and can be padded for a strategy. On other backends, only a source that is a `tf.data.Dataset`
itself needs TensorFlow.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_boostres._backend import is_tf_dataset, tf
from keras_boostres._backend.ops import has_strategy, safe_to_distribute
from keras_boostres._checks import check_integer
from keras_boostres._typing import Shape, Tensor
from keras_boostres.data.datasets import (
    Batch,
    as_batch,
    evenly_shared,
    from_generator,
    from_py_dataset,
    in_batches,
    padded,
    without_autotune,
)

SAMPLE_ROWS = 50_000  # enough rows of a stream to scale a model by
ClassWeights = dict[float, float]
_ENDLESS = "An endless dataset needs `steps_per_epoch`: the batches in a pass."


class Passes:
    """One kind of source.

    Attributes:
        length: The batches in a pass, or None if that is unknown.
    """

    length: int | None

    def batches(self, number: int = 0) -> Any:
        """Return the pass of this number, in a form that Keras's `fit` takes."""
        raise NotImplementedError

    def survey(self, planned_passes: int) -> Iterator[Batch]:
        """Yield, as arrays, the batches that training will meet."""
        raise NotImplementedError

    def each_row_once(self) -> Any:
        """Return a pass to evaluate on."""
        return self.batches()

    def row_shape(self) -> Shape:
        """Return the shape of one row of a single input."""
        return next(self.survey(1))[0].shape[1:]


class ArrayPasses(Passes):
    """Passes over arrays: each is every row once or, given `steps`, that many full batches."""

    def __init__(
        self,
        arrays: Batch,
        batch_size: int | None,
        shuffle: bool,
        seed: int = 0,
        steps: int | None = None,
    ) -> None:
        self.arrays, self.shuffle, self.seed, self.steps = arrays, shuffle, seed, steps
        self.rows = len(arrays[1])
        # Each learner gets one pass, so a small table still needs a few dozen steps in it.
        self.batch_size = batch_size or int(np.clip(self.rows // 1024 * 16, 16, 2048))
        check_integer("batch_size", self.batch_size)
        self.length = steps or math.ceil(self.rows / self.batch_size)
        self._padded_size = evenly_shared(self.batch_size) if has_strategy() else None

    def batches(self, number: int = 0) -> Any:
        """Return the pass of this number, which is the same however often training has stopped."""
        return self._for_keras(self._order_of_pass(number))

    def each_row_once(self) -> Any:
        return self._for_keras(self._order_of_pass(0)[: self.rows])

    def with_features(self, x: Any) -> "ArrayPasses":
        """Return the same passes over other features of the same rows."""
        arrays = (x, *self.arrays[1:])
        return ArrayPasses(arrays, self.batch_size, self.shuffle, self.seed, self.steps)

    def dataset(self, number: int = 0) -> "tf.data.Dataset":
        """Return the same pass as `batches`, as tf.data on any backend."""
        return self._in_order(self._order_of_pass(number))

    def full_batches(self, steps: int, rng: np.random.Generator) -> "tf.data.Dataset":
        """Return `steps` batches of one size, from as many shuffled passes as that takes."""
        return self._in_order(self._order_for_steps(steps, rng))

    def survey(self, planned_passes: int) -> Iterator[Batch]:
        yield self.arrays

    def _order_of_pass(self, number: int) -> np.ndarray:
        rng = np.random.default_rng(self.seed + number)
        if self.steps:
            return self._order_for_steps(self.steps, rng)
        return rng.permutation(self.rows) if self.shuffle else np.arange(self.rows)

    def _order_for_steps(self, steps: int, rng: np.random.Generator) -> np.ndarray:
        needed = steps * self.batch_size
        orders = [rng.permutation(self.rows) for _ in range(math.ceil(needed / self.rows))]
        return np.concatenate(orders)[:needed]

    def _for_keras(self, order: np.ndarray) -> Any:
        if keras.backend.backend() == "tensorflow":
            return self._in_order(order)
        return _ArrayBatches(self.arrays, order, self.batch_size)

    @functools.cached_property
    def _tensors(self) -> Any:
        with tf.device("CPU"):
            return tf.nest.map_structure(tf.constant, tuple(self.arrays))

    def _in_order(self, order: np.ndarray) -> "tf.data.Dataset":
        tensors = self._tensors
        size = self.batch_size
        with tf.device("CPU"):
            all_rows = tf.constant(order)

        @tf.autograph.experimental.do_not_convert
        def batch_at(start: Tensor) -> Any:
            rows = all_rows[start : start + size]
            rows.set_shape([None if len(order) % size else size])
            return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), tensors)

        batches = tf.data.Dataset.range(0, len(order), size).map(batch_at)
        options = tf.data.Options()  # planning this pipeline would take longer than running it
        options.experimental_optimization.apply_default_optimizations = False
        if self._padded_size:
            batches = safe_to_distribute(padded(batches, self._padded_size))
        return without_autotune(batches.with_options(options))


class StreamPasses(Passes):
    """Passes over a `tf.data.Dataset`: each is all of it or, given `steps`, its next batches."""

    def __init__(
        self, dataset: "tf.data.Dataset", steps: int | None, class_weights: ClassWeights | None
    ) -> None:
        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError(_ENDLESS)
        _check_is_labelled(dataset.element_spec)
        if class_weights:
            weigh = functools.partial(_weighted_by_class, class_weights, xp=tf.experimental.numpy)
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(weigh))
        if has_strategy():
            dataset = safe_to_distribute(_of_one_shape(dataset))
        self.source, self.steps = dataset, steps
        self.length = steps or max(int(dataset.cardinality()), 0) or None
        self._endless = dataset.repeat().as_numpy_iterator() if steps else iter(())

    def batches(self, number: int = 0) -> "tf.data.Dataset":
        if self.steps is None:
            return self.source
        next_batches = functools.partial(itertools.islice, self._endless, self.steps)
        return from_generator(next_batches, self.source.element_spec, self.steps).prefetch(2)

    def row_shape(self) -> Shape:
        return tuple(self.source.element_spec[0].shape[1:])  # which may have free axes

    def survey(self, planned_passes: int) -> Iterator[Batch]:
        passes = planned_passes if self.source.cardinality() >= 0 else 1
        return _surveyed(self.source.as_numpy_iterator(), (self.steps or math.inf) * passes)


class PyDatasetPasses(Passes):
    """Passes over a `keras.utils.PyDataset` as `StreamPasses` makes them, without tf.data."""

    length: int

    def __init__(self, source: Any, steps: int | None, class_weights: ClassWeights | None) -> None:
        self.source, self.steps, self.class_weights = source, steps, class_weights
        self.length = steps or source.num_batches
        if self.length is None:
            raise ValueError(_ENDLESS)
        _check_is_labelled(keras.tree.lists_to_tuples(source[0]))
        self._starts = itertools.count(0, self.length)

    def batches(self, number: int = 0) -> keras.utils.PyDataset:
        return _Window(self, next(self._starts))

    def survey(self, planned_passes: int) -> Iterator[Batch]:
        count = self.source.num_batches
        batches = map(self.batch, itertools.islice(itertools.count(), count))
        return _surveyed(batches, (self.steps or math.inf) * (planned_passes if count else 1))

    def batch(self, step: int) -> tuple[Any, ...]:
        """Return a batch of the source, which starts again when it ends."""
        batch = self.source[step % (self.source.num_batches or step + 1)]
        batch = keras.tree.map_structure(keras.ops.convert_to_numpy, tuple(batch))
        return _weighted_by_class(self.class_weights, *batch) if self.class_weights else batch


def as_passes(
    data: Any,
    batch_size: int | None,
    *,
    shuffle: bool = False,
    steps: int | None = None,
    class_weights: ClassWeights | None = None,
    exact: bool = False,
) -> Passes:
    """Return passes over what a user gave to `fit`.

    Args:
        data: A dataset, alone or in a tuple, or the arrays `(x, y)` or `(x, y, weights)`.
        batch_size: The rows in a batch of arrays. By default it grows with their number.
        shuffle: Whether each pass over arrays takes the rows in a new order.
        steps: The batches in a pass over a dataset, if that is not all of them.
        class_weights: What `class_table` returns.
        exact: Keep integers and text in arrays as they are, and do not cast them to float32.
    """
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    if isinstance(x, Passes):
        return x
    is_py_dataset = isinstance(x, keras.utils.PyDataset)
    is_dataset = is_py_dataset or is_tf_dataset(x)
    if is_dataset and y is None and weights is None:
        if is_py_dataset and keras.backend.backend() != "tensorflow":
            return PyDatasetPasses(x, steps, class_weights)
        return StreamPasses(from_py_dataset(x) if is_py_dataset else x, steps, class_weights)
    if is_dataset or y is None or steps is not None:
        raise ValueError(
            "Pass arrays `x` and `y`, or a tf.data.Dataset or PyDataset alone; only those take a "
            f"number of steps. Received: x is a {type(x).__name__}, y a {type(y).__name__}."
        )
    arrays = as_batch(x, y, weights, exact=exact)
    if class_weights:
        arrays = _weighted_by_class(class_weights, *arrays)
    return ArrayPasses(arrays, batch_size, shuffle)


def class_table(class_weight: Mapping[Any, float], num_classes: int | None) -> ClassWeights:
    """Check Keras's `class_weight`, and return it with numbers as keys. JSON makes them text."""
    try:
        table = {float(label): float(weight) for label, weight in class_weight.items()}
    except (TypeError, ValueError, AttributeError):
        table = {np.nan: np.nan}
    is_known = all(
        label in range(num_classes) if num_classes else not np.isnan(label) for label in table
    )
    if not (is_known and all(0 <= weight < np.inf for weight in table.values())):
        raise ValueError(
            "`class_weight` must map class numbers, from 0, to non-negative weights. "
            f"Received: class_weight={class_weight!r}."
        )
    return table


def sample_rows(
    batches: Iterable[Batch], is_lists: Callable[[Any], bool], *, keep_features: bool
) -> Batch:
    """Return the features, the `(rows, any)` labels and the weights of rows that have weight.

    A single batch gives all its rows. A long stream gives a uniform sample of up to about twice
    `SAMPLE_ROWS`. Without `keep_features`, which images would not fit, the features are empty.
    """
    rng, rate, count = np.random.default_rng(0), 1.0, 0
    parts: list[list[np.ndarray]] = []
    for x, y, weights in batches:
        if count > 2 * SAMPLE_ROWS:  # drop half, and take half as many from now on
            is_kept = rng.random(count) < 0.5
            parts = [[np.concatenate(arrays)[is_kept] for arrays in zip(*parts, strict=True)]]
            rate, count = rate / 2, int(is_kept.sum())
        is_padded = is_lists(x)
        x = x if keep_features else np.empty((*y.shape, 0))
        if is_padded:
            real = y >= 0
            x, y, weights = x[real], y[real], np.broadcast_to(weights[:, None], y.shape)[real]
        is_kept = (weights > 0) & (rng.random(len(weights)) < rate)
        parts.append([each[is_kept] for each in (x, y, weights)])
        count += int(is_kept.sum())
    if not count:
        raise ValueError("The training data has no row with a weight above zero.")
    x, y, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return x, y.reshape(count, -1).astype(float), weights.astype(float)


class _ArrayBatches(keras.utils.PyDataset):
    """The rows of arrays, in a given order."""

    def __init__(self, arrays: Batch, order: np.ndarray, batch_size: int) -> None:
        super().__init__()
        self.arrays, self.rows = arrays, in_batches(order, batch_size)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        return keras.tree.map_structure(lambda array: array[self.rows[index]], tuple(self.arrays))


class _Window(keras.utils.PyDataset):
    """One pass over a user's PyDataset, which sees it as one of its epochs."""

    def __init__(self, passes: PyDatasetPasses, start: int) -> None:
        super().__init__()
        self.passes, self.start = passes, start

    def __len__(self) -> int:
        return self.passes.length

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.passes.batch(self.start + index)

    def on_epoch_begin(self) -> None:
        self.passes.source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.passes.source.on_epoch_end()


def _surveyed(batches: Iterable[Any], steps: float) -> Iterator[Batch]:
    """Yield `steps` batches, or `SAMPLE_ROWS` rows if that is more.

    The first few batches would not do, because a stream may be sorted.
    """
    rows = 0
    for step, (x, y, *weights) in enumerate(batches, 1):
        first = keras.tree.flatten(x)[0]
        yield x, *as_batch(first, y, *weights, exact=True)[1:]
        rows += y.size if first.ndim == 3 and first.shape[:2] == y.shape else len(y)
        if step >= steps and rows >= SAMPLE_ROWS:
            return


def _check_is_labelled(batch: Any) -> None:
    if not isinstance(batch, tuple) or len(batch) not in (2, 3):
        raise ValueError(
            "A dataset must give batches of (x, y) or (x, y, weights). "
            f"Received the shapes: {keras.tree.map_structure(lambda part: part.shape, batch)}."
        )


def _of_one_shape(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """Give every batch the shape of the first. Lists of several lengths stay as they are."""
    specs = keras.tree.flatten(dataset.element_spec)
    if not all(spec.shape[1:].is_fully_defined() for spec in specs):
        return dataset
    for batch in dataset.take(1):
        size = len(batch[1])
        dataset = padded(
            dataset if specs[0].shape[0] else dataset.rebatch(size), evenly_shared(size)
        )
    return dataset


def _weighted_by_class(
    table: ClassWeights, x: Any, y: Tensor, weights: Tensor = None, *, xp: Any = np
) -> Batch:
    """Return the batch with each row's weight multiplied by that of its class.

    Labels are class numbers or one-hot. `xp` is NumPy, or TensorFlow's version of it in tf.data.
    """
    is_one_hot = len(y.shape) == 2 and y.shape[1] != 1
    labels = xp.asarray(xp.argmax(y, 1) if is_one_hot else xp.reshape(y, [-1]), "float32")
    weights = xp.ones_like(labels) if weights is None else xp.asarray(weights, "float32")
    for label, factor in table.items():
        weights = xp.where(labels == label, weights * factor, weights)
    return x, y, weights
