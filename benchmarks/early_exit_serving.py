"""Early exit by the clock: python benchmarks/early_exit_serving.py DATA CACHE THREADS [MODEL ...]

It times `predict` and the SavedModel, in batches of 32 and of 1, against the whole model's. A MODEL
is resnet20_shared, or one that early_exit.py has left in CACHE. Run it on a quiet machine.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from common import median_seconds, record

import keras_boostres as kb

data, cache, threads = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
tf.config.threading.set_intra_op_parallelism_threads(threads)
tf.config.threading.set_inter_op_parallelism_threads(threads)


def load(name):
    """Return an early-exit model, and test rows as a list with an array for each input."""
    if name == "resnet20_shared":
        pixels = kb.data.read_images(data / "images" / "cifar10")["test"].pixels
        return kb.early_exit(kb.zoo.resnet20_shared(weights="cifar10")), [pixels[:256]]
    import keras_hub  # noqa: F401  (it registers its layers)

    arrays = np.load(cache / f"{name}_rows.npz").values()
    return kb.load(cache / f"{name}.keras"), [values[:64] for values in arrays]


def measure(name, folder):
    fast, arrays = load(name)
    inputs = keras.tree.flatten(fast.input)
    arrays = [values.astype(x.dtype) for values, x in zip(arrays, inputs, strict=True)]
    rows = keras.tree.pack_sequence_as(fast.input, arrays)
    models = {"model": fast.model, "ours": fast}
    loaded = {key: tf.saved_model.load(kb.export(each, folder)) for key, each in models.items()}

    def serve(key, size):
        for start in range(0, len(arrays[0]), size):
            pairs = zip(inputs, arrays, strict=True)
            request = {x.name: tf.constant(values[start : start + size]) for x, values in pairs}
            loaded[key].signatures["serving_default"](**request)

    def predict(key, size):
        models[key].predict(rows, size, verbose=0)

    for run in (predict, serve):
        for size in (32, 1):
            calls = {key: lambda key=key, run=run, size=size: run(key, size) for key in models}
            seconds = median_seconds(calls, rounds=3)
            speedup = round(seconds["model"] / seconds["ours"], 2)
            yield {"model": name, "threads": threads, "way": run.__name__, "batch": size} | {
                "speedup": speedup
            }


for name in sys.argv[4:] or ["resnet20_shared", "resnet18"]:
    with tempfile.TemporaryDirectory() as folder:
        record(f"early_exit_serving_{name}_{threads}", measure(name, folder))
