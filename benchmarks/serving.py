"""The `auto` export for adult, beside LightGBM: python benchmarks/serving.py DATA"""

import sys
import tempfile

import tensorflow as tf
from common import median_seconds, record
from tables import lightgbm_baseline, split_table

import keras_boostres as kb
from keras_boostres.tabular.signatures import input_keys

train, test, y, _ = split_table(sys.argv[1], "adult")
baseline = lightgbm_baseline("adult", train, y)
with tempfile.TemporaryDirectory() as folder:
    served = tf.saved_model.load(kb.BoostResClassifier().fit(train, y).export(folder))


def measure(count, repeats):
    rows = test[:count]
    request = {
        key: tf.constant(column.astype(str).fillna("").tolist())
        if column.dtype == "category"
        else tf.constant(column.to_numpy(float))
        for key, (_, column) in zip(input_keys(list(rows)), rows.items(), strict=True)
    }
    calls = {
        "export_ms": lambda: served.signatures["serving_default"](**request),
        "lightgbm_ms": lambda: baseline.predict_proba(rows),
    }
    timings = median_seconds(calls, rounds=3, repeats=repeats)
    return {"rows": count} | {name: round(1e3 * value, 2) for name, value in timings.items()}


record("serving", [measure(1, 100), measure(10_000, 1)])
