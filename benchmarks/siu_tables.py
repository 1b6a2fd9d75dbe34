"""Siu's comparison of tree ensembles: python benchmarks/siu_tables.py DATA

Every model has 15 trees of depth 5, on a 70:30 split. Stored results are not measured again.
"""

import argparse

import lightgbm as lgb
import pandas as pd
from common import add_missing
from tables import split_table

import keras_boostres as kb

MODELS = ["resnet_dt", "resnet_dt_shared", "dndf", "adanet_dt", "lightgbm", "lightgbm_rf"]
# The paper's test accuracies of ResNet-DT. Its covtype is an 11,340-row subset, and its
# "mandelon" is not Madelon, so those two do not compare.
PAPER = {"adult": 0.8386, "covtype": None, "dna": 0.8848, "glass": 0.6719, "letter": 0.97}
PAPER |= {"satellite": 0.871, "shuttle": 0.7859, "madelon": None, "soybean": 0.8873, "yeast": 0.591}


def fit_lightgbm(model, x, y, seed):
    forest = {"boosting_type": "rf", "subsample": 0.632, "subsample_freq": 1}
    settings = {"max_depth": 5, "num_leaves": 32, "reg_lambda": 1, "n_jobs": 1, "verbose": -1}
    settings |= forest if model == "lightgbm_rf" else {}
    return lgb.LGBMClassifier(n_estimators=15, random_state=seed, **settings).fit(x, y)


def fit_network(model, x, y, seed):
    options = {"emphasis": False} if model.startswith("resnet_dt") else None  # as in the paper
    classifier = kb.BoostResClassifier(model, model_options=options, random_state=seed)
    # No rows are held out: they would only set a temperature, which changes no label.
    return classifier.fit(x, y, eval_set=(x[:500], y[:500]))


def measure(table, model, seed):
    train, test, y_train, y_test = split_table(arguments.data, table, seed)
    fit = fit_lightgbm if model.startswith("lightgbm") else fit_network
    fitted = fit(model, train, y_train, seed)
    return {"train": fitted.score(train, y_train), "test": fitted.score(test, y_test)}


def summary(rows, part):
    """Means over the splits that every model has. An improvement is relative to DNDF."""
    splits = pd.DataFrame(rows).pivot(index=["table", "seed"], columns="model", values=part)
    by_table = splits.dropna().reindex(columns=MODELS).groupby("table")
    table = by_table.mean()
    overall = {
        "mean improvement": table.div(table["dndf"], axis=0).mean() - 1,
        "mean reciprocal rank": (1 / table.rank(axis=1, ascending=False, method="min")).mean(),
    }
    table = pd.concat([table, pd.DataFrame(overall).T]).assign(splits=by_table.size())
    return table.assign(paper=pd.Series(PAPER)) if part == "test" else table


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
parser.add_argument("--tables", nargs="+", choices=PAPER, default=PAPER)
parser.add_argument("--seeds", nargs="+", type=int, default=[0])
arguments = parser.parse_args()
cases = [
    {"table": table, "model": model, "seed": seed}
    for seed in arguments.seeds
    for table in arguments.tables
    for model in arguments.models
]
rows = add_missing("siu_tables", cases, measure)
for part in ("train", "test"):
    print(f"{part} accuracy\n{summary(rows, part).round(4).to_string()}\n")
