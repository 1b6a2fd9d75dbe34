"""Thirty cycles of load, update and save: python benchmarks/update_cycles.py DATA

`auto` is fitted on covtype's first 20,000 rows. It then predicts each next 5,000, and learns from
them. The rows drift in file order, and are steady when shuffled.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import record
from tables import read_table

import keras_boostres as kb

FIRST, CHUNK, CYCLES = 20_000, 5_000, 30


def measure(stream, x, y):
    frozen = kb.BoostResClassifier(max_steps=1000).fit(x[:FIRST], y[:FIRST])
    scores = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.keras"
        frozen.save(file)
        for start in range(FIRST, FIRST + CYCLES * CHUNK, CHUNK):
            chunk, updated = (x[start : start + CHUNK], y[start : start + CHUNK]), kb.load(file)
            scores.append([frozen.score(*chunk), updated.score(*chunk)])
            updated.partial_fit(*chunk).save(file)
    means = np.mean(scores, axis=0).round(4)
    return {"stream": stream, "frozen": means[0], "updated": means[1]}


x, y = read_table(sys.argv[1], "covtype")
order = np.random.default_rng(0).permutation(len(y))
record("update_cycles", [measure("drifting", x, y), measure("steady", x.iloc[order], y[order])])
