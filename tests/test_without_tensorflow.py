"""The Keras library works with JAX alone. test_backends.py runs this where TensorFlow is absent."""

import importlib.util

import huggingface_hub
import keras
import numpy as np
import pytest
from families import FIXTURES, IMAGES, MODELS, TABLE, X, Y, inputs_of
from PIL import Image
from safetensors.numpy import save_file

import keras_boostres as kb
from keras_boostres.zoo import resnets
from keras_boostres.zoo.resnet_graph import Stack

pytestmark = [
    pytest.mark.jax,
    pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is here"),
]
QUICK = ["resnet_shared", "grownet", "online_boosting", "boost_resnet"]


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
def test_a_model_trains_predicts_and_reloads(name, tmp_path):
    model, x = MODELS[name](), inputs_of(name)
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    assert np.isfinite(model.fit(x, Y, batch_size=48, epochs=1, verbose=0).history["loss"]).all()
    model.save(tmp_path / "model.keras")
    loaded = kb.load(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    np.testing.assert_allclose(loaded.predict(x, 48, verbose=0).sum(axis=1), 1, atol=1e-5)


@pytest.mark.filterwarnings("ignore:No exit")
def test_boostify_truncate_and_early_exit(tmp_path):
    x = inputs = keras.Input((4,))
    for _ in range(2):
        x = x + keras.layers.Dense(4)(x)
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(x))
    expected = model.predict_on_batch(X)
    whole = kb.truncate(kb.boostify(model, shared_head=True), 2)
    np.testing.assert_allclose(whole.predict_on_batch(X), expected, atol=1e-5)

    rows = np.random.normal(size=(256, 4)).astype("float32")
    kb.early_exit(model, data=rows, max_disagreement=0.05, verbose=0).save(tmp_path / "fast.keras")
    fast = kb.load(tmp_path / "fast.keras")
    differs = fast.predict(X[:32], verbose=0).argmax(1) != expected[:32].argmax(1)
    assert fast.report(X[:32], verbose=0).disagreement == differs.mean() < 0.2


def test_shipped_weights_load():
    model = kb.zoo.resnet20_shrinkage(weights="cifar10")
    assert model.class_names[0] == "airplane"
    assert kb.inspection.learned_rates(model)["theta"].any()


def test_timms_weights_load(tmp_path, monkeypatch):
    stored = {"conv1.weight": np.full((2, 3, 7, 7), 0.5, "float32")}
    for name in ("weight", "bias", "running_mean", "running_var"):
        stored[f"bn1.{name}"] = np.ones(2, "float32")
    save_file(stored, tmp_path / "model.safetensors")
    monkeypatch.setitem(resnets.IMAGENET_STACKS, 18, [Stack(0, 2, 2)])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: tmp_path / name)
    assert (kb.zoo.resnet18(weights="imagenet").get_weights()[0] == 0.5).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: kb.export(kb.load(FIXTURES / "dndf.keras"), folder / "served"),
        lambda folder: kb.data.Images(IMAGES, Y).batches(),
        lambda folder: kb.data.read_images(folder)["train"].pixels,
        lambda folder: kb.data.query_batches(X, Y, Y),
        lambda folder: kb.BoostResClassifier().fit(TABLE, Y),
        lambda folder: kb.load(FIXTURES / "classifier.keras"),
    ],
    ids=["export", "batches", "image files", "queries", "estimator", "saved estimator"],
)
def test_what_needs_tensorflow_says_so_in_one_line(call, tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (2, 2)).save(tmp_path / "cats/1.png")
    with pytest.raises(ImportError, match=r"^.* needs TensorFlow\. Install it with .*$"):
        call(tmp_path)
