"""Imported trees beside their sources: python benchmarks/import_fidelity.py DATA"""

import resource
import sys
import time

import lightgbm as lgb
import numpy as np
import tensorflow as tf
import xgboost as xgb
from common import median_seconds, record
from sklearn import ensemble, tree
from tables import REGRESSION, as_numbers, split_table

import keras_boostres as kb


def sources(task, categorical):
    types = ["c" if flag else "q" for flag in categorical]
    columns = ",".join(map(str, np.flatnonzero(categorical)))
    return [
        getattr(ensemble, f"RandomForest{task}")(random_state=0),
        getattr(tree, f"DecisionTree{task}")(random_state=0),
        getattr(ensemble, f"GradientBoosting{task}")(n_estimators=10, random_state=0),
        getattr(ensemble, f"HistGradientBoosting{task}")(categorical_features=categorical),
        getattr(lgb, f"LGBM{task}")(verbose=-1, cat_column=columns),
        getattr(xgb, f"XGB{task}")(enable_categorical=True, feature_types=types),
    ]


def compare(source, train, test, y):
    if type(source).__name__.startswith("GradientBoosting"):  # it takes no NaN
        train, test = np.nan_to_num(train), np.nan_to_num(test)
    source.fit(train, y)
    start = time.perf_counter()
    model = kb.from_trees(source)
    import_seconds = time.perf_counter() - start
    theirs, ours = getattr(source, "predict_proba", source.predict), tf.function(model)
    expected = theirs(test).reshape(len(test), -1)
    timings = median_seconds({"source": lambda: theirs(test), "ours": lambda: ours(test)}, 1)
    return {
        "source": type(source).__name__,
        "nodes": model.layers[1].num_nodes,
        "error": float(np.abs(ours(test) - expected).max() / np.abs(expected).max()),
        "import_seconds": round(import_seconds, 2),
        "process_peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2),
        **{f"{name}_us_a_row": round(1e6 * t / len(test), 1) for name, t in timings.items()},
    }


def measure(name):
    train, test, y, _ = split_table(sys.argv[1], name)
    task = "Regressor" if name in REGRESSION else "Classifier"
    for source in sources(task, (train.dtypes == "category").to_numpy()):
        yield {"table": name, **compare(source, as_numbers(train), as_numbers(test), y)}


tables = ["adult", "dna", "letter", "california_housing"]
record("import_fidelity", [row for name in tables for row in measure(name)])
