import keras
import numpy as np
import pytest
from keras import ops

import keras_boostres as kb
from keras_boostres.layers import MonotoneDense

SIGNS = [1, -1, 0, 0]
X = np.random.default_rng(0).uniform(-2, 2, (512, 4)).astype("float32")


def network(members=None, units=6):
    layers = [
        MonotoneDense(units, "relu", monotonic_cst=SIGNS, members=members),
        MonotoneDense(units, "relu", members=members),
        MonotoneDense(1, members=members),
    ]
    return keras.Sequential([keras.Input((4,)), *layers])


def changes(model, feature):
    """Return how the outputs change when one feature of each row rises by a random amount."""
    higher = X.copy()
    higher[:, feature] += np.random.lognormal(-1, 2, len(X))
    return ops.convert_to_numpy(model(higher) - model(X))


def fitted(y, steps):
    model = network(units=24)
    model.compile(keras.optimizers.Adam(0.03), "mse", steps_per_execution=steps)
    repeats = steps * 64 // len(X)
    model.fit(np.tile(X, (repeats, 1)), np.tile(y, repeats), 64, shuffle=False, verbose=0)
    return model


@pytest.mark.backends
@pytest.mark.parametrize("members", [None, 3])
def test_any_weights_keep_the_constraints(members):
    model, free = network(members), []
    for scale in (0.3, 1, 3):
        model.set_weights([np.random.normal(0, scale, weight.shape) for weight in model.weights])
        assert changes(model, 0).min() >= 0 >= changes(model, 1).max()
        free.append(changes(model, 2))
    assert np.min(free) < -0.01 < 0.01 < np.max(free)


def test_data_that_pulls_the_other_way_gives_a_flat_fit():
    model = fitted(X[:, 1] - X[:, 0] + X[:, 2], steps=160)
    assert changes(model, 0).min() >= 0 >= changes(model, 1).max()
    assert np.std(model(X)[:, 0] - X[:, 2]) < 0.3


def test_learns_a_staircase_beside_an_interaction_of_free_inputs():
    stairs = np.tanh(4 * (X[:, 0] - 1)) + np.tanh(4 * (X[:, 0] + 1))
    y = stairs + X[:, 2] * X[:, 3]
    _, (error_of_a_line,), *_ = np.polyfit(X[:, 0], stairs, 1, full=True)
    assert np.sum((fitted(y, steps=800)(X)[:, 0] - y) ** 2) < error_of_a_line / 2


@pytest.mark.backends
def test_each_member_is_a_network_of_its_own():
    ensemble, single = network(members=3), network()
    outputs = ops.convert_to_numpy(ensemble(X))
    for member in range(3):
        single.set_weights([weight[member] for weight in ensemble.get_weights()])
        np.testing.assert_allclose(ops.convert_to_numpy(single(X)), outputs[:, member], atol=1e-5)


@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("saved_model", "model"),
        pytest.param("onnx", "model.onnx", marks=pytest.mark.slow),
        pytest.param("litert", "model.tflite", marks=pytest.mark.slow),
    ],
)
def test_exports(format, file, tmp_path):
    """`export` runs what it has written, and raises if that differs from the model."""
    model = network(members=2)
    model.add(keras.layers.GlobalAveragePooling1D())
    kb.export(model, tmp_path / file, format)
    assert (tmp_path / file).exists()


def test_wrong_arguments_name_their_cause():
    for call, message in [
        (lambda: MonotoneDense(2, "gelu"), "`activation`"),
        (lambda: MonotoneDense(2, monotonic_cst=[1, 2]), "-1, 0 or 1"),
        (lambda: MonotoneDense(2, monotonic_cst={"debt": 1}), "-1, 0 or 1"),
        (lambda: MonotoneDense(2, monotonic_cst=[1])(X), "has 1 entries"),
        (lambda: MonotoneDense(2, members=2)(X.reshape(-1, 4, 4)), r"\(batch, 2, features\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
