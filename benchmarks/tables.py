"""The benchmark tables and their splits."""

from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

REGRESSION = ["california_housing", "diamonds", "year_msd_sample"]
REGRESSION += ["miami_housing", "protein", "employee_salaries", "bike_sharing", "bemtpl97"]
REGRESSION += ["abalone", "airfoil_self_noise", "insurance_charges", "seoul_bike"]


def read_table(data, name):
    """Features, with text columns as categories, and the target."""
    table = pd.read_parquet(next(Path(data).glob(f"*/{name}.parquet")))
    x, y = table.drop(columns="target"), table["target"]
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    return x, y.to_numpy(float) if name in REGRESSION else np.unique(y, return_inverse=True)[1]


def split_table(data, name, seed=0):
    """At most 50,000 rows, 70:30, stratified for classes: x_train, x_test, y_train, y_test."""
    x, y = read_table(data, name)
    rows = np.random.default_rng(seed).permutation(len(y))[:50_000]
    classes = None if name in REGRESSION else y[rows]
    return train_test_split(
        x.iloc[rows], y[rows], test_size=0.3, random_state=seed, stratify=classes
    )


def as_numbers(x):
    """Categories as their codes, with NaN for missing."""
    codes = {name: x[name].cat.codes.replace(-1, np.nan) for name in x.select_dtypes("category")}
    return x.assign(**codes).to_numpy("float32")


def lightgbm_baseline(name, x, y, **options):
    """Stopped after 50 idle rounds on 15% of the rows, then refitted on all of them."""
    kind = lgb.LGBMRegressor if name in REGRESSION else lgb.LGBMClassifier
    settings = {"learning_rate": 0.05, "reg_lambda": 1, "n_jobs": 1, "verbose": -1, **options}
    fit_x, stop_x, fit_y, stop_y = train_test_split(
        x, y, test_size=0.15, random_state=0, stratify=None if name in REGRESSION else y
    )
    probe = kind(n_estimators=2000, early_stopping_rounds=50, **settings)
    probe.fit(fit_x, fit_y, eval_X=stop_x, eval_y=stop_y)
    return kind(n_estimators=probe.best_iteration_, **settings).fit(x, y)
