"""What each rule of `AutoConfig` is worth: python benchmarks/tables_ablation.py DATA [RULE ...]

Each rule is switched off alone, on a split that no other benchmark reports, and on the tables that
it is meant for. Results are added to results/tables_ablation.jsonl.
"""

import sys
import warnings
from dataclasses import replace

import pandas as pd
import peers
from common import add_missing

from keras_boostres.tabular.config import AutoConfig, BinsConfig

DATA, SEED, FULL = sys.argv[1], 1, AutoConfig()
ALL = [*peers.ASSORTED, "amazon_employee_access", "give_me_some_credit", "hr_job_change", "protein"]
SMALL = ["airfoil_self_noise", "credit_g", "insurance_charges", "qsar_biodegradation"]
LITTLE_NOISE = ["airfoil_self_noise", "magic_gamma", "seoul_bike", "protein"]
MANY_COLUMNS = ["madelon", "qsar_biodegradation", "students_dropout"]
MANY_LEVELS = ["employee_salaries", "flights", "hr_job_change"]


def changed(section, **changes):
    return replace(FULL, **{section: replace(getattr(FULL, section), **changes)})


def with_networks(change):
    networks = (change(each) for each in FULL.ensemble.regularisations)
    return changed("ensemble", regularisations=tuple(filter(None, networks)))


def without_network(name):
    return with_networks(lambda each: each.name != name and each)


# For each rule: the config without it, and the tables.
RULES = {
    "feature weights": (with_networks(lambda each: each._replace(selectivity=0)), MANY_COLUMNS),
    "booster on levels": (replace(FULL, boost_on_levels=False), MANY_LEVELS),
    "networks": (replace(FULL, ensemble=None), ALL),
    "extra trees": (replace(FULL, extra_trees=None), ALL),
    "exact network": (without_network("exact"), LITTLE_NOISE),
    "sparse network": (without_network("sparse"), MANY_COLUMNS),
    "steps for the signal": (changed("ensemble", steps_for_signal=0), LITTLE_NOISE),
    "piecewise-linear encoding": (
        replace(FULL, bins=BinsConfig(0, 0)),
        ["bank_churn", *LITTLE_NOISE],
    ),
    "deep booster": (replace(FULL, deep_boosting=None), ["protein"]),
    "further folds": (changed("blend", enough_held_out=1), SMALL),
    "pairs of columns": (changed("target_encoding", max_pairs=0), ["amazon_employee_access"]),
}


def measure(table, without):
    train, test, y_train, y_test = peers.split_sample(DATA, table, SEED)
    estimator = peers.estimator_for(table)
    estimator.auto_config = RULES[without][0] if without else FULL
    _, seconds = peers.timed(lambda: estimator.fit(train, y_train))
    return {"error": peers.error_of(estimator, test, y_test), "seconds": round(seconds, 1)}


warnings.simplefilter("ignore")
cases = [
    {"table": table, "without": without}
    for rule in sys.argv[2:] or RULES
    for table in RULES[rule][1]
    for without in ("", rule)
]
results = pd.DataFrame(add_missing("tables_ablation", cases, measure)).set_index("table")
rows = results.query("without != ''").join(results.query("without == ''"), rsuffix="_full")
rows["more_error"] = 100 * (rows["error"] / rows["error_full"] - 1)
rows["less_time"] = 100 * (1 - rows["seconds"] / rows["seconds_full"])
statistics = {
    "more_error": ["count", "mean", "median", "sem", "max"],
    "less_time": ["mean", "median"],
}
print(rows.groupby("without", sort=False).agg(statistics).round(1).to_string())
