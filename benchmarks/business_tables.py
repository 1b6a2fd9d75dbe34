"""The estimators beside LightGBM and CatBoost: python benchmarks/business_tables.py DATA MODEL...

A MODEL is catboost, tfidf, auto, grownet or resnet_dt. Each result is added to
results/business_tables.jsonl, and one that is already there is not run again.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
from common import add_missing, median_seconds
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from tables import REGRESSION, lightgbm_baseline

import keras_boostres as kb
from keras_boostres.serving.writers import input_keys

TABARENA = ["amazon_employee_access", "bank_marketing", "credit_card_default", "diabetes130us"]
TABARENA += ["give_me_some_credit", "heloc", "hr_job_change", "in_vehicle_coupon"]
TABARENA += ["online_shoppers", "miami_housing", "protein"]
OTHERS = ["reviews", "employee_salaries"]


def split_business_table(data, name, seed=0):
    """At most 20,000 rows, 70:30, stratified for classes: x_train, x_test, y_train, y_test."""
    x = pd.read_parquet(Path(data, "business", f"{name}.parquet"))
    x = x.sample(min(len(x), 20_000), random_state=seed)
    y = x.pop("target")
    y = y.to_numpy(float) if name in REGRESSION else np.unique(y, return_inverse=True)[1]
    classes = None if name in REGRESSION else y
    return train_test_split(x, y, test_size=0.3, random_state=seed, stratify=classes)


def for_peers(train, test):
    """Text as categories, and dates as time, hour, weekday and day of the year."""
    x = pd.concat([train, test], ignore_index=True)
    for name in x.select_dtypes(["datetime", "datetimetz"]):
        dates = x.pop(name).dt
        parts = [dates.as_unit("s").astype("int64"), dates.hour, dates.weekday, dates.dayofyear]
        x[[f"{name}{index}" for index in range(4)]] = np.transpose(parts)
    for name in x.select_dtypes(exclude="number"):
        x[name] = x[name].astype("category").cat.codes.astype("category")
    x = x.set_axis([f"x{index}" for index in range(x.shape[1])], axis=1)
    return x[: len(train)], x[len(train) :]


def fit(model, name, x, y):
    if model == "lightgbm":
        return lightgbm_baseline(name, x, y)
    if model == "catboost":
        import catboost

        kind = catboost.CatBoostRegressor if name in REGRESSION else catboost.CatBoostClassifier
        categories = list(x.select_dtypes("category"))
        return kind(thread_count=1, verbose=0, allow_writing_files=False).fit(x, y, categories)
    if model == "tfidf":
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2)
        longest = max(x, key=lambda column: x[column].str.len().mean())
        return make_pipeline(
            make_column_transformer((words, longest)), LogisticRegression(C=10)
        ).fit(x, y)
    return (kb.BoostResRegressor if name in REGRESSION else kb.BoostResClassifier)(model).fit(x, y)


def error_of(fitted, name, x, y):
    """RMSE, or 1 - AUC."""
    if name in REGRESSION:
        return metrics.root_mean_squared_error(y, fitted.predict(x))
    return 1 - metrics.roc_auc_score(y, fitted.predict_proba(x)[:, 1])


def prediction_times(fitted, table, train, test, y_train):
    """In turn with LightGBM's. Each single row is one that no call has been given alone before."""
    peers_train, peers_test = for_peers(train, test)
    peer, columns = lightgbm_baseline(table, peers_train, y_train), fitted.table_.encoder.inputs
    with tempfile.TemporaryDirectory() as folder:
        served = tf.saved_model.load(fitted.export(folder))
    request = {
        key: tf.constant(test[column.name].astype(str).fillna("").tolist())
        if column.served_dtype == "string"
        else tf.constant(test[column.name].to_numpy(float))
        for key, column in zip(
            input_keys([column.name for column in columns]), columns, strict=True
        )
    }
    batches = {
        "python": lambda: fitted.predict(test),
        "export": lambda: served.signatures["serving_default"](**request),
        "lightgbm": lambda: peer.predict(peers_test),
    }
    ours, theirs = (iter([x.iloc[[i]] for i in range(200)]) for x in (test, peers_test))
    rows = {
        "python": lambda: fitted.predict(next(ours)),
        "lightgbm": lambda: peer.predict(next(theirs)),
    }
    times = {f"batch_{k}_us": 1e6 * t / len(test) for k, t in median_seconds(batches, 5).items()}
    times |= {f"row_{k}_ms": 1e3 * t for k, t in median_seconds(rows, 4, repeats=40).items()}
    return {name: round(value, 2) for name, value in times.items()}


def measure(table, model):
    train, test, y_train, y_test = split_business_table(arguments.data, table)
    if model in ("lightgbm", "catboost"):
        train, test = for_peers(train, test)
    start = time.process_time()
    fitted = fit(model, table, train, y_train)
    row = {"cpu_seconds": round(time.process_time() - start, 1)}
    row["error"] = error_of(fitted, table, test, y_test)
    if model == "auto":
        row |= prediction_times(fitted, table, train, test, y_train)
    if table in REGRESSION and hasattr(fitted, "predict_interval"):
        low, high = fitted.predict_interval(test, 0.9).T
        row["coverage"] = round(np.mean((low <= y_test) & (y_test <= high)), 4)
    return row


def summary(results):
    rows = pd.DataFrame(results).set_index(["table", "model"]).unstack()
    gains = 100 * (1 - rows["error"].div(rows["error", "lightgbm"], axis=0))
    times = rows.filter(regex="cpu_seconds|_us|_ms").dropna(axis=1, how="all")
    overall = pd.concat([pd.concat({"gain": gains}, axis=1), times], axis=1)
    overall = overall.reindex(TABARENA).agg(["mean", "median"]).T
    tables = [rows["error"].round(4), gains.round(1), overall.round(1)]
    return "\n\n".join(table.to_string() for table in tables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tables", nargs="+", default=TABARENA + OTHERS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = [
        {"table": table, "model": model}
        for table in arguments.tables
        for model in ("lightgbm", *arguments.models)
        if model != "tfidf" or table == "reviews"
    ]
    print(summary(add_missing("business_tables", cases, measure)))
