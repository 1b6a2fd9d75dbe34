"""NDCG@10 of GrowNet and LightGBM, by one metric: python benchmarks/ranking.py DATA"""

import sys
from pathlib import Path

import keras
import lightgbm as lgb
import numpy as np
import scipy.stats
from common import record
from sklearn.model_selection import GroupShuffleSplit

import keras_boostres as kb

SETS = {
    "mq2008": ("train.txt.gz", "vali.txt.gz", "test.txt.gz"),
    "mslr_web10k_sample": ("train.txt.gz", None, "test.txt.gz"),
    "lightgbm_lambdarank": ("rank.train.gz", None, "rank.test.gz"),
}
OBJECTIVES = ["lambdarank", "pairwise", "i_divergence"]
SEEDS = range(3)


def read_splits(name, seed):
    folder = Path(sys.argv[1]) / "ranking" / name
    train, validation, test = (file and kb.data.read_letor(folder / file) for file in SETS[name])
    if validation is None:
        parts = next(GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(*train))
        train, validation = ([array[rows] for array in train] for rows in parts)
    return train, validation, test


def lightgbm(train, validation, seed):
    def dataset(x, y, qid):
        order = np.argsort(qid, kind="stable")
        return lgb.Dataset(x[order], y[order], group=np.unique(qid, return_counts=True)[1])

    settings = {"objective": "lambdarank", "eval_at": [10], "learning_rate": 0.05, "lambda_l2": 1}
    settings |= {"early_stopping_rounds": 50, "seed": seed, "verbose": -1}
    return lgb.train(settings, dataset(*train), 2000, [dataset(*validation)]).predict


def grown(objective, train, validation, seed):
    keras.utils.set_random_seed(seed)
    model = kb.zoo.grownet(train[0].shape[1], objective, num_stages=15)
    model.compile(keras.optimizers.Adam(0.002), metrics=[kb.metrics.NDCG(10)])
    stop = keras.callbacks.EarlyStopping(
        "val_ndcg_10", patience=4, mode="max", restore_best_weights=True
    )
    model.fit(
        kb.data.query_batches(*train, shuffle=True, seed=seed),
        validation_data=kb.data.query_batches(*validation),
        callbacks=[stop],
        verbose=0,
    )
    return stop.best, model


def grownet(train, validation, seed):
    """The best of the objectives on the validation queries."""
    candidates = [grown(objective, train, validation, seed) for objective in OBJECTIVES]
    _, model = max(candidates, key=lambda candidate: candidate[0])
    return lambda x: model.predict(x, 4096, verbose=0)[:, 0]


def per_query(ranker, name, seed):
    train, validation, (x, y, qid) = read_splits(name, seed)
    scores = ranker(train, validation, seed)(x)
    queries = (qid == query for query in np.unique(qid))
    return [float(kb.metrics.NDCG(10)(y[None, rows], scores[None, rows])) for rows in queries]


def compare(name):
    ours, theirs = (np.array([per_query(r, name, s) for s in SEEDS]) for r in (grownet, lightgbm))
    interval = scipy.stats.ttest_rel(ours.mean(0), theirs.mean(0)).confidence_interval()
    return {
        "set": name,
        "grownet": ours.mean(1).round(4).tolist(),
        "lightgbm": theirs.mean(1).round(4).tolist(),
        "difference_95": np.round(interval, 4).tolist(),
    }


record("ranking", [compare(name) for name in SETS])
