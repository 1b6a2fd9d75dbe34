"""The request that TensorFlow Serving replays before it takes traffic."""

from pathlib import Path

import numpy as np
import tensorflow as tf


def write_warmup_request(saved_model: Path, inputs: list[tf.TensorSpec]) -> None:
    """Write one PredictionLog for a single blank example.

    The message is spelled out because the package that defines it pins an older TensorFlow.
    """
    request = _field(1, _field(3, b"serving_default"))  # model_spec.signature_name
    for spec in inputs:
        shape = [1, *(size or 32 for size in spec.shape[1:])]
        blank = np.full(shape, b"" if spec.dtype == tf.string else 0, spec.dtype.as_numpy_dtype)
        tensor = tf.make_tensor_proto(blank).SerializeToString()
        request += _field(2, _field(1, spec.name.encode()) + _field(2, tensor))  # inputs[name]
    path = saved_model / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited protocol buffer field."""
    header, length = [number << 3 | 2], len(payload)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + payload
