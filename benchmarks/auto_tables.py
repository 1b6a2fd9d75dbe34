"""`auto` beside LightGBM and CatBoost: python benchmarks/auto_tables.py DATA fresh|business

Run it on one thread. Each table's result is added to results/auto_SUITE.jsonl, and one that is
already there is not run again. CatBoost is left out of the business tables, where it takes long.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import peers
from common import add_missing
from tables import REGRESSION, lightgbm_baseline

_, DATA, SUITE = sys.argv


def fit_catboost(table, x, y):
    import catboost

    kind = catboost.CatBoostRegressor if table in REGRESSION else catboost.CatBoostClassifier
    model = kind(thread_count=1, verbose=0, allow_writing_files=False)
    return model.fit(x, y, list(x.select_dtypes("category")))


def measure(table):
    train, test, y_train, y_test = peers.split_sample(DATA, table, seed=0)
    their_train, their_test = peers.for_peers(train, test)
    fits = {
        "lightgbm": lambda: lightgbm_baseline(table, their_train, y_train),
        "auto": lambda: peers.estimator_for(table).fit(train, y_train),
    }
    if SUITE == "fresh":
        fits["catboost"] = lambda: fit_catboost(table, their_train, y_train)
    row, fitted = {"rows": len(train)}, {}
    for name, fit in fits.items():
        fitted[name], seconds = peers.timed(fit)
        error = peers.error_of(fitted[name], test if name == "auto" else their_test, y_test)
        row |= {f"{name}_error": error, f"{name}_fit_seconds": round(seconds, 2)}

    # The two take turns, so that both meet the same machine.
    batches = {"auto": test, "lightgbm": their_test}
    rounds = [
        [
            peers.timed(lambda n=name, x=x: peers.predictions(fitted[n], x))[1]
            for name, x in batches.items()
        ]
        for _ in range(7)
    ]
    for name, seconds in zip(batches, np.median(rounds, axis=0), strict=True):
        row[f"{name}_predict_us"] = round(1e6 * seconds / len(test), 2)
    return row | {"members": [layer.name for layer in fitted["auto"].model_.members]}


def summary(results):
    rows = pd.DataFrame(results).set_index("table")
    table = pd.DataFrame({"gain": 100 * (1 - rows["auto_error"] / rows["lightgbm_error"])})
    table["fit_seconds"] = rows["auto_fit_seconds"]
    table["predict_ratio"] = rows["auto_predict_us"] / rows["lightgbm_predict_us"]
    if SUITE == "fresh":
        table["catboost_gain"] = 100 * (1 - rows["catboost_error"] / rows["lightgbm_error"])
        table["fit_ratio"] = rows["auto_fit_seconds"] / rows["catboost_fit_seconds"]
    return pd.concat([table, table.agg(["mean", "median"])]).round(2).to_string()


warnings.simplefilter("ignore")
cases = [{"table": table} for table in {"fresh": peers.FRESH, "business": peers.BUSINESS}[SUITE]]
print(summary(add_missing(f"auto_{SUITE}", cases, measure)))
