"""The protocol by which the estimators are compared with LightGBM and CatBoost."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import train_test_split
from tables import REGRESSION

ASSORTED = ["abalone", "airfoil_self_noise", "bank_churn", "credit_g", "insurance_charges", "jm1"]
ASSORTED += ["magic_gamma", "maternal_health_risk", "qsar_biodegradation", "seoul_bike"]
ASSORTED += ["steel_plates_faults", "students_dropout"]
BUSINESS = ["amazon_employee_access", "bank_marketing", "credit_card_default", "diabetes130us"]
BUSINESS += ["give_me_some_credit", "heloc", "hr_job_change", "in_vehicle_coupon"]
BUSINESS += ["online_shoppers", "miami_housing", "protein"]


def split_sample(data, name, seed):
    """Split at most 20,000 rows 70:30, stratified for classes: x_train, x_test, y_train, y_test."""
    x = pd.read_parquet(next(Path(data).glob(f"*/{name}.parquet")))
    x = x.sample(min(len(x), 20_000), random_state=seed)
    y = x.pop("target")
    y = y.to_numpy(float) if name in REGRESSION else np.unique(y, return_inverse=True)[1]
    classes = None if name in REGRESSION else y
    return train_test_split(x, y, test_size=0.3, random_state=seed, stratify=classes)


def for_peers(train, test):
    """Give text as categories, and dates as time, hour, weekday and day of the year."""
    x = pd.concat([train, test], ignore_index=True)
    for name in x.select_dtypes(["datetime", "datetimetz"]):
        dates = x.pop(name).dt
        parts = [dates.as_unit("s").astype("int64"), dates.hour, dates.weekday, dates.dayofyear]
        x[[f"{name}{index}" for index in range(4)]] = np.transpose(parts)
    for name in x.select_dtypes(exclude="number"):
        x[name] = x[name].astype("category").cat.codes.astype("category")
    x = x.set_axis([f"x{index}" for index in range(x.shape[1])], axis=1)
    return x[: len(train)], x[len(train) :]


def estimator_for(name, **options):
    import keras_boostres as kb

    return (kb.BoostResRegressor if name in REGRESSION else kb.BoostResClassifier)(**options)


def predictions(fitted, x):
    return fitted.predict_proba(x) if hasattr(fitted, "predict_proba") else fitted.predict(x)


def error_of(fitted, x, y):
    """Return the RMSE, 1 - AUC for two classes, or the log loss for more."""
    predicted = predictions(fitted, x)
    if predicted.ndim == 1:
        return metrics.root_mean_squared_error(y, predicted)
    if predicted.shape[1] == 2:
        return 1 - metrics.roc_auc_score(y, predicted[:, 1])
    return metrics.log_loss(y, predicted, labels=range(predicted.shape[1]))


def timed(function):
    """Return the function's result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(), time.process_time() - start
