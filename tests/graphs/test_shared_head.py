import keras
import numpy as np
import pytest
import tensorflow as tf
from families import IMAGES, X, Y
from keras import layers
from scipy.special import softmax

import keras_boostres as kb
from keras_boostres.layers.shared_head import ReadOut

PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")


def mlp(blocks=3):
    x = inputs = keras.Input((4,))
    for _ in range(blocks):
        x = x + layers.Dense(4)(layers.Dense(8, "relu")(x))
    return keras.Model(inputs, layers.Dense(6, "relu")(x))


def classifier(backbone):
    return keras.Sequential([keras.Input((4,)), backbone, layers.Dense(3), layers.Softmax()])


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("MobileNetV2", 10),
        pytest.param("EfficientNetB0", 9, marks=pytest.mark.slow),
        pytest.param("ResNet50V2", 16, marks=pytest.mark.slow),
        pytest.param("ConvNeXtTiny", 18, marks=pytest.mark.slow),
    ],
)
def test_applications_predict_the_same_and_gain_stages(name, blocks):
    options = {"weights": None, "classes": 5, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=(32, 32, 3), **options)
    for layer in model.layers:  # untrained, their signal dies out
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
        elif isinstance(layer, layers.Normalization) and layer.weights:
            layer.adapt(PIXELS / 99)
    model(np.random.uniform(0, 255, (8, 32, 32, 3)), training=True)
    boosted = kb.boostify(model, shared_head=True)
    expected = model(PIXELS).numpy()
    assert np.abs(expected[0] - expected[1]).max() > 1e-2
    np.testing.assert_allclose(boosted(PIXELS), expected, atol=1e-3)
    assert kb.inspection.count_stages(boosted) == blocks
    assert kb.truncate(boosted, 2)(PIXELS).shape == (2, 5)


def test_a_frozen_model_trains_its_adapters_alone(tmp_path):
    model = classifier(mlp())
    model.trainable = False
    boosted = kb.boostify(model, shared_head=True, module_weights="equal")
    assert {weight.path.split("/")[0] for weight in boosted.trainable_weights} == {
        "adapter_1",
        "adapter_2",
    }
    boosted.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    for _ in range(90):
        boosted.train_on_batch(X, Y)
    boosted.save(tmp_path / "model.keras")
    first, _, last = kb.staged_predict(kb.load(tmp_path / "model.keras"), X)
    np.testing.assert_allclose(last, model(X), atol=1e-5)
    assert np.mean(first.argmax(1) == Y) > 0.9


@pytest.mark.backends
def test_distillation_follows_its_formula():
    options = {"shared_head": True, "module_weights": [1, 3], "distillation": 0.4}
    boosted = kb.boostify(classifier(mlp(2)), **options)
    boosted.compile("sgd", "sparse_categorical_crossentropy")
    first, last = np.log(kb.staged_predict(boosted, X))
    taught = np.sum(np.exp(last) * (last - first), -1).mean()
    early, late = (-each[np.arange(48), Y].mean() for each in (first, last))
    expected = 0.25 * (0.6 * early + 0.4 * taught) + 0.75 * late
    assert boosted.test_on_batch(X, Y) == pytest.approx(expected, 1e-4)


def test_distillation_makes_a_stage_only_as_sure_as_it_agrees_with_the_last():
    # The last stage is sure of class 0 on three rows of four, and the first cannot tell them apart.
    last = np.array([[9.0, 0], [9, 0], [9, 0], [0, 9]])
    read_out, chances = ReadOut("softmax", [1, 1], 1.0), np.arange(1, 100) / 100
    logits = (np.stack([np.tile(np.log([p, 1 - p]), (4, 1)), last], 1) for p in chances)
    losses = [np.mean(read_out.divergences(keras.ops.convert_to_tensor(z))) for z in logits]
    assert chances[np.argmin(losses)] == 0.75


def test_a_nested_zoo_model_keeps_its_stages_and_gets_its_loss_back():
    inner = kb.zoo.resnet(8, variant="shared", input_shape=(4, 4, 1), num_classes=3)
    with pytest.warns(UserWarning, match="only the last read-out"):
        outer = keras.Sequential([keras.Input((4, 4, 1)), layers.RandomFlip(), inner])
    np.testing.assert_allclose(kb.staged_predict(outer, IMAGES), kb.staged_predict(inner, IMAGES))
    flat = kb.boostify(outer, shared_head=True)
    np.testing.assert_allclose(kb.early_exit(outer, 1)(IMAGES), inner(IMAGES), atol=1e-6)
    for model in (inner, flat):
        model.compile("sgd", "sparse_categorical_crossentropy")
    assert flat.test_on_batch(IMAGES, Y) == pytest.approx(inner.test_on_batch(IMAGES, Y))


def test_a_model_without_a_dense_head_is_refused():
    with pytest.raises(ValueError, match="must end in one Dense layer"):
        kb.boostify(
            keras.Sequential([keras.Input((4,)), mlp(), layers.UnitNormalization()]),
            shared_head=True,
        )


def test_a_hub_classifier_keeps_its_preprocessing_and_its_logits(tmp_path):
    keras_hub = pytest.importorskip(
        "keras_hub", exc_type=ImportError
    )  # CI has it beside Keras 3.13

    backbone = keras_hub.models.ResNetBackbone([64], [3], [64, 16], [1, 2], [1, 2], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255, offset=-1)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    model = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor)
    logits = model.predict(PIXELS, verbose=0)
    np.testing.assert_allclose(kb.boostify(model).predict(PIXELS, verbose=0), logits, atol=1e-5)
    kb.boostify(model, shared_head=True).save(tmp_path / "model.keras")
    boosted = kb.load(tmp_path / "model.keras")
    assert kb.inspection.plot_stages(boosted, PIXELS, [0, 1], metric="accuracy").lines
    for each in (model, kb.early_exit(boosted, 1.0)):
        served = tf.saved_model.load(kb.export(each, tmp_path / "served"))
        answer = served.signatures["serving_default"](images=tf.constant(PIXELS))
        np.testing.assert_allclose(answer["logits"], logits, atol=1e-5)
        np.testing.assert_allclose(answer["probabilities"], softmax(logits, -1), atol=1e-5)
        file = tf.io.encode_png(PIXELS[0].astype("uint8"))
        assert served.signatures["serving_encoded"](images=file[None])["top_labels"].shape == (1, 3)
