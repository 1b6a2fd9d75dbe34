"""`auto` beside its peers: python benchmarks/auto_tables.py DATA assorted|business

Run it on one thread. Each table's result is added to results/auto_SUITE.jsonl, and CatBoost's to
results/catboost_SUITE.jsonl. One that is already there is not run again.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import peers
from common import add_missing
from tables import REGRESSION, lightgbm_baseline

_, DATA, SUITE = sys.argv


def measure_catboost(table):
    import catboost

    train, test, y_train, y_test = peers.split_sample(DATA, table, seed=0)
    train, test = peers.for_peers(train, test)
    kind = catboost.CatBoostRegressor if table in REGRESSION else catboost.CatBoostClassifier
    model = kind(thread_count=1, verbose=0, allow_writing_files=False)
    categories = list(train.select_dtypes("category"))
    _, seconds = peers.timed(lambda: model.fit(train, y_train, categories))
    error = peers.error_of(model, test, y_test)
    return {"catboost_error": error, "catboost_fit_seconds": round(seconds, 2)}


def measure(table):
    train, test, y_train, y_test = peers.split_sample(DATA, table, seed=0)
    their_train, their_test = peers.for_peers(train, test)
    fits = {
        "lightgbm": lambda: lightgbm_baseline(table, their_train, y_train),
        "auto": lambda: peers.estimator_for(table).fit(train, y_train),
    }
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


def summary(ours, catboosts):
    rows = pd.DataFrame(ours).merge(pd.DataFrame(catboosts)).set_index("table")
    columns = {
        "gain": 100 * (1 - rows["auto_error"] / rows["lightgbm_error"]),
        "catboost_gain": 100 * (1 - rows["catboost_error"] / rows["lightgbm_error"]),
        "fit_seconds": rows["auto_fit_seconds"],
        "catboost_fit_seconds": rows["catboost_fit_seconds"],
        "fit_ratio": rows["auto_fit_seconds"] / rows["catboost_fit_seconds"],
        "predict_us": rows["auto_predict_us"],
        "predict_ratio": rows["auto_predict_us"] / rows["lightgbm_predict_us"],
    }
    table = pd.DataFrame(columns)
    return pd.concat([table, table.agg(["mean", "median"])]).round(2).to_string()


warnings.simplefilter("ignore")
tables = {"assorted": peers.ASSORTED, "business": peers.BUSINESS}[SUITE]
cases = [{"table": table} for table in tables]
ours = add_missing(f"auto_{SUITE}", cases, measure)
print(summary(ours, add_missing(f"catboost_{SUITE}", cases, measure_catboost)))
