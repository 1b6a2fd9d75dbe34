"""Trains models on two replicas and alone, and compares them.

As a script, it is one of two workers or, on JAX, has two devices: python replicas.py NAME...
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_boostres as kb

sys.path.append(str(Path(__file__).parents[1]))
import families


def compare(name, scope):
    one, one_losses = families.trained(name, 16)
    with scope:
        two, two_losses = families.trained(name, 16)
        np.testing.assert_allclose(two_losses, one_losses, atol=1e-4, err_msg=name)
        for left, right in zip(one.weights, two.weights, strict=True):
            message = f"{name} {left.path}"
            np.testing.assert_allclose(right.numpy(), left.numpy(), atol=1e-4, err_msg=message)


def fit_estimator(scope, **options):
    """Fit and save a classifier on an odd number of rows, which replicas cannot share evenly."""
    with scope:
        estimator = kb.BoostResClassifier(**options).fit(families.TABLE[:19], families.Y[:19])
        estimator.save("model.keras")
        np.testing.assert_allclose(estimator.predict_proba(families.TABLE).sum(axis=1), 1, 1e-5)


def main(names):
    if keras.backend.backend() == "jax":
        assert len(keras.distribution.list_devices()) == 2
        scope = keras.distribution.DataParallel().scope
    else:
        strategy = kb.distribute.get_strategy()
        assert strategy.num_replicas_in_sync == 2
        scope = strategy.scope
    for name in names:
        if name == "auto":
            fit_estimator(scope(), max_steps=2)
        elif name == "small_estimator":
            fit_estimator(scope(), **families.TINY)
        else:
            compare(name, scope())


if __name__ == "__main__":
    main(sys.argv[1:])
