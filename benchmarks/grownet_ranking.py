"""The manual's ranking GrowNet beside LightGBM: python benchmarks/grownet_ranking.py DATA

Both learn from MQ2008's training file, and are scored on its test file.
"""

import sys
from pathlib import Path

import keras
import lightgbm as lgb
import numpy as np
import scipy.stats
from common import record

import keras_boostres as kb

train, validation, (x_test, grades, queries) = (
    kb.data.read_letor(Path(sys.argv[1]) / f"ranking/mq2008/{name}.txt.gz")
    for name in ("train", "vali", "test")
)


def lightgbm():
    def dataset(x, y, qid):
        order = np.argsort(qid, kind="stable")
        return lgb.Dataset(x[order], y[order], group=np.unique(qid, return_counts=True)[1])

    settings = {"objective": "lambdarank", "eval_at": [10], "learning_rate": 0.05, "lambda_l2": 1}
    settings |= {"early_stopping_rounds": 50, "verbose": -1}
    return lgb.train(settings, dataset(*train), 2000, [dataset(*validation)]).predict(x_test)


def grownet(seed):
    keras.utils.set_random_seed(seed)
    stem = keras.Sequential([keras.Input((46,)), kb.layers.EnsembleDense(32, members=4)])
    model = kb.zoo.grownet(None, "lambdarank", num_stages=4, stem=stem, members=4)
    model.compile(keras.optimizers.Adam(0.015, beta_1=0.7, beta_2=0.95))
    model.fit(kb.data.query_batches(*train, shuffle=True, seed=seed), verbose=0)
    return model.predict(x_test, 4096, verbose=0)[:, 0]


def ndcg_by_query(scores):
    lists = (queries == query for query in np.unique(queries))
    return np.array([kb.metrics.NDCG(10)(grades[None, rows], scores[None, rows]) for rows in lists])


theirs = ndcg_by_query(lightgbm())
ours = np.array([ndcg_by_query(grownet(seed)) for seed in range(5)], float)
interval = scipy.stats.ttest_rel(ours.mean(0), theirs).confidence_interval()
row = {"grownet": ours.mean(1), "lightgbm": theirs.mean(dtype=float), "difference_95": interval}
record("grownet_ranking", [{name: np.round(value, 4).tolist() for name, value in row.items()}])
