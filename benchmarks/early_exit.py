"""Early exit on pretrained classifiers: python benchmarks/early_exit.py DATA CACHE [MODEL ...]

Run it on one thread, since it measures CPU time. The models are in early_exit_models.py. CACHE is
a folder for their heads, and for the results that early_exit_serving.py times.
"""

import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import early_exit_models
import keras
import numpy as np
from common import record

import keras_boostres as kb
from keras_boostres.exits import conversion

LIMITS, BATCH, ROWS_A_ROUND = (0.01, 0.02), 32, 256


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def make_exits(model, data, held_out):
    """Return a model for each limit, and the time of the first. The second reuses its passes."""
    passes, collect = [], conversion.collect_outputs

    def remembered(*args):
        passes.append(collect(*args))
        return passes[-1]

    def make(limit):
        options = {"validation_data": held_out, "max_disagreement": limit, "verbose": 0}
        return kb.early_exit(model, data=data, **options)

    with mock.patch.object(conversion, "collect_outputs", remembered):
        first, seconds = timed(make, LIMITS[0])
    with mock.patch.object(conversion, "collect_outputs", side_effect=passes):
        return {LIMITS[0]: first, LIMITS[1]: make(LIMITS[1])}, seconds


def measure(name, data, cache):
    model, fitting, calibration, (x, y) = getattr(early_exit_models, name)(data, cache)
    fast, making_seconds = make_exits(model, fitting[0], calibration[0])
    fast[LIMITS[0]].save(cache / f"{name}.keras")
    np.savez(cache / f"{name}_rows.npz", *keras.tree.flatten(x))

    def part(start, count=ROWS_A_ROUND):
        return keras.tree.map_structure(lambda values: values[start : start + count], x)

    # A row that never stops shows what is gained, or lost, by anything but stopping.
    scheduler, few = fast[LIMITS[0]].scheduler(), [part(i, BATCH) for i in range(0, 128, BATCH)]
    scheduler.run(few[:1], np.inf)
    model.predict_on_batch(few[0])
    otherwise = statistics.median(
        timed(model.predict_on_batch, rows)[1] / timed(scheduler.run, [rows], np.inf)[1]
        for rows in few
    )

    models = {"model": model, **fast}
    fast[LIMITS[1]].scheduler().run(few[:1], np.inf)
    model.predict(part(0, BATCH + 1), BATCH, verbose=0)
    rounds = [
        {key: timed(each.predict, part(start), BATCH, verbose=0) for key, each in models.items()}
        for start in range(0, len(y), ROWS_A_ROUND)
    ]
    answers = {key: np.concatenate([each[key][0] for each in rounds]) for key in models}
    seconds = {key: np.array([each[key][1] for each in rounds]) for key in models}
    if answers["model"].min() < 0:
        answers = {key: np.asarray(keras.ops.softmax(z)) for key, z in answers.items()}

    one_predict = seconds["model"].sum() / len(y) * (len(fitting[1]) + len(calibration[1]))
    for limit in LIMITS:
        ours, own = answers[limit], answers["model"]
        early = np.flatnonzero(np.abs(ours - own).max(axis=1) > 1e-5)
        chosen = early, ours[early].argmax(axis=1)
        yield {
            "model": name,
            "limit": limit,
            "speedup": seconds["model"].sum() / seconds[limit].sum(),
            "median_speedup": np.median(seconds["model"] / seconds[limit]),
            "without_stopping": otherwise,
            "disagreement": np.mean(ours.argmax(1) != own.argmax(1)),
            "accuracy": np.mean(ours.argmax(1) == y),
            "model_accuracy": np.mean(own.argmax(1) == y),
            "stopped_early": len(early) / len(y),
            "early_probability": float(ours[chosen].mean()),
            "model_probability": float(own[chosen].mean()),
            "exits": [index + 1 for index in fast[limit].kept],
            "making_over_predict": making_seconds / one_predict,
        }


if __name__ == "__main__":
    for name in sys.argv[3:] or ["distilbert", "dinov2", "resnet18"]:
        record(f"early_exit_{name}", measure(name, *map(Path, sys.argv[1:3])))
