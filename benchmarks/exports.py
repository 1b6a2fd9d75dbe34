"""What an export costs, and what folding batch normalisation saves: python benchmarks/exports.py"""

import collections
import functools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import tensorflow as tf
from common import record

import keras_boostres as kb
from keras_boostres.serving import litert, model_signatures

FILES = {"saved_model": "1", "onnx": "m.onnx", "litert": "m.tflite"}


def cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def runner(format, path):
    """Return a function that gives images to an export, on one thread."""
    if format == "saved_model":
        served = tf.saved_model.load(path)
        return lambda x: served.signatures["serving_default"](images=x)
    if format == "onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return lambda x: session.run(None, {"images": x})
    call = litert.interpreter(path.read_bytes(), num_threads=1).get_signature_runner()
    return lambda x: call(images=x)


def measure(model, format, folder):
    paths = {name: Path(folder, name, FILES[format]) for name in ("unfolded", "folded")}
    with mock.patch.object(model_signatures, "with_norms_folded", lambda model: model):
        kb.export(model, paths["unfolded"])
    export_seconds = cpu_seconds(lambda: kb.export(model, paths["folded"]))
    row = {"format": format, "export_s": round(export_seconds, 1)}
    runners = {name: runner(format, path) for name, path in paths.items()}
    for rows in (1, 32):
        x = np.full((rows, 32, 32, 3), 99, "float32")
        seconds = collections.defaultdict(list)
        for _ in range(16):
            for name, call in runners.items():
                seconds[name].append(cpu_seconds(functools.partial(call, x)))
        ratio = statistics.median(seconds["unfolded"]) / statistics.median(seconds["folded"])
        row[f"folding_speed_up_{rows}"] = round(ratio, 2)
    return row


if __name__ == "__main__":
    resnet = kb.zoo.resnet20(weights="cifar10")
    with tempfile.TemporaryDirectory() as folder:
        record("exports", [measure(resnet, format, folder) for format in FILES])
