"""A copy holds whatever its original does, shares none of it, and leaves it unchanged."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from keras_boostres.graphs.copies import copied

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


class Scaled(layers.Layer):
    """Its constructor takes no keywords and an object, so Keras cannot rebuild it."""

    def __init__(self, inner):
        super().__init__()
        self.parts = {"inner": [inner]}
        self.scale = self.add_weight((), "ones", regularizer=keras.regularizers.L2(0.5))
        self.apply = self.scaled

    def scaled(self, x):
        return self.scale * x

    def call(self, x):
        return self.apply(self.parts["inner"][0](x))


def entangled():
    inputs = keras.Input((4,))
    shared = layers.Dense(4, kernel_constraint=keras.constraints.NonNeg())
    x = Scaled(shared)(layers.Normalization(mean=1.0, variance=2.0)(shared(inputs)))
    x = layers.Lambda(lambda x: ops.matmul(x, ops.transpose(shared.kernel)), (4,))(x)
    model = keras.Model(inputs, keras.Sequential([layers.Dropout(0.5, seed=1), layers.Dense(2)])(x))
    shared.bias.trainable = False
    model.note = "kept"
    return model


@pytest.mark.backends
def test_a_copy_trains_as_its_original_does_and_apart_from_it():
    model = entangled()
    model.compile("adam", "mse")
    copy, before = copied(model), model.get_weights()
    assert (copy.note, copy.compiled) == ("kept", False)
    assert [(w.path, w.trainable) for w in copy.weights] == [
        (w.path, w.trainable) for w in model.weights
    ]
    copy.compile("adam", "mse")
    loss = copy.train_on_batch(X, X[:, :2])
    for weight, old in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(weight, old)
    assert model.train_on_batch(X, X[:, :2]) == pytest.approx(loss)
    expected = model.predict_on_batch(X)
    model.set_weights(before)
    np.testing.assert_allclose(copy.predict_on_batch(X), expected, atol=1e-6)


def test_a_checkpoint_of_a_copy_holds_the_copys_weights(tmp_path):
    layer = layers.Dense(2)
    layer.build((None, 4))
    copy = copied(layer)
    copy.bias.assign([1, 2])
    tf.train.Checkpoint(layer).read(tf.train.Checkpoint(copy).write(str(tmp_path / "c")))
    assert layer.bias.numpy().tolist() == [1, 2]


def test_a_subclassed_model_is_copied_without_its_optimizer():
    class Net(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    model = Net(layers.Dense(1))
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(X, X[:, 0])
    copy = copied(model)
    assert (copy.compiled, copy.metrics, len(copy.variables)) == (False, [], 2)
    model.inner.bias.assign_add([1])
    np.testing.assert_allclose(copy.predict_on_batch(X), model.predict_on_batch(X) - 1, atol=1e-6)


@pytest.mark.parametrize("name", ["mixed_float16", "bfloat16"])
def test_a_copy_in_float32(name, policy):
    policy(name)
    model = keras.Sequential([keras.Input((4,)), Scaled(layers.Dense(2))])
    outputs = copied(model, in_float32=True)(X)
    kernel = np.asarray(model.layers[0].parts["inner"][0].kernel.numpy(), "float32")
    np.testing.assert_allclose(outputs, X @ kernel, atol=1e-6)
    assert model(X).dtype != outputs.dtype == "float32"
