"""An export is kept only if it answers as its source does, and ordinary models all pass."""

import functools
import sys

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from families import FIXTURES, X
from keras import Input, layers, ops
from scipy.special import ndtr
from tensorflow.core.protobuf import saved_model_pb2

import keras_boostres as kb
from keras_boostres.serving import model_signatures
from keras_boostres.serving.litert import interpreter
from keras_boostres.tabular.columns import Number

FILES = {"saved_model": "1", "onnx": "m.onnx", "litert": "m.tflite"}


def serve(folder, **rows):
    answer = tf.saved_model.load(folder).signatures["serving_default"](**rows)
    return {name: tensor.numpy() for name, tensor in answer.items()}


def in_litert(file, **rows):
    return interpreter(file.read_bytes()).get_signature_runner()(**rows)


class AbsoluteInAGraph(layers.Layer):
    def call(self, x):
        return x if tf.executing_eagerly() else ops.abs(x)


@pytest.mark.parametrize("format", FILES)
def test_an_export_whose_second_output_differs_on_negatives_is_not_kept(format, tmp_path):
    x = Input((2,))
    model = keras.Model(x, {"right": x * 2, "wrong": AbsoluteInAGraph()(x)})
    with pytest.raises(ValueError, match=r"differs from its source on .*negatives: 'wrong' is"):
        kb.export(model, tmp_path / "new" / FILES[format], format)
    assert not list(tmp_path.iterdir())


def test_a_wrong_label_is_noticed_and_a_tie_is_not(tmp_path, monkeypatch):
    def last_of_the_likeliest(probabilities, axis):
        return 1 - argmax(probabilities[:, ::-1], axis)

    argmax, head = tf.argmax, layers.Dense(2, "softmax", kernel_initializer="zeros")
    model = keras.Sequential([Input((2,)), head])
    for choose, is_tied in [(last_of_the_likeliest, True), (tf.argmin, False)]:
        monkeypatch.setattr(
            tf,
            "argmax",
            lambda *a, choose=choose: (argmax if tf.executing_eagerly() else choose)(*a),
        )
        if is_tied:
            kb.export(model, tmp_path, class_names=["a", "b"])
            head.bias.assign([0, 0.01])
        else:
            with pytest.raises(ValueError, match="probability of label"):
                kb.export(model, tmp_path, class_names=["a", "b"])


def test_a_float32_copy_is_compared_with_its_half_precision_original(tmp_path, monkeypatch):
    def model(dtype, kernel):
        return keras.Sequential([Input((2,)), layers.Dense(2, None, False, kernel, dtype=dtype)])

    monkeypatch.setattr(model_signatures, "in_float32", lambda _: model("float32", "zeros"))
    with pytest.raises(ValueError, match="float32 copy differs"):
        kb.export(model("mixed_bfloat16", "ones"), tmp_path)


@pytest.mark.slow
def test_an_estimators_export_is_compared_with_its_predictions(tmp_path, monkeypatch):
    monkeypatch.setattr(Number, "encode_tensor", lambda self, values: self.scaled(-values))
    estimator = kb.BoostResRegressor("dndf", max_steps=3).fit(X[:, :1], X[:, 0])
    with pytest.raises(ValueError, match=r"differs from its source.*'prediction'"):
        estimator.export(tmp_path / "m.onnx", "onnx")


def test_random_outputs_pass_and_the_models_seed_stays(tmp_path):
    x, dropout = Input((4,)), layers.Dropout(0.5, seed=1)
    dropped = dropout(x, training=True)
    seed = dropout.seed_generator.state.numpy()
    kb.export(keras.Model(x, [dropped, dropped > 0]), tmp_path)
    np.testing.assert_array_equal(dropout.seed_generator.state, seed)


def test_norms_are_folded_and_the_warmup_request_is_large_enough(tmp_path):
    norm = layers.BatchNormalization(moving_mean_initializer="ones")
    pooled = [layers.Conv1D(2, 40), norm, layers.GlobalAveragePooling1D()]
    model = keras.Sequential([Input((None, 1), name="x"), *pooled])
    folder = kb.export(model, tmp_path)
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    assert "Rsqrt" not in [op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op]
    (record,) = tf.data.TFRecordDataset(str(folder / "assets.extra/tf_serving_warmup_requests"))
    assert record.numpy().endswith(
        tf.make_tensor_proto(np.zeros((1, 96, 1), "f")).SerializeToString()
    )
    rows = X[None, :, :1]
    np.testing.assert_allclose(serve(folder, x=rows)["prediction"], model(rows), atol=1e-5)


def test_the_warmup_request_holds_a_known_word_where_a_blank_one_fails(tmp_path):
    lookup = layers.StringLookup(vocabulary=["paris"], num_oov_indices=0)
    folder = kb.export(keras.Sequential([Input((1,), dtype="string"), lookup]), tmp_path)
    assert b"paris" in (folder / "assets.extra/tf_serving_warmup_requests").read_bytes()


def test_every_output_has_a_name_of_its_own(tmp_path):
    tower = keras.Sequential([Input((4,)), layers.Dense(2)], name="tower")
    left, right = Input((4,), name="left"), Input((4,), name="right")
    twice = keras.Model([left, right], [tower(left), tower(right)])
    answer = serve(kb.export(twice, tmp_path), left=X, right=-X)
    np.testing.assert_allclose(
        [answer["tower"], answer["tower_2"]], [tower(X), tower(-X)], atol=1e-6
    )
    nested = keras.Model(left, {"a": [left + 1, left + 2], "a_0": left + 3})
    answer = serve(kb.export(nested, tmp_path), left=0 * X)
    assert {name: y[0, 0] for name, y in answer.items()} == {"a_0": 1, "a_1": 2, "a_0_2": 3}


class Task(keras.Model):
    """Has the attributes by which `export` recognises a KerasHub classifier."""

    backbone = preprocessor = None
    num_classes = 2


@pytest.mark.parametrize("activation", ["softmax", None])
def test_a_nested_heads_softmax_is_applied_once_and_labels_fit_json(activation, tmp_path):
    x, head = Input((4,), name="x"), keras.Sequential([layers.Dense(2, activation)])
    model = Task(x, head(x))
    answer = serve(kb.export(model, tmp_path, class_names=np.array([7, 9], "uint16")), x=X)
    expected = model(X) if activation else ops.softmax(model(X))
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-6)
    assert answer["label"].dtype == "int32"


def test_a_linear_output_is_served_as_probabilities_only_once_it_is_declared(tmp_path):
    model = keras.Sequential([Input((4,), name="x"), layers.Dense(1, name="probabilities")])
    assert serve(kb.export(model, tmp_path), x=X).keys() == {"prediction"}
    with pytest.raises(ValueError, match="activation="):
        kb.export(model, tmp_path, class_names=["ham", "spam"])
    folder = kb.export(model, tmp_path, class_names=["ham", "spam"], activation="sigmoid")
    answer, spam = serve(folder, x=X), 1 / (1 + np.exp(-model(X)))
    np.testing.assert_allclose(answer["logits"], model(X), atol=1e-6)
    np.testing.assert_allclose(answer["probabilities"], np.c_[1 - spam, spam], atol=1e-6)
    np.testing.assert_array_equal(answer["label"] == b"spam", spam[:, 0] > 0.5)


class WithOwnExports(keras.Sequential):
    def to_litert(self, outputs):
        return " ".join(sorted(outputs(tf.zeros((1, 2))))).encode()

    def for_saved_model(self):
        return keras.Sequential([Input((4,), name="x"), layers.Dense(2, None, False, "zeros")])


def test_a_model_may_bring_its_own_exports(tmp_path):
    model = WithOwnExports([Input((4,)), layers.Dense(2)])
    model.compile(loss=keras.losses.CategoricalCrossentropy(from_logits=True))
    assert kb.export(model, tmp_path / "m.tflite").read_text() == "logits probabilities"
    folder = kb.export(model, tmp_path, "litert", class_names=["a", "b"])
    assert (folder / "model.tflite").read_text() == "label logits probabilities"
    np.testing.assert_allclose(serve(folder, x=X)["probabilities"], 0.5)
    with pytest.raises(ValueError, match="no ONNX form"):
        kb.export(model, tmp_path / "m.onnx")


def test_onnx_spreads_no_nan_from_a_branch_that_is_not_chosen(tmp_path):
    x = Input((4,), name="x")
    file = kb.export(keras.Model(x, ops.where(x > 0, ops.log(x), 0.0)), tmp_path / "m.onnx", "onnx")
    (actual,) = onnxruntime.InferenceSession(file).run(None, {"x": X})
    np.testing.assert_allclose(actual, np.log(np.where(X > 0, X, 1)), atol=1e-5)


def test_an_exact_gelu_exports_to_onnx_which_the_suffix_chooses(tmp_path):
    model = keras.Sequential([Input((4,), name="x"), layers.Activation("gelu")])
    session = onnxruntime.InferenceSession(kb.export(model, tmp_path / "m.ONNX"))
    np.testing.assert_allclose(session.run(None, {"x": 3 * X})[0], 3 * X * ndtr(3 * X), atol=1e-6)
    with pytest.raises(ValueError, match=r"A \.tflite file cannot have format='onnx'"):
        kb.export(model, tmp_path / "m.tflite", "onnx")
    with pytest.raises(ValueError, match="`save` writes"):
        kb.export(model, tmp_path / "m.keras")


def test_a_tensor_that_a_layer_holds_is_no_input_of_an_onnx_file(tmp_path):
    positions = tf.range(300.0)  # TensorFlow copies a smaller one into the graph.
    model = keras.Sequential([Input((1,), name="x"), layers.Lambda(lambda x: x + positions)])
    session = onnxruntime.InferenceSession(kb.export(model, tmp_path / "m.onnx"))
    (actual,) = session.run(None, {"x": X[:, :1]})
    np.testing.assert_allclose(actual, X[:, :1] + np.arange(300.0), 1e-6)


@pytest.mark.parametrize(("module", "extra"), [("ai_edge_litert", "litert"), ("tf2onnx", "onnx")])
def test_a_missing_package_gets_its_install_command(module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'keras-boostres\[{extra}]'"):
        kb.export(keras.Sequential([Input((4,)), layers.Dense(1)]), tmp_path / FILES[extra])


def test_a_recurrent_layer_is_exported_for_a_cpu_where_keras_sees_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    both_ways = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    model = keras.Sequential([Input((4, 1), name="x"), both_ways, layers.GRU(2)])
    answer = serve(kb.export(model, tmp_path), x=X[..., None])
    np.testing.assert_allclose(answer["prediction"], model(X[..., None]), atol=1e-6)
    assert model.layers[-1].use_cudnn == "auto"


def test_a_model_that_refuses_made_up_rows_needs_a_sample_which_no_file_holds(tmp_path):
    year = Input((4,), name="year")
    logs = ops.log(year - 1900)
    model = keras.Model(year, logs + layers.Dense(4)(logs))
    years = 2000 + X
    for convert in (kb.boostify, functools.partial(kb.export, path=tmp_path / "1")):
        with pytest.raises(ValueError, match=r"cannot be compared.*`sample_data`"):
            convert(model)
        convert(model, sample_data=years)
    np.testing.assert_allclose(serve(tmp_path / "1", year=years)["prediction"], model(years), 1e-4)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert not [file for file in files if years[0].tobytes() in file.read_bytes()]


def test_int8_says_how_many_rows_change_their_class(tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
    model = keras.Sequential([Input((4,), name="x"), layers.Dense(2, "softmax")])
    model.layers[0].kernel.assign([[1, 1.02], [1, 0.98], [1, 1], [1, 1]])
    with pytest.warns(UserWarning, match="int8 changed the class") as caught:
        file = kb.export(model, tmp_path / "m.tflite", sample_data=rows)
    served = in_litert(file, x=rows)["probabilities"]
    changed = np.sum(served.argmax(1) != np.argmax(model(rows), 1))
    warning = caught.pop(UserWarning)
    assert f"{changed} of 200 rows" in str(warning.message)
    assert warning.filename == __file__


def test_litert_names_the_op_that_it_lacks(tmp_path):
    x = Input((4,))
    with pytest.raises(ValueError, match=r"it lacks tf\.Erf as"):
        kb.export(keras.Model(x, ops.erf(x)), tmp_path / "m.tflite")


def test_imported_trees_export_to_litert_in_float32_only(tmp_path):
    model, rows = kb.load(FIXTURES / "imported.keras"), np.where(X > 0.9, np.nan, X).astype("f")
    file = kb.export(model, tmp_path / "m.tflite", "litert")
    np.testing.assert_allclose(in_litert(file, features=rows)["probabilities"], model(rows), 1e-5)
    with pytest.raises(ValueError, match="thresholds"):
        kb.export(model, tmp_path / "int8.tflite", "litert", sample_data=X)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_int8_matches_samples_by_name_and_reads_missing_values(tmp_path):
    price, age = Input((4,), name="price"), Input((4,), name="age")
    scaled = price / 100
    total = ops.where(ops.isnan(scaled), 1.0, scaled) + age
    model = keras.Model({"a": price, "b": age}, layers.Dense(1, kernel_initializer="ones")(total))
    file = kb.export(
        model, tmp_path / "m.tflite", "litert", sample_data={"age": X, "price": 100 * X}
    )
    holed = 100 * X * np.array([1, np.nan, 1, 1], "float32")
    actual = in_litert(file, price=holed, age=X)["prediction"]
    np.testing.assert_allclose(actual, model({"a": holed, "b": X}), atol=0.2)
    assert np.int8 in {
        each["dtype"] for each in interpreter(file.read_bytes()).get_tensor_details()
    }
    with pytest.raises(ValueError, match=r"must have the inputs \['price', 'age'\]"):
        kb.export(model, tmp_path / "n.tflite", "litert", sample_data={"cost": X, "age": X})
    with pytest.raises(ValueError, match="for 'age' must have the shape"):  # by the model's keys
        kb.export(model, tmp_path / "n.tflite", "litert", sample_data={"b": X[:, :1], "a": X})
