"""NDCG@10 of the default ranker and LightGBM, by one metric: python benchmarks/ranking.py DATA"""

import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import scipy.stats
from common import add_missing
from sklearn.model_selection import GroupShuffleSplit

import keras_boostres as kb

SETS = {
    "mq2008": ("train.txt.gz", "vali.txt.gz", "test.txt.gz"),
    "mslr_web10k_sample": ("train.txt.gz", None, "test.txt.gz"),
    "lightgbm_lambdarank": ("rank.train.gz", None, "rank.test.gz"),
}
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


def grownets(train, validation, seed):
    ranker = kb.BoostResRanker(random_state=seed)
    ranker.fit(*train[:2], qid=train[2], eval_set=validation[:2], eval_qid=validation[2])
    return ranker.predict


def per_query(ranker, name, seed):
    train, validation, (x, y, qid) = read_splits(name, seed)
    scores = ranker(train, validation, seed)(x)
    queries = (qid == query for query in np.unique(qid))
    return [float(kb.metrics.NDCG(10)(y[None, rows], scores[None, rows])) for rows in queries]


def compare(name):
    ours, theirs = (np.array([per_query(r, name, s) for s in SEEDS]) for r in (grownets, lightgbm))
    interval = scipy.stats.ttest_rel(ours.mean(0), theirs.mean(0)).confidence_interval()
    return {
        "grownet": ours.mean(1).round(4).tolist(),
        "lightgbm": theirs.mean(1).round(4).tolist(),
        "difference_95": np.round(interval, 4).tolist(),
    }


print(*add_missing("ranking", [{"name": name} for name in SETS], compare), sep="\n")
