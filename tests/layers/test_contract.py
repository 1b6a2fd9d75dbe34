"""What every layer must do, on every backend, for dense, sequence and image tensors."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_boostres as kb

pytestmark = pytest.mark.backends

# name: (a maker, how many tensors it takes)
LAYERS = {
    "ShrinkageAdd": (lambda: kb.layers.ShrinkageAdd(0.5, theta_bounds=(-1, 1)), 2),
    "MaxNormResidual": (lambda: kb.layers.MaxNormResidual(keras.layers.Dense(3), 1.0), 1),
    "EnsembleDense": (lambda: kb.layers.EnsembleDense(3, members=2), 1),
    "MonotoneDense": (lambda: kb.layers.MonotoneDense(6, "relu", monotonic_cst=[1, -1, 0, 1]), 1),
    "SharedHead": (lambda: kb.layers.SharedHead(3), 3),
    "NeuralTreeNode": (lambda: kb.layers.NeuralTreeNode(3, temperature=2.0, splits="axis"), 1),
    "NeuralTree": (
        lambda: kb.layers.NeuralTree(2, 3, leaves="linear", num_trees=2, feature_fraction=0.5),
        1,
    ),
}
SHAPES = [
    pytest.param((4,), id="dense", marks=pytest.mark.slow),
    pytest.param((5, 4), id="sequence", marks=pytest.mark.slow),
    pytest.param((3, 3, 4), id="image"),
]


def test_every_public_layer_is_listed():
    """ImageInput takes only images and has no weights; the tests of the zoo cover it."""
    assert {*LAYERS, "ImageInput"} == set(kb.layers.__all__)


def model_around(name, shape):
    make, count = LAYERS[name]
    inputs = [keras.Input(shape) for _ in range(count)]
    values = [np.random.normal(size=(6, *shape)).astype("float32") for _ in range(count)]
    if count == 1:
        inputs, values = inputs[0], values[0]
    layer = make()
    return layer, keras.Model(inputs, layer(inputs)), values


def as_array(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, shape, tmp_path, policy):
    layer, model, x = model_around(name, shape)
    first = as_array(layer(x))
    assert first.shape[1:] == model.output_shape[1:]

    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=keras.backend.backend() != "jax")
    before = {weight.path: weight.numpy().copy() for weight in layer.trainable_weights}
    model.train_on_batch(x, np.random.normal(size=first.shape))
    assert all((weight.numpy() != before[weight.path]).any() for weight in layer.trainable_weights)
    trained = as_array(layer(x))

    twin = type(layer).from_config(layer.get_config())
    assert twin.get_config() == layer.get_config()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(as_array(loaded(x)), trained, atol=1e-6)

    for half in ("float16", "bfloat16"):
        policy(f"mixed_{half}")
        mixed, mixed_model, _ = model_around(name, shape)
        mixed.set_weights(layer.get_weights())
        output = mixed_model(x)
        assert keras.backend.standardize_dtype(output.dtype) == half
        assert {weight.dtype for weight in mixed.trainable_weights} == {"float32"}
        np.testing.assert_allclose(as_array(output), trained, atol=0.06)
