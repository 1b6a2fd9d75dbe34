import inspect

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import keras_boostres as kb

OPTIMIZERS = [
    name if name in ("SGD", "AdamW") else pytest.param(name, marks=pytest.mark.slow)
    for name, kind in inspect.getmembers(keras.optimizers, inspect.isclass)
    if issubclass(kind, keras.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


@given(st.floats(0.01, 1), st.floats(0, 1))
def test_shrinkage_scales_the_skip(eta, theta):
    skip, branch = np.random.normal(size=(2, 3, 4)).astype("float32")
    layer = kb.layers.ShrinkageAdd(eta)
    layer.build([skip.shape, branch.shape])
    layer.theta.assign(theta)
    np.testing.assert_allclose(layer([skip, branch]), (1 - theta) * skip + eta * branch, atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_theta_leaves_its_bound_and_stays_inside(name):
    inputs = keras.Input((1,))
    layer = kb.layers.ShrinkageAdd(0.25)
    model = keras.Model(inputs, layer([inputs, inputs]))
    optimizer = getattr(keras.optimizers, name)(learning_rate=1.0)
    model.compile(optimizer, "mse", run_eagerly=True)
    thetas = []
    for target in [-50.0] * 3 + [500.0] * 4:
        model.train_on_batch(np.ones((2, 1)), np.full((2, 1), target))
        thetas.append(float(layer.theta.numpy()))
    assert min(thetas) >= 0
    assert 0 < max(thetas) <= 0.25


def test_shrinkage_refuses_to_broadcast():
    with pytest.raises(ValueError, match=r"one shape.*\(2, 3\).*\(2, 1\)"):
        kb.layers.ShrinkageAdd()([np.ones((2, 3)), np.ones((2, 1))])


@given(st.floats(0.1, 10), st.floats(1e-3, 1e3))
def test_max_norm_rescales_only_long_examples(bound, scale):
    x = (np.random.normal(size=(5, 3, 2)) * scale).astype("float32")
    norms = np.sqrt((x.astype(float) ** 2).sum((1, 2), keepdims=True))
    capped = kb.layers.MaxNormResidual(keras.layers.Identity(), bound)(x)
    np.testing.assert_allclose(capped, x * np.minimum(1, bound / norms), rtol=1e-5)


@pytest.mark.backends
@pytest.mark.parametrize("value", [0.0, 1e4])
def test_max_norm_trains_at_zero_and_past_half_precision_squares(value, policy):
    policy("mixed_float16")
    layer = kb.layers.MaxNormResidual(keras.layers.Dense(2, kernel_initializer="ones"))
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile("sgd", "mse", auto_scale_loss=False)
    x = np.full((2, 2), value)
    assert np.linalg.norm(ops.convert_to_numpy(model(x))[0]) == pytest.approx(min(value, 4), 1e-2)
    model.train_on_batch(x, np.ones((2, 2)))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_shared_head_applies_one_kernel_to_pooled_features():
    image, flat = np.random.normal(size=(2, 3, 3, 4)), np.random.normal(size=(2, 4))
    head = kb.layers.SharedHead(5)
    logits = head([image, flat])
    expected = np.stack([image.mean((1, 2)), flat], 1) @ head.kernel.numpy()
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    with pytest.raises(ValueError, match="one number of channels"):
        kb.layers.SharedHead(5)([flat, np.ones((2, 3))])
