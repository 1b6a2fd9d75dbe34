"""The default ranker beside LightGBM and CatBoost: python benchmarks/ranking.py DATA [MODEL ...]

Each set's files are pooled, and its queries are cut into three folds. Run it on one thread. Each
fit is added to results/ranking.jsonl, and one that is already there is not run again.
"""

import functools
import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
from common import add_missing
from peers import timed
from sklearn.model_selection import GroupKFold, GroupShuffleSplit

import keras_boostres as kb

SETS = {
    "mq2008": ["train.txt.gz", "vali.txt.gz", "test.txt.gz"],
    "mslr_web10k_sample": ["train.txt.gz", "test.txt.gz"],
    "lightgbm_lambdarank": ["rank.train.gz", "rank.test.gz"],
}


@functools.cache
def read_pooled(data, name):
    """Return the features, grades and queries of all a set's files, in the order of the queries."""
    files = [kb.data.read_letor(Path(data, "ranking", name, file)) for file in SETS[name]]
    x, y = (np.concatenate([file[part] for file in files]) for part in range(2))
    names = [f"{number} {query}" for number, file in enumerate(files) for query in file[2]]
    qid = pd.factorize(np.array(names))[0]
    order = np.argsort(qid, kind="stable")
    return x[order], y[order], qid[order]


def split(data, name, fold, seed=0):
    """Return the training and the test part of a fold, each as features, grades and queries."""
    arrays = read_pooled(data, name)
    folds = GroupKFold(3, shuffle=True, random_state=seed).split(*arrays)
    return ([array[rows] for array in arrays] for rows in list(folds)[fold])


def fit_lightgbm(x, y, qid):
    """Stop after 50 idle rounds on a fifth of the queries, and then refit on all of them."""

    def dataset(rows):
        return lgb.Dataset(x[rows], y[rows], group=np.unique(qid[rows], return_counts=True)[1])

    settings = {"objective": "lambdarank", "eval_at": [10], "learning_rate": 0.05, "lambda_l2": 1}
    settings |= {"num_threads": 1, "verbose": -1}
    train, stop = next(GroupShuffleSplit(1, test_size=0.2, random_state=0).split(x, y, qid))
    stopping = [lgb.early_stopping(50, verbose=False)]
    probe = lgb.train(settings, dataset(train), 2000, [dataset(stop)], callbacks=stopping)
    return lgb.train(settings, dataset(slice(None)), probe.best_iteration)


def fit_catboost(x, y, qid):
    import catboost

    ranker = catboost.CatBoostRanker(thread_count=1, verbose=0, allow_writing_files=False)
    return ranker.fit(x, y, group_id=qid)


MODELS = {
    "lightgbm": fit_lightgbm,
    "catboost": fit_catboost,
    "auto": lambda x, y, qid: kb.BoostResRanker().fit(x, y, qid=qid),
}


def ndcg_of_queries(scores, y, qid):
    """Return the NDCG@10 of each query that has a relevant document."""

    def dcg(grades):
        return (2.0 ** grades[:10] - 1) @ (1 / np.log2(2 + np.arange(len(grades[:10]))))

    queries = [qid == query for query in np.unique(qid[y > 0])]
    ranked = [y[rows][np.argsort(-scores[rows], kind="stable")] for rows in queries]
    return np.array([dcg(grades) / dcg(np.sort(grades)[::-1]) for grades in ranked])


def measure(data, name, model, fold):
    train, (x, y, qid) = split(data, name, fold)
    fitted, seconds = timed(lambda: MODELS[model](*train))
    ndcg = ndcg_of_queries(fitted.predict(x), y, qid)
    return {"queries": len(ndcg), "ndcg": round(ndcg.mean(), 5), "seconds": round(seconds, 2)}


def summary(results):
    fits = pd.DataFrame(results).eval("total = ndcg * queries").groupby(["name", "model"])
    ndcg = (fits["total"].sum() / fits["queries"].sum()).unstack()
    seconds = fits["seconds"].mean().unstack()
    parts = {
        "ndcg": ndcg,
        "less LightGBM's": ndcg.sub(ndcg["lightgbm"], axis=0),
        "seconds": seconds,
        "divided by LightGBM's": seconds.div(seconds["lightgbm"], axis=0),
    }
    table = pd.concat(parts, axis=1)
    return pd.concat([table, table.agg(["mean", "median"])]).round(4).T.to_string()


if __name__ == "__main__":
    cases = [
        {"name": name, "model": model, "fold": fold}
        for name in SETS
        for model in sys.argv[2:] or MODELS
        for fold in range(3)
    ]
    print(summary(add_missing("ranking", cases, functools.partial(measure, sys.argv[1]))))
