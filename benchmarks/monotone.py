"""Monotone constraints, beside LightGBM's: python benchmarks/monotone.py DATA SEED..."""

import sys
import warnings

import numpy as np
import pandas as pd
import peers
from common import add_missing
from scipy.stats import spearmanr
from tables import lightgbm_baseline

import keras_boostres as kb


def directions(x, y):
    """Constrain each column of numbers that has a clear rank correlation with the target."""
    correlations = {
        name: spearmanr(values, y, nan_policy="omit").statistic
        for name, values in x.select_dtypes("number").items()
    }
    return {name: int(np.sign(rho)) for name, rho in correlations.items() if abs(rho) > 0.1}


def measure(table, seed):
    train, test, y_train, y_test = peers.split_sample(sys.argv[1], table, seed)
    signs, (their_train, their_test) = directions(train, y_train), peers.for_peers(train, test)
    ours = kb.BoostResClassifier(monotonic_cst=signs).fit(train, y_train)
    listed = [signs.get(name, 0) for name in train]
    theirs = lightgbm_baseline(table, their_train, y_train, monotone_constraints=listed)
    return {
        "constraints": len(signs),
        "error": peers.error_of(ours, test, y_test),
        "lightgbm_error": peers.error_of(theirs, their_test, y_test),
        "networks_weight": 1 - float(ours.model_.blend_weights[0]) * len(ours.model_.trees),
    }


warnings.simplefilter("ignore")
tables = ["give_me_some_credit", "heloc"]
cases = [{"table": table, "seed": int(seed)} for table in tables for seed in sys.argv[2:]]
results = pd.DataFrame(add_missing("monotone", cases, measure))
results["gain"] = 100 * (1 - results["error"] / results["lightgbm_error"])
print(
    results.round(4).to_string(), results.groupby("table")["gain"].agg(["mean", "median"]), sep="\n"
)
