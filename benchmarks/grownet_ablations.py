"""GrowNet's ablations, beside LightGBM: python benchmarks/grownet_ablations.py DATA"""

import sys
from unittest import mock

import keras
import pandas as pd
from common import record
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from tables import REGRESSION, lightgbm_baseline, split_table

import keras_boostres as kb

ABLATIONS = {
    "full": {},
    "first order": {"second_order": False},
    "no feature passing": {"feature_passing": False},
    "fixed rates": {"train_rates": False},
    "corrected every 5th round": {"correct_every": 5},
    "never corrected": {"correct_every": None},
}


def score(name, y, predictions):
    if name in REGRESSION:
        return {"rmse": round(root_mean_squared_error(y, predictions), 2)}
    return {"auc": round(roc_auc_score(y, predictions[:, 1]), 4)}


def measure(name, variants):
    train, test, y_train, y_test = split_table(sys.argv[1], name)
    baseline = lightgbm_baseline(name, train, y_train)
    predictions = getattr(baseline, "predict_proba", baseline.predict)(test)
    yield {"table": name, "model": "lightgbm", **score(name, y_test, predictions)}

    train, test = (pd.get_dummies(x).to_numpy("float32") for x in (train, test))
    objective = "squared_error" if name in REGRESSION else "binary"

    def fitted_row(variant, model):
        model.compile()
        stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        model.fit(train, y_train, epochs=40, validation_split=0.15, callbacks=[stop], verbose=0)
        scores = score(name, y_test, model.predict(test, 4096, verbose=0))
        return {"table": name, "model": variant, "stages": model.count_stages(), **scores}

    rows = {}
    for variant in variants:
        keras.utils.set_random_seed(0)
        model = kb.zoo.grownet(train.shape[1], objective, **ABLATIONS[variant])
        rows[variant] = fitted_row(variant, model)
    yield from rows.values()

    keras.utils.set_random_seed(0)
    model = kb.zoo.grownet(train.shape[1], objective, rows["full"]["stages"])
    with without_growth():
        yield fitted_row("trained jointly", model)


def without_growth():
    """Start GrowNets with all their learners in use, so that each round is one corrective pass."""
    fit_scaling = kb.models.GrowNet._fit_scaling

    def fit_scaling_and_use_all(model, passes):
        fit_scaling(model, passes)
        model.stages.assign(model.num_stages)

    return mock.patch.object(kb.models.GrowNet, "_fit_scaling", fit_scaling_and_use_all)


plan = {"higgs_sample": ABLATIONS, "california_housing": ["full"], "diamonds": ["full"]}
record("grownet_ablations", [row for name in plan for row in measure(name, plan[name])])
