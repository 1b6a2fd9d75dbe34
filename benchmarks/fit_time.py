"""The time to fit `auto` on yeast, beside RealMLP's: python benchmarks/fit_time.py DATA"""

import sys

from common import median_seconds, record
from pytabkit import RealMLP_TD_Classifier
from tables import split_table

import keras_boostres as kb

x, _, y, _ = split_table(sys.argv[1], "yeast")
fits = {
    "auto": lambda: kb.BoostResClassifier().fit(x, y),
    "realmlp": lambda: RealMLP_TD_Classifier(device="cpu", n_threads=1, random_state=0).fit(x, y),
}
times = {f"{name}_seconds": round(took, 1) for name, took in median_seconds(fits, 3).items()}
record("fit_time", [{"table": "yeast", **times}])
