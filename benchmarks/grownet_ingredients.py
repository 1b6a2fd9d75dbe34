"""What each part of the estimators' GrowNet adds: python benchmarks/grownet_ingredients.py DATA

Each variant leaves one thing out. "joint" is the same network with all its learners in use from
the first step, and no stage pass; it has the same passes and the same rule for stopping.
"""

import contextlib
import sys
import warnings
from unittest import mock

import keras
import pandas as pd
from peers import error_of, split_sample
from common import RESULTS, add_missing
from tables import REGRESSION

import keras_boostres as kb
from keras_boostres.tabular.members import forest, grownet

TABLES = ["heloc", "in_vehicle_coupon", "miami_housing"]
survey = kb.models.GrowNet._fit_scaling


def adamw(rate, weight_decay, **_):
    return keras.optimizers.AdamW(rate, weight_decay, beta_2=0.95)


def survey_and_use_all(model, passes):
    survey(model, passes)
    model.stages.assign(model.num_stages)


PATCHES = {
    "no Muon": lambda: mock.patch.object(grownet, "StackedMuon", adamw),
    "no ramps": lambda: mock.patch.object(forest, "_EMPHASIS", (0.5, 0)),
    "no emphasis": lambda: mock.patch.object(forest, "_EMPHASIS", (0, 0.5)),
    "no last pass": lambda: mock.patch.object(grownet.GrowNetMember, "goes_on", False),
    "joint": lambda: mock.patch.object(kb.models.GrowNet, "_fit_scaling", survey_and_use_all),
}
OPTIONS = {"one member": {"members": 1}, "no dropout": {"dropout": 0.0}}


def measure(table, variant):
    train, test, y, y_test = split_business_table(sys.argv[1], table)
    kind = kb.BoostResRegressor if table in REGRESSION else kb.BoostResClassifier
    with PATCHES.get(variant, contextlib.nullcontext)():
        fitted = kind("grownet", model_options=OPTIONS.get(variant)).fit(train, y)
    return {"error": error_of(fitted, table, test, y_test)}


warnings.simplefilter("ignore")
cases = [{"table": t, "variant": v} for v in [*reversed(PATCHES), *OPTIONS] for t in TABLES]
errors = pd.DataFrame(add_missing("grownet_ingredients", cases, measure)).pivot(
    index="variant", columns="table", values="error"
)
whole = pd.read_json(RESULTS / "business_tables.jsonl", lines=True).pivot(
    index="model", columns="table", values="error"
)
gains = 100 * (
    1 - pd.concat([whole.loc[["grownet"]], errors])[TABLES] / whole.loc["lightgbm", TABLES]
)
print(gains.assign(mean=gains.mean(axis=1), median=gains.median(axis=1)).round(1).to_string())
