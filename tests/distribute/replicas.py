"""Trains each family under a strategy and alone, and compares: python replicas.py KIND NAME..."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_boostres as kb

sys.path.append(str(Path(__file__).parents[1]))
import families


def compare(kind, *names):
    if kind == "data_parallel":
        alone = {name: families.trained(name, 16) for name in names}
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        assert len(keras.distribution.list_devices()) == 2
        together = {name: families.trained(name, 16) for name in names}
    else:
        if kind == "mirrored":
            halves = [tf.config.LogicalDeviceConfiguration()] * 2
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], halves)
        strategy = kb.distribute.get_strategy(kind)
        assert strategy.num_replicas_in_sync == 2
        alone = {name: families.trained(name, 16) for name in names}
        with strategy.scope():
            together = {name: families.trained(name, 16) for name in names}
            # An odd number of rows, which the replicas cannot share evenly.
            table, labels = families.TABLE[:19], families.Y[:19]
            estimator = kb.BoostResClassifier(max_steps=2).fit(table, labels)
            estimator.save("model.keras")
            assert np.isfinite(estimator.predict_proba(families.TABLE)).all()

    for name in names:
        (one, one_losses), (two, two_losses) = alone[name], together[name]
        np.testing.assert_allclose(two_losses, one_losses, atol=1e-4, err_msg=name)
        for left, right in zip(one.weights, two.weights, strict=True):
            np.testing.assert_allclose(
                right.numpy(), left.numpy(), atol=1e-4, err_msg=f"{name} {left.path}"
            )


if __name__ == "__main__":
    compare(*sys.argv[1:])
