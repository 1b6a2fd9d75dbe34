"""Rare classes, beside LightGBM: python benchmarks/rare_classes.py DATA SPLIT..."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import add_missing
from sklearn.metrics import average_precision_score, brier_score_loss
from sklearn.model_selection import train_test_split
from tables import lightgbm_baseline, read_table

import keras_boostres as kb


def telco():
    table = pd.read_csv(Path(sys.argv[1]) / "messy/Telco-Customer-Churn.csv", na_values=" ")
    x = table.drop(columns=["customerID", "Churn"])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    return x, (table["Churn"] == "Yes").to_numpy(int)


def thinned_adult():
    x, y = read_table(sys.argv[1], "adult")
    positives = np.random.default_rng(0).permutation(np.flatnonzero(y))
    rows = np.r_[np.flatnonzero(y == 0), positives[: round(np.sum(y == 0) * 3 / 97)]]
    return x.iloc[rows], y[rows]


TABLES = {"telco": telco, "adult, 3% positive": thinned_adult}


def measure(table, model, split):
    x, y = TABLES[table]()
    train, test, y_train, y_test = train_test_split(
        x, y, test_size=0.3, random_state=split, stratify=y
    )
    if model == "auto":
        fitted = kb.BoostResClassifier().fit(train, y_train)
    else:
        fitted = lightgbm_baseline(table, train, y_train)
    chance = fitted.predict_proba(test)[:, 1]
    return {
        "brier": brier_score_loss(y_test, chance),
        "average_precision": average_precision_score(y_test, chance),
    }


cases = [
    {"table": table, "model": model, "split": int(split)}
    for split in sys.argv[2:]
    for table in TABLES
    for model in ("lightgbm", "auto")
]
print(pd.DataFrame(add_missing("rare_classes", cases, measure)).groupby(["table", "model"]).mean())
