"""Quantiles of one fit, beside one LightGBM a level: python benchmarks/quantiles.py DATA [SEED]

It also trains on bike_sharing's first 17 months, and scores 90% intervals on the last six: never
calibrated, calibrated once on the month between, and calibrated on each month for the next.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from common import add_missing
from sklearn.metrics import mean_pinball_loss
from tables import lightgbm_baseline

import keras_boostres as kb

DATA, SEED = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 0
TABLES = ["abalone", "airfoil_self_noise", "insurance_charges", "seoul_bike", "miami_housing"]
LEVELS = [0.1, 0.5, 0.9]


def scores(y, quantiles):
    pairs = zip(quantiles.T, LEVELS, strict=True)
    return {
        "pinball": np.mean([mean_pinball_loss(y, each, alpha=level) for each, level in pairs]),
        "coverage": np.mean((quantiles[:, 0] <= y) & (y <= quantiles[:, -1])),
        "crossing": np.mean((np.diff(quantiles) < 0).any(axis=1)),
    }


def measure(table, seed):
    train, test, y_train, y_test = peers.split_sample(DATA, table, seed)
    ours = kb.BoostResRegressor().fit(train, y_train).predict_quantiles(test, LEVELS)
    train, test = peers.for_peers(train, test)
    fits = [lightgbm_baseline(table, train, y_train, objective="quantile", alpha=a) for a in LEVELS]
    theirs = np.transpose([fitted.predict(test) for fitted in fits])
    return scores(y_test, ours) | {f"lightgbm_{k}": v for k, v in scores(y_test, theirs).items()}


def measure_drift(table):
    x = pd.read_parquet(Path(DATA, "business", f"{table}.parquet"))
    y, month = x.pop("target").to_numpy(float), 12 * (x["year"] - 2011) + x["month"]
    fitted = kb.BoostResRegressor().fit(x[month < 18], y[month < 18])

    def coverage(rows):
        low, high = fitted.predict_interval(x[rows], 0.9).T
        return np.mean((low <= y[rows]) & (y[rows] <= high))

    row, monthly = {"never": coverage(month > 18)}, []
    for number in range(18, 24):
        fitted.calibrate(x[month == number], y[month == number])
        row.setdefault("once", coverage(month > 18))
        monthly.append(coverage(month == number + 1))
    return row | {"each_month": monthly}


warnings.simplefilter("ignore")
cases = [{"table": table, "seed": SEED} for table in TABLES]
results = (
    pd.DataFrame(add_missing("quantiles", cases, measure)).set_index(["seed", "table"]).loc[SEED]
)
results["gain"] = 100 * (1 - results["pinball"] / results["lightgbm_pinball"])
print(pd.concat([results, results.agg(["mean", "median"])]).round(3).to_string())
if SEED == 0:
    print(add_missing("quantiles_drift", [{"table": "bike_sharing"}], measure_drift))
