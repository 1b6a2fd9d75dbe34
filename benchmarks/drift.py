"""Predict each chunk of covtype, then learn from it: python benchmarks/drift.py DATA"""

import sys

import keras
import lightgbm as lgb
import numpy as np
from common import cpu_seconds, record
from tables import as_numbers, read_table

import keras_boostres as kb

FIRST, CHUNK, CHUNKS = 50_000, 5_000, 20
SETTINGS = {"objective": "multiclass", "num_class": 7, "lambda_l2": 1, "verbose": -1}

features, y = read_table(sys.argv[1], "covtype")
x = as_numbers(features)
source = lgb.train(SETTINGS, lgb.Dataset(x[:FIRST], y[:FIRST]), 30)


class Native:
    def __init__(self, update):
        self.booster, self.update = source, update

    def predict(self, x):
        return self.booster.predict(x)

    def learn(self, x, y):
        self.booster = self.update(self.booster, x, y)


class Imported:
    def __init__(self, model):
        self.model = model
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")

    def predict(self, x):
        return self.model.predict(x, 1024, verbose=0)

    def learn(self, x, y):
        self.model.fit(x, y, 256, verbose=0)


def follow(name, learner):
    accuracies, took = [], 0
    for start in range(FIRST, FIRST + CHUNK * CHUNKS, CHUNK):
        rows = slice(start, start + CHUNK)
        accuracies.append(np.mean(learner.predict(x[rows]).argmax(1) == y[rows]))
        took += cpu_seconds(lambda rows=rows: learner.learn(x[rows], y[rows]))
    return {"learner": name, "accuracy": round(np.mean(accuracies), 4), "seconds": round(took, 1)}


keras.utils.set_random_seed(0)
learners = {
    "frozen": Native(lambda booster, x, y: booster),
    "lightgbm refit": Native(lambda booster, x, y: booster.refit(x, y)),
    "lightgbm, 5 more rounds a chunk": Native(
        lambda booster, x, y: lgb.train(SETTINGS, lgb.Dataset(x, y), 5, init_model=booster)
    ),
    "imported, leaves": Imported(kb.from_trees(source)),
    "imported, softened": Imported(kb.trees.soften(kb.from_trees(source), x[:FIRST])),
}
record("drift", [follow(name, learner) for name, learner in learners.items()])
