"""Early exit on pretrained classifiers: python benchmarks/early_exit.py DATA CACHE [MODEL ...]

It measures CPU time on one thread. The models are in early_exit_models.py. CACHE is a folder for
their heads, and for the files that early_exit_serving.py times.
"""

import dataclasses
import shutil
import sys
import tempfile
import time
from pathlib import Path

import early_exit_models
import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
from common import record

import keras_boostres as kb
from keras_boostres.exits.record import Plan
from keras_boostres.exits.rows import as_state
from keras_boostres.exits.runners import Runners

BATCH, ROWS_A_ROUND = 32, 192
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def plain_int8(model):
    """Return the whole model for one row, under the quantiser's own dynamic recipe."""
    specs = keras.tree.map_structure(
        lambda x: tf.TensorSpec((1, *x.shape[1:]), x.dtype, x.name), model.input
    )
    function = tf.function(lambda x: {"output": model(x)}, input_signature=[specs])
    function.get_concrete_function()
    archive = keras.export.ExportArchive()
    archive.add_endpoint("serving_default", function)
    with tempfile.TemporaryDirectory() as folder:
        archive.write_out(folder, verbose=False)
        content = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    whole = quantizer.Quantizer(bytearray(content))
    whole.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    return bytes(whole.quantize(enable_progress_report=False).quantized_model)


def row_by_row(content, output, trims):
    """Return a function that sends a LiteRT file one row at a time."""
    signature = Interpreter(model_content=content, num_threads=1).get_signature_runner()

    def answer(row):
        length = row["padding_mask"].sum() if trims and "padding_mask" in row else None
        return signature(**{name: values[None, :length] for name, values in row.items()})[output][0]

    def run(x):
        named = x if isinstance(x, dict) else {"images": x}
        rows = zip(*named.values(), strict=True)
        return np.array([answer(dict(zip(named, row, strict=True))) for row in rows])

    return run


def measure(name, data, cache):
    model, fitting, calibration, (x, y) = getattr(early_exit_models, name)(data, cache)
    x = x if isinstance(x, dict) else x.astype("float32")
    options = {"data": fitting[0], "validation_data": calibration[0], "verbose": 0}
    fast, making_seconds = timed(kb.early_exit, model, precision="int8", **options)
    shutil.rmtree(folder := cache / name, ignore_errors=True)
    folder.mkdir()
    fast.save(folder / "fast.keras")
    file = kb.export(fast, folder / "fast.tflite")
    (folder / "plain.tflite").write_bytes(plain_int8(model))
    np.savez(folder / "rows.npz", **(x if isinstance(x, dict) else {"images": x}))

    def part(start, count=ROWS_A_ROUND):
        return keras.tree.map_structure(lambda values: values[start : start + count], x)

    in_float32 = fast.for_saved_model()
    no_exits = Runners(fast.model, dataclasses.replace(in_float32.record, plan=Plan()), ())
    ways = {
        "model": lambda rows: model.predict(rows, BATCH, verbose=0),
        "trimmed": lambda rows: no_exits.predict([rows], BATCH),
        "float32 exits": lambda rows: in_float32.predict(rows, BATCH, verbose=0),
        "plain int8": row_by_row((folder / "plain.tflite").read_bytes(), "output", trims=True),
        "predict": lambda rows: fast.predict(rows, BATCH, verbose=0),
        "file": row_by_row(file.read_bytes(), "probabilities", trims=False),
    }
    for way in ways.values():
        way(part(0, 2 * BATCH + 1))
    # The fallback is traced only once a row needs it.
    fast.runners().scheduler.run_through(as_state(part(0, 2), fast.input), BATCH)
    rounds = [
        {key: timed(way, part(start)) for key, way in ways.items()}
        for start in range(0, len(y), ROWS_A_ROUND)
    ]
    classes = {key: np.concatenate([each[key][0] for each in rounds]).argmax(1) for key in ways}
    seconds = {key: np.array([each[key][1] for each in rounds]) for key in ways}
    for key in ways:
        yield {
            "model": name,
            "way": key,
            "milliseconds": 1000 * seconds[key].sum() / len(y),
            "speedup": seconds["model"].sum() / seconds[key].sum(),
            "median_speedup": np.median(seconds["model"] / seconds[key]),
            "changed": np.mean(classes[key] != classes["model"]),
            "accuracy": np.mean(classes[key] == y),
        }
    rows = len(fitting[1]) + len(calibration[1])
    yield {
        "model": name,
        "making_seconds": making_seconds,
        "predict_seconds": seconds["model"].sum() / len(y) * rows,
        "rows_by_stage": np.bincount(fast.exit_stages(x))[1:].tolist(),
    }


if __name__ == "__main__":
    for name in sys.argv[3:] or ["distilbert", "dinov2", "resnet18"]:
        record(f"early_exit_{name}", measure(name, *map(Path, sys.argv[1:3])))
