"""500 imported trees of 31 leaves, beside LightGBM: python benchmarks/imported_speed.py DATA"""

import sys

import lightgbm as lgb
import numpy as np
from common import median_seconds, record
from tables import REGRESSION, as_numbers, split_table

import keras_boostres as kb

ROWS = 10_000


def measure(name):
    train, test, y, _ = split_table(sys.argv[1], name)
    kind = lgb.LGBMRegressor if name in REGRESSION else lgb.LGBMClassifier
    rounds = 500 // (1 if name in REGRESSION or y.max() == 1 else y.max() + 1)
    categorical = np.flatnonzero(train.dtypes == "category").tolist()
    source = kind(n_estimators=rounds, learning_rate=0.03, n_jobs=1, verbose=-1)
    source.fit(as_numbers(train), y, categorical_feature=categorical)
    model, x = kb.from_trees(source), np.resize(as_numbers(test), (ROWS, test.shape[1]))
    calls = {
        "lightgbm": lambda: source.booster_.predict(x, num_threads=1),
        "predict": lambda: model.predict(x, verbose=0),
        "one_batch": lambda: model.predict_on_batch(x),
    }
    row = {f"{key}_us": round(1e6 * t / ROWS, 1) for key, t in median_seconds(calls, 3).items()}
    return {"table": name, "features": x.shape[1], **row}


tables = ["adult", "higgs_sample", "california_housing", "dna", "madelon"]
record("imported_speed", list(map(measure, tables)))
