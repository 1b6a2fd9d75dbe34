"""The forms in which layers are traced for LiteRT, against Keras's own."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_boostres.layers import ImageInput
from keras_boostres.serving.litert_forms import in_litert_forms

RNG = np.random.default_rng(0)


def traced_in_forms(layer, x, **kwargs):
    """Return the layer's output and its kinds of op, for inputs whose length is free."""
    function = tf.function(lambda x: layer(x, **kwargs), autograph=False)
    with in_litert_forms(layer):
        trace = function.get_concrete_function(tf.TensorSpec([None, None, *x.shape[2:]]))
    return trace(tf.constant(x)), {op.type for op in trace.graph.get_operations()}


@pytest.mark.parametrize("crops", [False, True])
@pytest.mark.parametrize("shape", [(12, 10), (5, 7), (41, 23), (19, 64)])
@pytest.mark.parametrize(
    ("interpolation", "antialias"), [("bicubic", False), ("bicubic", True), ("bilinear", True)]
)
def test_products_give_the_pixels_of_tensorflows_filters(interpolation, antialias, shape, crops):
    layer = layers.Resizing(12, 10, interpolation, crops, antialias=antialias)
    images = RNG.uniform(0, 255, (2, *shape, 3)).astype("float32")
    pixels, kinds = traced_in_forms(layer, images)
    np.testing.assert_allclose(pixels, layer(images), atol=0.01)
    assert not kinds & {"ResizeBicubic", "ScaleAndTranslate"}


def test_a_mask_is_applied_without_selecting_even_to_a_row_of_padding_alone():
    scores = RNG.normal(size=(3, 2, 4)).astype("float32")
    mask = np.arange(4) < np.array([4, 2, 0])[:, None, None]
    weights, kinds = traced_in_forms(layers.Softmax(), scores, mask=mask)
    expected = np.exp(scores) * mask
    np.testing.assert_allclose(weights, expected / expected.sum(2, keepdims=True).clip(1e-9), 1e-5)
    assert "SelectV2" not in kinds


@pytest.mark.parametrize(
    "layer",
    [
        layers.Rescaling([1, 2, 3], -5),
        layers.Normalization(mean=[9, 5e4, 255], variance=[4, 1e4, 0]),
        layers.Normalization(mean=0.5, variance=0.25, axis=None, invert=True),
        ImageInput([0.1, 0.2, 0.3], -1),
    ],
)
def test_pixels_are_scaled_a_line_at_a_time(layer):
    images = RNG.uniform(0, 255, (2, 5, 4, 3)).astype("float32")
    images[..., 2] = 255  # A channel may be constant, as an opaque image's alpha is.
    expected = layer(images)
    np.testing.assert_allclose(traced_in_forms(layer, images)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "layer",
    [
        layers.Dense(3, "softmax"),
        layers.LayerNormalization(),
        layers.LayerNormalization(center=False),
    ],
)
def test_a_form_computes_what_the_layer_does_and_is_then_taken_off(layer):
    x = RNG.normal(size=(2, 5, 4)).astype("float32")
    layer.build(x.shape)
    layer.set_weights([RNG.normal(size=weight.shape) for weight in layer.weights])
    np.testing.assert_allclose(traced_in_forms(layer, x)[0], layer(x), atol=1e-5)
    assert layer.call.__func__ is type(layer).call
