"""Without `safe_to_distribute`, each of these tests ends its process with a segmentation fault."""

import numpy as np
import pytest
import tensorflow as tf

import keras_boostres as kb
from keras_boostres.data.passes import as_passes

ROWS = np.ones((64, 4), "float32"), np.ones(64, "float32")


def without_rewrites():
    """Return batches with the options that Keras gives those that it makes from arrays."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    return tf.data.Dataset.from_tensor_slices(ROWS).batch(4).with_options(options)


def drop_iterators_during_a_read(strategy, batches):
    @tf.autograph.experimental.do_not_convert
    def slowly(x, *_):
        noise = tf.random.normal((600, 600))
        return x + 0 * tf.reduce_sum(noise @ noise)

    distributed = strategy.experimental_distribute_dataset(batches.map(slowly))
    for _ in range(3):
        first = next(iter(distributed))
        assert np.concatenate(strategy.experimental_local_results(first)).sum() == 16


@pytest.mark.parametrize("source", ["arrays", "stream"])
def test_our_batches_are_safe_under_a_stock_strategy(source):
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with strategy.scope():
        batches = as_passes(ROWS if source == "arrays" else without_rewrites(), 4).batches()
    drop_iterators_during_a_read(strategy, batches)


def test_any_batches_are_safe_under_our_strategy():
    drop_iterators_during_a_read(kb.distribute.get_strategy("mirrored"), without_rewrites())
