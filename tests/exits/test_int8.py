"""int8 for the clear rows and float32 for the doubtful, in `predict` and in one LiteRT file."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from families import FIXTURES
from keras import layers
from small_classifiers import X, disagreement, mlp, sentences, with_exits

import keras_boostres as kb
from keras_boostres.exits.planning import Costs
from keras_boostres.exits.quantisation import on_the_int8_grid

NEW = sentences(1500, 1)


@pytest.fixture(scope="module")
def pair():
    """Its ten classes lie so close together that int8 alone would change too many."""
    keras.utils.set_random_seed(0)
    tokens, age = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((1,), name="age")
    x = layers.Embedding(12, 16, keras.initializers.RandomNormal(0, 1), mask_zero=True)(tokens)
    for _ in range(3):
        x = layers.add([x, layers.Dense(16)(layers.Dense(64, "relu")(x))])
    pooled = layers.concatenate([layers.GlobalAveragePooling1D()(x), age])
    model = keras.Model([tokens, age], layers.Dense(10, "softmax")(pooled))
    return model, with_exits(model, sentences(2000, 0), max_disagreement=0.005, precision="int8")


def test_rows_stop_in_int8_and_the_doubtful_get_the_float32_answer(pair):
    model, fast = pair
    stages, errors = fast.exit_stages(NEW), np.abs(fast.predict(NEW, verbose=0) - model(NEW)).max(1)
    assert disagreement(model, fast, NEW) <= 0.005
    assert 0 < np.mean(stages == 4) < 0.2 < np.mean(stages < 3)
    assert errors[stages == 4].max() < 1e-5 < np.median(errors[stages == 3]) < 0.02
    report = fast.report(NEW, verbose=0)
    assert report.exits["float32"] == (np.sum(stages == 4), 0)
    assert report.disagreement == disagreement(model, fast, NEW)


def test_no_answer_depends_on_its_batch_or_its_padding(pair):
    fast, x = pair[1], {name: values[:40] for name, values in NEW.items()}
    padded = x | {"tokens": np.pad(x["tokens"], [(0, 0), (0, 9)])}
    np.testing.assert_allclose(
        fast.predict(padded, 1, verbose=0), fast.predict_on_batch(x), atol=1e-6
    )


def test_a_loaded_model_exports_one_file_that_answers_as_predict_does(pair, tmp_path):
    fast = pair[1]
    fast.save(tmp_path / "fast.keras")
    loaded, expected = kb.load(tmp_path / "fast.keras"), fast.predict(NEW, verbose=0)
    np.testing.assert_array_equal(loaded.predict(NEW, verbose=0), expected)
    assert loaded.guarantee == fast.guarantee

    file = kb.export(loaded, tmp_path / "fast.tflite", class_names=list("abcdefghij"))
    served = Interpreter(str(file)).get_signature_runner()(
        tokens=NEW["tokens"], age=np.float32(NEW["age"])
    )
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)
    assert [ord(each) - ord("a") for each in served["label"]] == expected.argmax(1).tolist()

    loaded.set_weights([0.5 * weight for weight in loaded.get_weights()])
    assert loaded.guarantee is None
    np.testing.assert_allclose(loaded.predict_on_batch(NEW), loaded(NEW), atol=1e-5)


def test_the_saved_model_has_float32_exits_with_a_guarantee_of_their_own(pair, tmp_path):
    model, fast = pair
    served = tf.saved_model.load(kb.export(fast, tmp_path / "1")).signatures["serving_default"]
    answers = served(tokens=NEW["tokens"], age=np.float32(NEW["age"]))["probabilities"]
    assert np.mean(np.argmax(answers, 1) != np.argmax(model(NEW), 1)) <= 0.005
    assert 0 < np.mean(np.abs(answers - model(NEW)).max(1) < 1e-5) < 0.8


def test_int8_is_dropped_where_it_is_no_faster_and_the_file_is_then_in_float32(
    monkeypatch, tmp_path
):
    costs = Costs(np.ones(2), np.full(1, 0.01), 1)
    monkeypatch.setattr("keras_boostres.exits.planning.measured_costs", lambda *_: costs)
    fast = with_exits(mlp(layers.Dense(3, "softmax"), 2), X[:500], precision="int8", batch_size=250)
    assert "int8 was dropped" in str(fast.report(X[:8], verbose=0))
    assert set(fast.exit_stages(X, 500)) == {1, 2}
    run = Interpreter(str(kb.export(fast, tmp_path / "fast.tflite"))).get_signature_runner()
    np.testing.assert_allclose(run(features=X)["probabilities"], fast(X), atol=1e-5)


def test_a_convolutional_model_without_blocks_runs_in_int8_but_for_its_stem(tmp_path):
    keras.utils.set_random_seed(0)
    convolutions = [
        layers.Conv2D(8, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.Conv2D(8, 2),
    ]
    head = [layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4, 4, 3), name="images"), *convolutions, *head])
    images = np.random.default_rng(0).normal(size=(1000, 4, 4, 3)).astype("float32")
    fast = with_exits(model, images[:500], precision="int8", batch_size=250)
    assert disagreement(model, fast, images[500:]) <= 0.02
    run = Interpreter(str(kb.export(fast, tmp_path / "fast.tflite"))).get_signature_runner()
    np.testing.assert_allclose(
        run(images=images)["probabilities"], fast.predict_on_batch(images), atol=1e-5
    )
    tensors = Interpreter(model_content=fast.runners().int8_stages).get_tensor_details()
    kernels = {tuple(x["shape"]): x["dtype"] for x in tensors}
    assert (kernels[8, 3, 3, 3], kernels[8, 2, 2, 8]) == (np.float32, np.int8)


def test_a_bicubic_resize_and_lora_survive_int8_saving_and_the_export(tmp_path):
    """KerasHub's presets resize so, which LiteRT cannot, and saving merges LoRA's weights."""
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(16, "relu", lora_rank=2)
    resize = layers.Resizing(3, 3, "bicubic", crop_to_aspect_ratio=True)
    parts = [resize, layers.Flatten(), hidden, layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None, None, 3), name="images"), *parts])
    rng = np.random.default_rng(0)
    hidden.lora_kernel_b.assign(rng.normal(size=(2, 16)))
    images = rng.normal(size=(500, 5, 8, 3)).astype("float32")
    fast = with_exits(model, images, precision="int8", batch_size=250)
    fast.save(tmp_path / "fast.keras")
    loaded = kb.load(tmp_path / "fast.keras")
    assert loaded.guarantee == fast.guarantee
    assert loaded.record.runs_in_int8
    run = Interpreter(str(kb.export(loaded, tmp_path / "fast.tflite"))).get_signature_runner()
    for rows in (images[:50], images[:50].swapaxes(1, 2), images[:50, :3, :3]):
        served = run(images=rows)["probabilities"]
        np.testing.assert_allclose(served, fast.predict_on_batch(rows), atol=1e-4)
        np.testing.assert_allclose(served, model(rows), atol=0.05)


@pytest.mark.parametrize("shape", [(3, 3, 16, 4), (1, 1, 16, 4), (5, 8, 2)])
def test_a_kernel_is_rounded_to_int8_so_that_its_errors_cancel(shape):
    kernel = np.random.default_rng(0).normal(size=shape).astype("float32")
    step = np.abs(kernel).reshape(-1, shape[-1]).max(axis=0) / 127
    units = on_the_int8_grid(kernel) / step
    np.testing.assert_allclose(units, np.round(units), atol=1e-3)
    errors = (units - kernel / step).reshape(-1, *shape[-2:])
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=0)).max() < 1
    assert np.abs(errors.sum(axis=(0, 1))).max() < 0.501


def test_the_saved_fixture_still_runs_in_int8():
    fast = kb.load(FIXTURES / "int8_exits.keras")
    rows = np.random.default_rng(0).uniform(-1, 2, (1000, 4))
    assert fast.guarantee["rows"] == 360
    assert disagreement(fast.model, fast, rows) <= 0.01
    assert {1, 2} <= set(fast.exit_stages(rows))


def test_a_missing_package_gets_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_quantizer", None)
    with pytest.raises(ImportError, match=r"pip install 'keras-boostres\[litert\]'"):
        with_exits(mlp(layers.Dense(3, "softmax")), X, precision="int8")
