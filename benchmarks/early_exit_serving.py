"""Early exit by the clock: python benchmarks/early_exit_serving.py DATA CACHE THREADS [MODEL ...]

It times `predict` and each export against the whole model's, in batches of 32 and of 1. A MODEL is
resnet20_shared, or one that early_exit.py has left in CACHE. Run it on a quiet machine.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import median_seconds, record

import keras_boostres as kb

data, cache, threads = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
tf.config.threading.set_intra_op_parallelism_threads(threads)
tf.config.threading.set_inter_op_parallelism_threads(threads)
ROWS = 64
# A server needs only this much. It prints its peak memory in megabytes.
SERVER = """
import re, sys, numpy
from ai_edge_litert.interpreter import Interpreter
run, rows = Interpreter(sys.argv[1]).get_signature_runner(), dict(numpy.load(sys.argv[2]))
for row in zip(*rows.values()):
    run(**{name: values[None] for name, values in zip(rows, row)})
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1000)
"""


def send(signature, rows, size, convert=np.asarray):
    for start in range(0, len(next(iter(rows.values()))), size):
        signature(**{name: convert(values[start : start + size]) for name, values in rows.items()})


def speedups(fast, rows, size, folder, file=None):
    """Return the whole model's time over ours: in `predict`, and against its SavedModel."""
    x = rows if len(rows) > 1 else rows["images"]
    calls = {}
    for key, model in {"model": fast.model, "ours": fast}.items():
        if not (folder / key).exists():
            kb.export(model, folder / key)
        loaded = tf.saved_model.load(folder / key / "1")
        calls[key, "predict"] = functools.partial(model.predict, x, size, verbose=0)
        calls[key, "served"] = lambda loaded=loaded: send(
            loaded.signatures["serving_default"], rows, size, tf.constant
        )
    if file:
        signature = Interpreter(str(file), num_threads=threads).get_signature_runner()
        calls["file"] = functools.partial(send, signature, rows, size)
    seconds = median_seconds(calls, rounds=2)
    ratios = {way: seconds["model", way] / seconds["ours", way] for way in ("predict", "served")}
    return ratios | ({"file": seconds["model", "served"] / seconds["file"]} if file else {})


def pretrained(name, folder):
    import keras_hub  # noqa: F401  (it registers its layers)

    fast = kb.load(cache / name / "fast.keras")
    rows = {key: values[:ROWS] for key, values in np.load(cache / name / "rows.npz").items()}
    for size in (32, 1) if threads > 1 else (1,):  # early_exit.py has the other case.
        yield {"batch": size} | speedups(
            fast, rows, size, cache / name, cache / name / "fast.tflite"
        )
    np.savez(folder / "rows.npz", **rows)
    for file in (cache / name / "fast.tflite", cache / name / "plain.tflite"):
        peak = subprocess.check_output([sys.executable, "-c", SERVER, file, folder / "rows.npz"])
        yield {"file": file.name, "megabytes": file.stat().st_size / 1e6, "peak": int(peak)}


def shared_head(folder):
    pixels = (
        kb.data.read_images(data / "images" / "cifar10")["test"].pixels[:2512].astype("float32")
    )
    model = kb.zoo.resnet20_shared(weights="cifar10")
    calibrated = {"validation_data": pixels[512:], "max_disagreement": 0.01, "verbose": 0}
    for size in (32, 1):
        for kind, options in {"confidence": {}, "calibrated": calibrated}.items():
            fast = kb.early_exit(model, batch_size=size, **options)
            ratios = speedups(fast, {"images": pixels[:256]}, size, folder / f"{kind}{size}")
            yield {"batch": size, "kind": kind, "exits": fast.record.plan.kept} | ratios


for name in sys.argv[4:] or ["resnet20_shared", "distilbert", "dinov2", "resnet18"]:
    with tempfile.TemporaryDirectory() as scratch:
        rows = (
            shared_head(Path(scratch))
            if name == "resnet20_shared"
            else pretrained(name, Path(scratch))
        )
        record(f"early_exit_serving_{name}_{threads}", rows)
