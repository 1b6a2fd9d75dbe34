"""The estimators beside LightGBM: python benchmarks/tables_accuracy.py DATA MODEL [SPLIT ...]

MODEL is lightgbm, auto, networks (auto without its imported member), resnet_dt or grownet. Each
result is added to results/tables_accuracy.jsonl, and one that is already there is not run again.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
from common import RESULTS
from sklearn.metrics import log_loss, root_mean_squared_error
from tables import REGRESSION, lightgbm_baseline, split_table

import keras_boostres as kb

TABLES = ["glass", "soybean", "yeast", "dna", "madelon", "satellite", "higgs_sample", "adult"]
TABLES += ["shuttle", "letter", "covtype", "california_housing", "diamonds"]
FILE = RESULTS / "tables_accuracy.jsonl"


def fit(model, name, x, y):
    if model == "lightgbm":
        return lightgbm_baseline(name, x, y)
    kind = kb.BoostResRegressor if name in REGRESSION else kb.BoostResClassifier
    return (kind(boosted_trees=False) if model == "networks" else kind(model)).fit(x, y)


def measure(data, model, name, split):
    train, test, y_train, y_test = split_table(data, name, split)
    start = time.process_time()
    fitted = fit(model, name, train, y_train)
    took = round(time.process_time() - start, 1)
    row = {"table": name, "model": model, "split": split, "cpu_seconds": took}
    if name in REGRESSION:
        return row | {"error": root_mean_squared_error(y_test, fitted.predict(test))}
    probabilities = fitted.predict_proba(test)
    loss = log_loss(y_test, probabilities, labels=fitted.classes_)
    return row | {"error": np.mean(probabilities.argmax(1) != y_test), "log_loss": loss}


def stored():
    return [json.loads(line) for line in FILE.read_text().splitlines()] if FILE.exists() else []


def summary(model):
    """A gain is 1 - our error / the baseline's, over the splits that both have run."""
    rows = pd.DataFrame(stored()).set_index(["model", "table", "split"])
    pairs = rows.loc[model].join(rows.loc["lightgbm"], rsuffix="_lightgbm", how="inner")
    means = pairs.groupby("table", sort=False).mean()
    floor = np.where(means.index.isin(REGRESSION), 0, 0.001)
    means["gain"] = 1 - (means["error"] + floor) / (means["error_lightgbm"] + floor)
    means["splits"] = pairs.groupby("table").size()
    means["spread"] = pairs.groupby("table")["error_lightgbm"].std()
    return f"{means.round(4).to_string()}\n\n{means.mean().round(4).to_string()}"


if __name__ == "__main__":
    data, model, *splits = sys.argv[1:]
    for split in map(int, splits):
        for name in TABLES:
            if (name, model, split) not in {(r["table"], r["model"], r["split"]) for r in stored()}:
                line = json.dumps(measure(data, model, name, split))
                with FILE.open("a") as file:
                    print(line, file=file)
    print(summary(model))
