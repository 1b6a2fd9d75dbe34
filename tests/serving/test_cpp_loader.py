"""One export of each kind loads as in TensorFlow Serving, and answers on every signature."""

import collections
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from families import FIXTURES, inputs_of
from google.protobuf import empty_pb2, unknown_fields
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import keras_boostres as kb
from keras_boostres.serving.saved_model import loaded

SIGNATURES = {
    "imported_2": {"serving_default", "serving_columns"},
    "regressor_5": {"serving_default", "serving_examples", "serving_quantiles"},
    "resnet_named": {"serving_default", "serving_encoded"},
    "fitted_exits": {"serving_default"},
}


def fields(message, number):
    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in found if field.field_number == number]


def warmup_requests(folder):
    """Yield the signature and the rows of each PredictionLog."""
    for record in tf.data.TFRecordDataset(str(folder / "assets.extra/tf_serving_warmup_requests")):
        (request,) = fields(*fields(record.numpy(), 6), 1)
        (signature,) = fields(*fields(request, 1), 3)
        rows = {}
        for entry in fields(request, 2):
            tensor = TensorProto.FromString(*fields(entry, 2))
            rows[fields(entry, 1)[0].decode()] = tf.make_ndarray(tensor)
        yield signature.decode(), rows


def exchanges(name, folder):
    """Yield each signature's warm-up request, and real rows, with the answers to expect."""
    model = kb.load(FIXTURES / f"{name}.keras")
    kb.export(model, folder)
    warmups = dict(warmup_requests(folder))
    assert warmups.keys() == SIGNATURES[name]
    with loaded(folder) as send:
        for signature, rows in warmups.items():
            yield signature, rows, send(signature, rows)
    if "serving_examples" not in warmups:
        x = inputs_of(name)
        rows = dict.fromkeys(warmups["serving_default"], x)
        yield "serving_default", rows, {"probabilities": model.predict(x, verbose=0)}


@pytest.mark.skipif(sys.platform != "linux", reason="TensorFlow Serving runs on Linux.")
def test_every_signature_answers_in_the_cpp_loader(python, tmp_path):
    requests, expected = collections.defaultdict(list), []
    for name in SIGNATURES:
        folder = tmp_path / name / "1"
        for signature, rows, outputs in exchanges(name, folder):
            (saved,) = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
            ports = saved.signature_def[signature]
            feeds = {
                ports.inputs[key].name: tf.make_tensor_proto(values).SerializeToString()
                for key, values in rows.items()
            }
            requests[str(folder)].append((feeds, [ports.outputs[key].name for key in outputs]))
            expected += outputs.values()
    (tmp_path / "requests.pkl").write_bytes(pickle.dumps(requests))
    python(Path(__file__).with_name("cpp_loader.py"))
    answers = pickle.loads((tmp_path / "answers.pkl").read_bytes())
    for found, wanted in zip([y for answer in answers for y in answer], expected, strict=True):
        if wanted.dtype == object:
            assert found == wanted.ravel().tolist()
        else:
            numbers = np.frombuffer(found, wanted.dtype)
            np.testing.assert_allclose(numbers, wanted.ravel(), rtol=1e-4, atol=1e-5)
