"""Every family exports, and a version folder appears whole or not at all."""

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from families import FIXTURES, MODELS, inputs_of
from tensorflow.core.protobuf import saved_model_pb2

import keras_boostres as kb
from keras_boostres.serving import writers

CALL_EACH = """
import sys, numpy as np, tensorflow as tf
for name in sys.argv[1:]:
    served, data = tf.saved_model.load(f"{name}/1"), np.load(f"{name}.npz")
    key = "images" if data["x"].ndim == 4 else "features"
    for count in (1, 7, 1000):
        rows = np.arange(count) % len(data["x"])
        answer = served.signatures["serving_default"](**{key: data["x"][rows]})
        np.testing.assert_allclose(answer["probabilities"], data["expected"][rows], atol=1e-5)
assert "keras_boostres" not in sys.modules
"""


def has_only_standard_ops(folder):
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    operations = [op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op]
    return not [op for op in operations if "PyFunc" in op or "Xla" in op]


def test_a_saved_model_has_standard_ops_any_batch_size_and_a_warmup_request(tmp_path):
    model, x = kb.load(FIXTURES / "grownet.keras"), inputs_of("grownet")
    folder = kb.export(model, tmp_path)
    assert has_only_standard_ops(folder)
    served = tf.saved_model.load(folder)
    for rows in (x[:1], x):
        answer = served.signatures["serving_default"](features=rows)
        np.testing.assert_allclose(answer["probabilities"], model(rows), atol=1e-5)
    (record,) = tf.data.TFRecordDataset(str(folder / "assets.extra/tf_serving_warmup_requests"))
    tensor = tf.make_tensor_proto(np.zeros((1, 4), "float32")).SerializeToString()
    assert record.numpy().endswith(b"\n\x08features\x12" + bytes([len(tensor)]) + tensor)


@pytest.mark.slow
def test_every_family_serves_any_batch_size_with_tensorflow_alone(python, tmp_path):
    for name in MODELS:
        model, x = kb.load(FIXTURES / f"{name}.keras"), inputs_of(name)
        folder = kb.export(model, tmp_path / name)
        np.savez(tmp_path / f"{name}.npz", x=x, expected=model(x))
        assert has_only_standard_ops(folder)
    python("-c", CALL_EACH, *MODELS)


@pytest.mark.parametrize(
    "name", [n if n == "grownet" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_onnx_matches(name, tmp_path):
    model, x = kb.load(FIXTURES / f"{name}.keras"), inputs_of(name)[:7]
    session = onnxruntime.InferenceSession(kb.export(model, tmp_path / "m.onnx", "onnx"))
    (actual,) = session.run(["probabilities"], {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(actual, model(x), atol=1e-5)


def test_versions_count_up_and_are_never_overwritten_or_half_written(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    (tmp_path / "9").mkdir()
    assert kb.export(model, tmp_path, "onnx").name == "10"
    assert {"model.onnx", "saved_model.pb"} < {path.name for path in (tmp_path / "10").iterdir()}
    with pytest.raises(FileExistsError):
        kb.export(model, tmp_path / "9")
    monkeypatch.setattr(writers, "write_warmup_requests", None)
    with pytest.raises(TypeError):
        kb.export(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9"]


def test_string_lookups_export_as_a_saved_model_and_are_refused_as_onnx(tmp_path):
    words = keras.Input((1,), dtype="string", name="word")
    model = keras.Model(words, keras.layers.StringLookup(vocabulary=["a", "b"])(words))
    served = tf.saved_model.load(kb.export(model, tmp_path))
    assert served.signatures["serving_default"](word=tf.constant([["b"]]))["prediction"] == 2
    with pytest.raises(ValueError, match="string inputs"):
        kb.export(model, tmp_path, "onnx")


def test_only_a_keras_model_is_taken(tmp_path):
    with pytest.raises(ValueError, match=r"takes a Keras model.*Received: DataFrame"):
        kb.export(pd.DataFrame(), tmp_path)


@pytest.mark.slow
def test_an_estimator_of_numbers_exports_to_onnx_and_not_to_litert(tmp_path):
    table = pd.DataFrame({"size": [1.0, 2.0, np.nan], "fax": np.nan})
    with pytest.warns(UserWarning, match="empty"):
        estimator = kb.BoostResRegressor("dndf", max_steps=1).fit(table, [0, 1, 2])
    folder = estimator.export(tmp_path, "onnx")
    assert "serving_default" in tf.saved_model.load(folder).signatures
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (actual,) = session.run(None, {name: table[name].to_numpy() for name in table})
    np.testing.assert_allclose(actual, estimator.predict(table), atol=1e-5)
    with pytest.raises(ValueError, match="LiteRT lacks the float64"):
        estimator.export(tmp_path, "litert")
