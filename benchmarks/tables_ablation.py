"""What each rule of `AutoConfig` is worth: python benchmarks/tables_ablation.py DATA [RULE ...]

Each rule is switched off alone, on a split that no other benchmark reports, and only on the tables
whose plan it touches. Results are added to results/tables_ablation.jsonl.
"""

import sys
import warnings
from dataclasses import replace

import pandas as pd
import peers
from common import add_missing

from keras_boostres.tabular.config import AutoConfig, BinsConfig

DATA, SEED, FULL = sys.argv[1], 1, AutoConfig()
TABLES = [*peers.FRESH, "amazon_employee_access", "give_me_some_credit", "hr_job_change"]
TABLES += ["protein"]


def changed(section, **changes):
    return replace(FULL, **{section: replace(getattr(FULL, section), **changes)})


def with_networks(change):
    networks = (change(each) for each in FULL.ensemble.regularisations)
    return changed("ensemble", regularisations=tuple(filter(None, networks)))


def without_network(name):
    return with_networks(lambda each: each.name != name and each)


# For each rule: the config without it, and a word that a plan has if the rule matters to it.
RULES = {
    "networks": (replace(FULL, ensemble=None), ""),
    "extra trees": (replace(FULL, extra_trees=None), ""),
    "deep booster": (replace(FULL, deep_boosting=None), "deep_boosted"),
    "booster on levels": (replace(FULL, boost_on_levels=False), "on_levels"),
    **{
        f"{each.name} network": (without_network(each.name), each.name)
        for each in FULL.ensemble.regularisations
    },
    "piecewise-linear encoding": (replace(FULL, bins=BinsConfig(0, 0)), ""),
    "feature weights": (with_networks(lambda each: each._replace(selectivity=0)), ""),
    "steps for the signal": (changed("ensemble", steps_for_signal=0), "exact"),
    "steps for the scale": (changed("ensemble", steps_for_scale=0), "deep_boosted"),
    "further folds": (changed("blend", enough_held_out=1), "of 64 rows"),
    "bagged weights": (changed("blend", bags=1, bag_shape=1e6), ""),
    "pairs of columns": (changed("target_encoding", max_pairs=0), "on_levels"),
}


def measure(table, without):
    train, test, y_train, y_test = peers.split_sample(DATA, table, SEED)
    estimator = peers.estimator_for(table)
    estimator.auto_config = RULES[without][0] if without else FULL
    _, seconds = peers.timed(lambda: estimator.fit(train, y_train))
    row = {"error": peers.error_of(estimator, test, y_test), "seconds": round(seconds, 1)}
    return row if without else row | {"plan": str(estimator.table_.plan)}


def results(cases):
    return pd.DataFrame(add_missing("tables_ablation", cases, measure)).set_index("table")


warnings.simplefilter("ignore")
full = results([{"table": table, "without": ""} for table in TABLES]).query("without == ''")
cases = [
    {"table": table, "without": rule}
    for rule in sys.argv[2:] or RULES
    for table in TABLES
    if RULES[rule][1] in full["plan"][table]
]
rows = results(cases).query("without != ''").join(full, rsuffix="_full")
rows["more_error"] = 100 * (rows["error"] / rows["error_full"] - 1)
rows["less_time"] = 100 * (1 - rows["seconds"] / rows["seconds_full"])
statistics = {
    "more_error": ["count", "mean", "median", "sem", "max"],
    "less_time": ["mean", "median"],
}
print(rows.groupby("without", sort=False).agg(statistics).round(1).to_string())
