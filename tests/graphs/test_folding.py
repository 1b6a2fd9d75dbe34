import functools

import keras
import numpy as np
import pytest
from keras import layers

from keras_boostres.graphs.folding import with_norms_folded


class NormThenTanh(layers.BatchNormalization):
    def call(self, inputs, training=None):
        return keras.ops.tanh(super().call(inputs, training=training))


@pytest.mark.backends
def test_norms_are_folded_only_where_no_answer_changes():
    conv, norm = functools.partial(layers.Conv2D, 2, 3, padding="same"), layers.BatchNormalization
    images, rng = keras.Input((4, 4, 1)), np.random.default_rng(0)
    x = keras.Sequential([layers.DepthwiseConv2D(1, depth_multiplier=2), norm(name="a")])(images)
    x = norm(name="b")(layers.SeparableConv2D(2, 1)(x))
    x = norm(center=False, scale=False, name="c")(conv(use_bias=False)(x))
    x = norm(name="after_relu")(conv(activation="relu")(x))
    x = norm(axis=1, name="other_axis")(conv()(x))
    x = NormThenTanh(name="subclass")(conv()(x))
    read_twice, output = conv()(x), conv()(x)
    outputs = [
        norm(name="read_twice")(read_twice) * read_twice,
        norm(name="output")(output),
        output,
    ]
    model = keras.Model(images, outputs)
    model.set_weights([rng.uniform(0.05, 0.3, w.shape) for w in model.get_weights()])
    folded, pixels = with_norms_folded(model), rng.normal(size=(5, 4, 4, 1)).astype("float32")
    left = {part.name for part in folded.parts if isinstance(part, norm)}
    assert left == {"after_relu", "other_axis", "subclass", "read_twice", "output"}
    for actual, expected in zip(folded(pixels), model.predict_on_batch(pixels), strict=True):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(actual), expected, atol=1e-5)


def test_an_exported_convolution_reads_no_variable():
    """Under oneDNN, a kernel that is a variable makes a batch of one image very slow."""
    import tensorflow as tf

    parts = [
        layers.Conv2D(2, 1),
        layers.BatchNormalization(),
        layers.Conv2D(2, 1, activation="relu"),
    ]
    folded = with_norms_folded(keras.Sequential([keras.Input((2, 2, 1)), *parts]))
    traced = tf.function(folded, autograph=False).get_concrete_function(tf.ones((1, 2, 2, 1)))
    kernels = [op.inputs[1].op.type for op in traced.graph.get_operations() if op.type == "Conv2D"]
    assert kernels == ["Const", "Const"]
