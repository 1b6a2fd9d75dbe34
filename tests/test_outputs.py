"""An output's meaning comes from what the model declares."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

from keras_boostres._outputs import Logits, OutputMeaning, meaning_of, required_meaning

SOFTMAX, SIGMOID = ("softmax", "softmax"), ("sigmoid", "sigmoid")
CLASS_LOGITS, LABEL_LOGITS = ("softmax", "linear"), ("sigmoid", "linear")
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True, name="renamed")
BINARY = losses.BinaryCrossentropy(from_logits=True)


def ending_in(step, loss=None, units=3):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, step(layers.Dense(units)(inputs)))
    if loss:
        model.compile(loss=loss)
    return model


def same(x):
    return x


def ensemble(x):
    return layers.Average()([layers.Dense(3, "softmax")(x), layers.Softmax()(x)])


class Subclassed(keras.Model):
    def __init__(self, activation):
        super().__init__()
        self.num_classes = 3
        self.head = layers.Dense(3, activation)
        self.gate = layers.Dense(4, "sigmoid")  # It is the last attribute, and the first step.
        self(np.ones((1, 4), "float32"))

    def call(self, x):
        return self.head(self.gate(x))


@pytest.mark.parametrize(
    ("step", "loss", "units", "expected"),
    [
        (same, None, 3, None),
        (same, "mse", 1, None),
        (same, SPARSE, 3, CLASS_LOGITS),
        (same, SPARSE, 1, None),
        (same, [BINARY], 3, LABEL_LOGITS),
        (same, "categorical_crossentropy", 3, None),
        (layers.Identity(name="probabilities"), None, 3, None),
        (layers.Identity(name="class_logits"), None, 3, None),
        (layers.Softmax(), SPARSE, 3, SOFTMAX),
        (ops.softmax, None, 3, SOFTMAX),
        (layers.Softmax(axis=0), None, 3, None),
        (layers.Dense(3, tf.nn.softmax), None, 3, SOFTMAX),
        (ops.log_softmax, None, 3, ("softmax", "log_softmax")),
        (layers.Lambda(lambda x: ops.sigmoid(x)), None, 3, SIGMOID),
        (lambda x: ops.squeeze(ops.sigmoid(x), -1), None, 1, SIGMOID),
        (layers.Activation("sigmoid"), "mse", 1, None),
        (keras.Sequential([layers.Softmax(), layers.Activation("linear")]), None, 3, SOFTMAX),
        (lambda x: layers.Dense(2)(layers.Softmax()(x)), None, 3, None),
        (ensemble, None, 3, SOFTMAX),
        (lambda x: ops.softmax(x) * 0.9 + 0.1 / 3, "categorical_crossentropy", 3, SOFTMAX),
        (Logits("softmax"), None, 3, CLASS_LOGITS),
        (Logits("softmax"), BINARY, 3, LABEL_LOGITS),
        (lambda x: [ops.softmax(x), x], None, 3, None),
    ],
)
def test_meaning(step, loss, units, expected):
    assert meaning_of(ending_in(step, loss, units)) == (expected and OutputMeaning(*expected))


def test_a_subclassed_model_is_read_from_its_call():
    assert meaning_of(Subclassed("softmax")) == OutputMeaning(*SOFTMAX)
    assert meaning_of(Subclassed(None)) is None


def test_the_caller_names_what_the_model_leaves_open():
    with pytest.raises(ValueError, match=r"Only classes are kept.*activation="):
        required_meaning(ending_in(same))
    assert required_meaning(ending_in(same), "sigmoid") == OutputMeaning(*LABEL_LOGITS)
    assert required_meaning(ending_in(ops.softmax), "softmax") == OutputMeaning(*SOFTMAX)


@pytest.mark.parametrize(
    ("step", "loss", "units"), [(ops.sigmoid, None, 3), (same, BINARY, 3), (same, None, 1)]
)
def test_a_contradiction_raises(step, loss, units):
    with pytest.raises(ValueError, match="is for a sigmoid"):
        meaning_of(ending_in(step, loss, units), "softmax")


@pytest.mark.parametrize("model", [ending_in(Logits("sigmoid")), ending_in(same, BINARY)])
def test_the_meaning_survives_saving(model, tmp_path):
    if model.compiled:
        model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert meaning_of(loaded) == OutputMeaning(*LABEL_LOGITS)
