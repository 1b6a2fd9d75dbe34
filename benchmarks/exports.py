"""What an export's check costs, and what folding saves: python benchmarks/exports.py"""

import collections
import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import lightgbm as lgb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import tensorflow as tf
from common import record

import keras_boostres as kb
from keras_boostres.serving import model_signatures, references, writers

FILES = {"saved_model": "1", "onnx": "m.onnx", "litert": "m.tflite"}


def cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def export(model, format, folder):
    write = model.export if isinstance(model, kb.BoostResClassifier) else None
    path = Path(tempfile.mkdtemp(dir=folder), FILES[format])
    return write(path, format) if write else kb.export(model, path, format)


def check_share(name, model, format, folder):
    """The time spent on running the source, and on loading and running the export."""
    spent = []

    def timed(function):
        def call(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            spent.append(time.process_time() - start)
            return result

        return call

    @contextlib.contextmanager
    def loaded(path, load=writers.loaded):
        with contextlib.ExitStack() as stack:
            yield timed(stack.enter_context)(load(path))

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(writers, "loaded", loaded))
        for owner, step in [
            (references.Reference, "with_batches"),
            (references.Reference, "check"),
            (model_signatures, "encoded_reference"),
        ]:
            patches.enter_context(mock.patch.object(owner, step, timed(getattr(owner, step))))
        total = cpu_seconds(lambda: export(model, format, folder))
    return {
        "model": name,
        "format": format,
        "export_s": round(total, 2),
        "check_s": round(sum(spent), 2),
    }


def runner(format, path):
    """A function of images, and the ops that the runtime is left with, where it shows them."""
    if format == "saved_model":
        served = tf.saved_model.load(path)
        return (lambda x: served.signatures["serving_default"](images=x)), None
    if format == "onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.optimized_model_filepath = 1, f"{path}.optimised"
        session = onnxruntime.InferenceSession(path, options)
        nodes = onnx.load(f"{path}.optimised", "protobuf").graph.node
        return (lambda x: session.run(None, {"images": x})), len(nodes)
    interpreter = tf.lite.Interpreter(str(path), num_threads=1)
    call = interpreter.get_signature_runner()
    return (lambda x: call(images=x)), None


def folding_gain(model, format, folder):
    folded = runner(format, export(model, format, folder))
    with mock.patch.object(model_signatures, "with_norms_folded", lambda model: model):
        unfolded = runner(format, export(model, format, folder))
    row = {"format": format, "ops_folded": folded[1], "ops_unfolded": unfolded[1]}
    for rows in (1, 32):
        x, seconds = np.full((rows, 32, 32, 3), 99, "float32"), collections.defaultdict(list)
        for _ in range(16):
            for name, (call, _) in {"folded": folded, "unfolded": unfolded}.items():
                seconds[name].append(cpu_seconds(functools.partial(call, x)))
        ratio = statistics.median(seconds["folded"]) / statistics.median(seconds["unfolded"])
        row[f"folded_over_unfolded_{rows}"] = round(ratio, 2)
    return row


def subjects():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(500, 8))).add_prefix("x")
    y = x["x0"] * x["x1"] > 0
    trees = lgb.LGBMClassifier(n_estimators=200, n_jobs=1, verbose=-1).fit(x, y)
    table = x.assign(shop=rng.choice(list("abcde"), len(x)))
    return [
        ("resnet20", kb.zoo.resnet20(weights="cifar10"), FILES),
        ("imported trees", kb.from_trees(trees), FILES),
        ("estimator", kb.BoostResClassifier(max_steps=5).fit(table, y), ["saved_model"]),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        models = subjects()
        checks = [
            check_share(n, m, format, folder) for n, m, formats in models for format in formats
        ]
        gains = [folding_gain(models[0][1], format, folder) for format in FILES]
    record("export_checks", checks)
    record("export_folding", gains)
