"""How a process grows over repeated fits on glass: python benchmarks/fit_memory.py DATA"""

import gc
import sys
from pathlib import Path

import numpy as np
from common import record
from tables import split_table

import keras_boostres as kb


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def measure(model):
    x, _, y, _ = split_table(sys.argv[1], "glass")
    sizes = []
    for seed in range(7):
        kb.BoostResClassifier(model, random_state=seed).fit(x, y)
        gc.collect()
        sizes.append(resident_mb())
    growth = np.diff(sizes[1:])
    return {"model": model, "mean_mb": round(growth.mean()), "median_mb": round(np.median(growth))}


record("fit_memory", [measure("auto"), measure("resnet_dt")])
