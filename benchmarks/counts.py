"""Poisson deviance beside LightGBM's: python benchmarks/counts.py DATA"""

import sys

import lightgbm as lgb
import numpy as np
import pandas as pd
from common import add_missing
from peers import for_peers, split_sample
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import train_test_split

import keras_boostres as kb


def heavy_tailed():
    """Counts of which the largest is hundreds of times the mean."""
    rng = np.random.default_rng(1)
    x = pd.DataFrame(rng.normal(size=(9000, 6)), columns=list("abcdef"))
    y = rng.poisson(np.exp(1.8 * x.a + 0.9 * x.b * x.c.clip(-1, 1) + 0.9 * np.sin(2 * x.d)))
    return train_test_split(x.assign(exposure=1.0), y, test_size=0.3, random_state=0)


def lightgbm(train, test, y):
    """On the rate, weighted by the exposure. It is stopped and refitted as in tables.py."""
    x, x_test = for_peers(train.drop(columns="exposure"), test.drop(columns="exposure"))
    years = train["exposure"].to_numpy()
    a, b, rate_a, rate_b, years_a, years_b = train_test_split(
        x, y / years, years, test_size=0.15, random_state=0
    )
    model = lgb.LGBMRegressor(
        objective="poisson",
        learning_rate=0.05,
        reg_lambda=1,
        n_estimators=2000,
        n_jobs=1,
        verbose=-1,
    )
    stop = [lgb.early_stopping(50, verbose=False)]
    model.fit(
        a, rate_a, years_a, eval_X=b, eval_y=rate_b, eval_sample_weight=[years_b], callbacks=stop
    )
    model.set_params(n_estimators=model.best_iteration_).fit(x, y / years, years)
    return model.predict(x_test) * test["exposure"]


def measure(table):
    train, test, y, y_test = (
        heavy_tailed() if table == "heavy_tailed" else split_sample(sys.argv[1], table, 0)
    )
    ours = kb.BoostResRegressor(objective="poisson", exposure="exposure").fit(train, y)
    predictions = {"auto": ours.predict(test)}
    predictions["lightgbm"] = lightgbm(train, test, y)
    predictions["constant"] = y.sum() / train["exposure"].sum() * test["exposure"]
    return {name: mean_poisson_deviance(y_test, each) for name, each in predictions.items()}


cases = [{"table": "bemtpl97"}, {"table": "heavy_tailed"}]
print(pd.DataFrame(add_missing("counts", cases, measure)).round(4).to_string())
