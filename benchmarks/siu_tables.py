"""Siu's comparison of tree ensembles: python benchmarks/siu_tables.py DATA MODEL [SEED ...]

MODEL is resnet_dt, resnet_dt_shared, dndf, adanet_dt, lightgbm or lightgbm_rf. Every model has 15
trees of depth 5, on a 70:30 split. The networks train as the estimators train them.
"""

import sys

import lightgbm as lgb
import pandas as pd
from common import add_missing
from tables import split_table

import keras_boostres as kb

# The paper's test accuracies of ResNet-DT. Its covtype is an 11,340-row subset, and its
# "mandelon" is not Madelon, so those two do not compare.
PAPER = {"adult": 0.8386, "covtype": None, "dna": 0.8848, "glass": 0.6719, "letter": 0.97}
PAPER |= {"satellite": 0.871, "shuttle": 0.7859, "madelon": None, "soybean": 0.8873, "yeast": 0.591}


def new_model(model, seed):
    if not model.startswith("lightgbm"):
        return kb.BoostResClassifier(model, random_state=seed)
    forest = {"boosting_type": "rf", "subsample": 0.632, "subsample_freq": 1}
    settings = {"max_depth": 5, "num_leaves": 32, "reg_lambda": 1, "n_jobs": 1, "verbose": -1}
    return lgb.LGBMClassifier(n_estimators=15, **settings, **(forest if "rf" in model else {}))


def measure(table, model, seed):
    train, test, y_train, y_test = split_table(sys.argv[1], table, seed)
    fitted = new_model(model, seed).fit(train, y_train)
    return {"train": fitted.score(train, y_train), "test": fitted.score(test, y_test)}


def summary(rows, part):
    """As in the paper, an improvement is in accuracy, relative to DNDF's."""
    table = pd.DataFrame(rows).pivot_table(part, "table", "model", sort=False)
    complete = table.dropna(axis=1)
    table.loc["mean reciprocal rank"] = (1 / complete.rank(axis=1, ascending=False)).mean()
    if "dndf" in complete:
        table.loc["mean improvement"] = complete.div(complete["dndf"], axis=0).mean() - 1
    return table.assign(paper=pd.Series(PAPER)) if part == "test" else table


_, _, model, *seeds = sys.argv
cases = [{"table": t, "model": model, "seed": int(seed)} for seed in seeds for t in PAPER]
rows = add_missing("siu_tables", cases, measure)
for part in ("train", "test"):
    print(f"{part} accuracy\n{summary(rows, part).round(4).to_string()}\n")
