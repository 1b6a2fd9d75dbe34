"""The estimators beside LightGBM: python benchmarks/tables_accuracy.py DATA MODEL [SPLIT ...]

MODEL is lightgbm, auto, networks (auto without its imported member), resnet_dt or grownet. Each
result is added to results/tables_accuracy.jsonl, and one that is already there is not run again.
"""

import sys
import time

import numpy as np
import pandas as pd
from common import add_missing
from sklearn.metrics import log_loss, root_mean_squared_error
from tables import REGRESSION, lightgbm_baseline, split_table

import keras_boostres as kb

TABLES = ["glass", "soybean", "yeast", "dna", "madelon", "satellite", "higgs_sample", "adult"]
TABLES += ["shuttle", "letter", "covtype", "california_housing", "diamonds"]


def fit(model, name, x, y):
    if model == "lightgbm":
        return lightgbm_baseline(name, x, y)
    kind = kb.BoostResRegressor if name in REGRESSION else kb.BoostResClassifier
    return (kind(boosted_trees=False) if model == "networks" else kind(model)).fit(x, y)


def measure(table, model, split):
    train, test, y_train, y_test = split_table(sys.argv[1], table, split)
    start = time.process_time()
    fitted = fit(model, table, train, y_train)
    row = {"cpu_seconds": round(time.process_time() - start, 1)}
    if table in REGRESSION:
        return row | {"error": root_mean_squared_error(y_test, fitted.predict(test))}
    probabilities = fitted.predict_proba(test)
    loss = log_loss(y_test, probabilities, labels=fitted.classes_)
    return row | {"error": np.mean(probabilities.argmax(1) != y_test), "log_loss": loss}


def summary(results, model):
    """A gain is 1 - our error / the baseline's, over the splits that both have run."""
    rows = pd.DataFrame(results).set_index(["model", "table", "split"])
    pairs = rows.loc[model].join(rows.loc["lightgbm"].add_suffix("_lightgbm"), how="inner")
    means = pairs.groupby("table", sort=False).mean()
    floor = np.where(means.index.isin(REGRESSION), 0, 0.001)
    means["gain"] = 1 - (means["error"] + floor) / (means["error_lightgbm"] + floor)
    means["splits"] = pairs.groupby("table").size()
    means["spread"] = pairs.groupby("table")["error_lightgbm"].std()
    return f"{means.round(4).to_string()}\n\n{means.mean().round(4).to_string()}"


_, _, model, *splits = sys.argv
cases = [{"table": t, "model": model, "split": int(split)} for split in splits for t in TABLES]
print(summary(add_missing("tables_accuracy", cases, measure), model))
