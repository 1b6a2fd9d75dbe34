"""Writes a SavedModel, and loads it again in the steps that TensorFlow Serving takes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres.graphs.equivalence import Rows


def write_saved_model(model: keras.Layer, functions: Mapping[str, Any], folder: Path) -> None:
    """Write each `tf.function`, which uses the weights of `model`, as a signature."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    with without_cudnn(model):
        for name, function in functions.items():
            function.get_concrete_function()
            archive.add_endpoint(name, function)
        try:
            archive.write_out(str(folder), verbose=False)
        except tf.errors.OpError as error:
            raise OSError(f"Cannot write the SavedModel: {error.message}") from error


@contextlib.contextmanager
def without_cudnn(model: keras.Layer) -> Iterator[None]:
    """Trace recurrent layers as loops. Where Keras sees a GPU, it uses an op that no CPU has."""
    with contextlib.ExitStack() as stack:
        for layer in (each for each in layers_within(model) if hasattr(each, "use_cudnn")):
            stack.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
            layer.use_cudnn = False
        yield


@contextlib.contextmanager
def loaded(folder: Path) -> Iterator[Callable[[str, Rows], Rows]]:
    """Yield a function that sends rows to a signature.

    Like the server, it runs the graph in a session. `tf.saved_model.load` would rebuild the Python
    objects as well, which takes longer and joins the caller's distribution strategy.
    """
    (saved,) = saved_model_pb2.SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    ).meta_graphs
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(saved.graph_def, name="")
    with contextlib.closing(tf.compat.v1.Session(graph=graph)) as session:
        assets = {
            asset.tensor_info.name: str(folder / "assets" / asset.filename)
            for asset in saved.asset_file_def
        }
        variables = {saved.saver_def.filename_tensor_name: str(folder / "variables" / "variables")}
        session.run(saved.saver_def.restore_op_name, variables | assets)
        (initializer,) = saved.signature_def["__saved_model_init_op"].outputs.values()
        session.run(initializer.name, assets)
        yield functools.partial(_send, session, saved)


def _send(session: Any, saved: meta_graph_pb2.MetaGraphDef, name: str, rows: Rows) -> Rows:
    signature = saved.signature_def[name]
    feeds = {signature.inputs[key].name: values for key, values in rows.items()}
    return session.run({key: tensor.name for key, tensor in signature.outputs.items()}, feeds)


def write_warmup_requests(folder: Path, requests: Mapping[str, Rows]) -> None:
    """Write a PredictionLog for each signature, which TensorFlow Serving replays as it starts.

    The message is spelled out because the package that defines it pins an older TensorFlow.
    """
    with tf.io.TFRecordWriter(str(folder / "assets.extra/tf_serving_warmup_requests")) as writer:
        for signature, rows in requests.items():
            request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
            for name, values in rows.items():
                tensor = tf.make_tensor_proto(values).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, tensor))  # inputs[name]
            writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """Encode a length-delimited field of a protocol buffer."""
    header, length = [number << 3 | 2], len(payload)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + payload
