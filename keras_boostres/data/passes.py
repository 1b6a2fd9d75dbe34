"""Training data that can be passed over again and again."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_boostres._backend.ops import has_strategy, safe_to_distribute
from keras_boostres._checks import check_integer
from keras_boostres._typing import Tensor
from keras_boostres.data.datasets import (
    Batch,
    as_batch,
    evenly_shared,
    from_py_dataset,
    padded,
    without_autotune,
)

if TYPE_CHECKING:
    import tensorflow as tf

SAMPLE_ROWS = 50_000


class ArrayPasses:
    """A pass is every row once or, given `steps`, so many full batches."""

    def __init__(
        self,
        arrays: Batch,
        batch_size: int | None,
        shuffle: bool,
        seed: int = 0,
        steps: int | None = None,
    ) -> None:
        import tensorflow as tf

        self.arrays, self.shuffle, self.seed, self.steps = arrays, shuffle, seed, steps
        # Each learner gets one pass, so a small table still needs a few dozen steps in it.
        self.batch_size = batch_size or int(np.clip(len(arrays[1]) // 1024 * 16, 16, 2048))
        check_integer("batch_size", self.batch_size)
        self._padded_size = evenly_shared(self.batch_size) if has_strategy() else None
        with tf.device("CPU"):
            self._tensors = tf.nest.map_structure(tf.constant, tuple(arrays))

    def __len__(self) -> int:
        return self.steps or -(-len(self.arrays[1]) // self.batch_size)

    def batches(self, number: int = 0) -> "tf.data.Dataset":
        """The pass of this number: the same one, however often training was interrupted."""
        count, rng = len(self.arrays[1]), np.random.default_rng(self.seed + number)
        if self.steps:
            return self.full_batches(self.steps, rng)
        return self._in_order(rng.permutation(count) if self.shuffle else np.arange(count))

    def full_batches(self, steps: int, rng: np.random.Generator) -> "tf.data.Dataset":
        """So many batches of one size, from as many shuffled passes as that takes."""
        count, needed = len(self.arrays[1]), steps * self.batch_size
        orders = [rng.permutation(count) for _ in range(-(-needed // count))]
        return self._in_order(np.concatenate(orders)[:needed])

    def survey(self, planned_passes: int) -> Iterator[Batch]:
        """Yield all the rows, as one batch."""
        yield self.arrays

    def _in_order(self, order: np.ndarray) -> "tf.data.Dataset":
        import tensorflow as tf

        rows = tf.data.Dataset.from_tensors(order).rebatch(self.batch_size)
        steps = -(-len(order) // self.batch_size)
        rows = rows.apply(tf.data.experimental.assert_cardinality(steps))
        take = tf.autograph.experimental.do_not_convert(
            lambda batch: tf.nest.map_structure(lambda t: tf.gather(t, batch), self._tensors)
        )
        options = tf.data.Options()  # planning this pipeline would take longer than running it
        options.experimental_optimization.apply_default_optimizations = False
        batches = rows.map(take)
        if self._padded_size:
            batches = safe_to_distribute(padded(batches, self._padded_size))
        return without_autotune(batches.with_options(options))


class StreamPasses:
    def __init__(self, dataset: "tf.data.Dataset", steps: int | None) -> None:
        import tensorflow as tf

        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("An endless dataset needs `steps_per_epoch`: the batches in a pass.")
        if not isinstance(dataset.element_spec, tuple):
            raise ValueError(
                "A dataset must give batches of (x, y) or (x, y, weights). "
                f"Received: {dataset.element_spec}."
            )
        if has_strategy():
            dataset = safe_to_distribute(_of_one_shape(dataset))
        self.dataset, self.steps = dataset, steps
        self._endless = dataset.repeat().as_numpy_iterator() if steps else iter(())

    def batches(self, number: int = 0) -> "tf.data.Dataset":
        """The whole stream, or its next `steps` batches."""
        import tensorflow as tf

        if self.steps is None:
            return self.dataset
        part = tf.data.Dataset.from_generator(
            lambda: itertools.islice(self._endless, self.steps),
            output_signature=self.dataset.element_spec,
        )
        part = part.apply(tf.data.experimental.assert_cardinality(self.steps))
        return without_autotune(part.prefetch(2))

    def survey(self, planned_passes: int) -> Iterator[Batch]:
        """Yield all the batches that training will meet, since a stream may be sorted.

        A stream that may be endless gives one pass, or `SAMPLE_ROWS` rows if that is more.
        """
        is_finite, rows = self.dataset.cardinality() >= 0, 0
        enough = (self.steps or math.inf) * (planned_passes if is_finite else 1)
        for step, (x, y, *weights) in enumerate(self.dataset.as_numpy_iterator(), 1):
            first = keras.tree.flatten(x)[0]
            yield x, *as_batch(first, y, *weights, exact=True)[1:]
            rows += y.size if first.ndim == 3 and first.shape[:2] == y.shape else len(y)
            if step >= enough and rows >= SAMPLE_ROWS:
                return


def _of_one_shape(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """That of its first batch. Lists of several lengths stay as they are."""
    import tensorflow as tf

    specs = tf.nest.flatten(dataset.element_spec)
    if not all(spec.shape[1:].is_fully_defined() for spec in specs):
        return dataset
    for batch in dataset.take(1):
        size = len(batch[1])
        dataset = padded(
            dataset if specs[0].shape[0] else dataset.rebatch(size), evenly_shared(size)
        )
    return dataset


Passes = ArrayPasses | StreamPasses


def as_passes(
    data: Any,
    batch_size: int | None,
    *,
    shuffle: bool = False,
    steps: int | None = None,
    class_weights: dict[float, float] | None = None,
    exact: bool = False,
) -> Passes:
    """`data` is a dataset, or a tuple of one or of arrays: (x, y) or (x, y, weights)."""
    import tensorflow as tf

    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    if isinstance(x, Passes):
        return x
    if isinstance(x, keras.utils.PyDataset):
        x = from_py_dataset(x)
    if isinstance(x, tf.data.Dataset) and y is None and weights is None:
        if class_weights:
            x = x.map(functools.partial(weighted_by_class, class_weights))
        return StreamPasses(x, steps)
    if y is None or steps is not None or isinstance(x, tf.data.Dataset):
        raise ValueError(
            "Pass arrays `x` and `y`, or a tf.data.Dataset or PyDataset alone; only those take a "
            f"number of steps. Received: x is a {type(x).__name__}, y a {type(y).__name__}."
        )
    x, y, weights = as_batch(x, y, weights, exact=exact)
    if class_weights:
        weights = weighted_by_class(class_weights, x, y, weights)[2].numpy()
    return ArrayPasses((x, y, weights), batch_size, shuffle)


def class_table(class_weight: Mapping[Any, float], num_classes: int | None) -> dict[float, float]:
    """Keys may be text, as JSON makes them."""
    try:
        table = {float(label): float(weight) for label, weight in class_weight.items()}
    except (TypeError, ValueError, AttributeError):
        table = {np.nan: np.nan}
    is_known = all(
        label in range(num_classes) if num_classes else label == label for label in table
    )
    if not (is_known and all(0 <= weight < np.inf for weight in table.values())):
        raise ValueError(
            "`class_weight` must map class numbers, from 0, to non-negative weights. "
            f"Received: class_weight={class_weight!r}."
        )
    return table


def weighted_by_class(table: dict[float, float], x: Any, y: Tensor, weights: Tensor = None) -> Any:
    """A batch of (x, y, weights). Labels are class numbers or one-hot."""
    import tensorflow as tf

    is_one_hot = len(y.shape) == 2 and y.shape[1] != 1
    labels = tf.cast(tf.argmax(y, 1) if is_one_hot else tf.reshape(y, [-1]), "float32")
    result = tf.ones_like(labels) if weights is None else tf.cast(weights, "float32")
    for label, weight in table.items():
        result = tf.where(labels == label, result * weight, result)
    return x, y, result
