"""Online boosting beside one learner of its size: python benchmarks/online_boosting.py DATA

Each batch is scored before it is learnt from. Errors are 1 - R², or log loss for classes.
"""

import itertools
import sys

import keras
import numpy as np
from common import add_missing
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale
from tables import as_numbers, read_table

import keras_boostres as kb

MOST_ROWS = 300_000
MARKS = [0, 0.05, 0.1, 0.45, 0.5, 0.95, 1]  # every second part of the stream is reported
# Depth, number of trees and options. Each model has 32 leaves in all.
MODELS = {
    "boosting": (3, 4, {}),
    "boosting, linear loss": (3, 4, {"learner_loss": "linear"}),
    "one tree": (5, 1, {}),
}


def read_stream(name, seed):
    """Return standardised features and raw targets, in random order."""
    if name == "friedman":
        x, y = make_friedman1(MOST_ROWS, noise=1.0, random_state=seed)
    else:
        table, y = read_table(sys.argv[1], name)
        x = as_numbers(table)
    rows = np.random.default_rng(seed).permutation(len(y))[:MOST_ROWS]
    return scale(x[rows].astype(float)).astype("float32"), y[rows].astype("float32")


def measure(stream, model, seed):
    x, y = read_stream(stream, seed)
    classes = 7 if stream == "covtype" else None
    depth, count, options = MODELS[model]
    keras.utils.set_random_seed(seed)
    learners = [kb.layers.NeuralTree(depth, classes or 1) for _ in range(count)]
    objective = "multiclass" if classes else "squared_error"
    booster = kb.models.OnlineBoosting(learners, objective, num_classes=classes, **options)
    booster.compile(steps_per_execution=32, jit_compile=False)
    errors = []
    for start, stop in itertools.pairwise(round(mark * len(y)) for mark in MARKS):
        history = booster.fit(x[start:stop], y[start:stop], 32, shuffle=False, verbose=0)
        loss = history.history["loss"][0]
        errors.append(round(loss if classes else 2 * loss / float(y[start:stop].var()), 4))
    return {"rows": len(y), "parameters": booster.count_params(), "errors": errors[1::2]}


cases = [
    {"stream": stream, "model": model, "seed": seed}
    for stream in ("friedman", "diamonds", "covtype")
    for model in MODELS
    for seed in range(3)
]
results = add_missing("online_boosting", cases, measure)
for (stream, model), rows in itertools.groupby(results, lambda r: (r["stream"], r["model"])):
    errors = np.array([row["errors"] for row in rows])
    print(stream, model, "mean", errors.mean(0).round(4), "median", np.median(errors, 0), sep="\t")
