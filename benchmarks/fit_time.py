"""The time to fit `auto`, beside RealMLP's: python benchmarks/fit_time.py DATA"""

import sys

from common import record, seconds
from pytabkit import RealMLP_TD_Classifier
from tables import split_table

import keras_boostres as kb


def measure(name):
    x, _, y, _ = split_table(sys.argv[1], name)
    estimators = {
        "auto": kb.BoostResClassifier(),
        "realmlp": RealMLP_TD_Classifier(device="cpu", n_threads=1, random_state=0),
    }
    timings = {key: seconds(lambda e=each: e.fit(x, y)) for key, each in estimators.items()}
    return {"table": name} | {f"{key}_seconds": round(took, 1) for key, took in timings.items()}


record("fit_time", [measure("yeast"), measure("satellite")])
