"""GrowNet's ablations, beside LightGBM: python benchmarks/grownet_ablations.py DATA"""

import sys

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
    for variant in variants:
        keras.utils.set_random_seed(0)
        objective = "squared_error" if name in REGRESSION else "binary"
        model = kb.zoo.grownet(train.shape[1], objective, **ABLATIONS[variant])
        model.compile()
        stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        model.fit(train, y_train, validation_split=0.15, callbacks=[stop], verbose=0)
        scores = score(name, y_test, model.predict(test, 4096, verbose=0))
        yield {"table": name, "model": variant, "stages": int(model.stages.numpy()), **scores}


plan = {"higgs_sample": ABLATIONS, **{name: ["full"] for name in REGRESSION}}
record("grownet_ablations", [row for name in plan for row in measure(name, plan[name])])
