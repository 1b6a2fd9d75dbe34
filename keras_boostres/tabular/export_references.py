"""What an estimator's export is checked against: its own predictions, on made-up rows."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from keras_boostres._conversion.equivalence import Rows, Runner
from keras_boostres.serving.references import Reference
from keras_boostres.serving.writers import label_table
from keras_boostres.tabular.columns import Column

# Values of a column's first feature: codes of categories, or distances from a number's centre.
_FEATURES = np.array([1, 2, 0, 3, 0.37, -0.21, -0.83, 5, 0.62, -1.4, 8, 0.11])


def reference_of(estimator: Any, model: keras.Model, inputs: Sequence[tf.TensorSpec]) -> Reference:
    """Return the reference for an export that runs `model`: the estimator's, or a float32 copy."""
    columns, keys = estimator.encoder_.inputs, [spec.name for spec in inputs]
    sample = _made_up_rows(columns, keys)
    if estimator.encoder_.exposure:  # the last column, which cannot be negative or missing
        sample[keys[-1]] = np.arange(len(sample[keys[-1]]))[::-1] / 8
    classes = getattr(estimator, "classes_", None)
    labels = {} if classes is None else {"label": label_table(classes).numpy()}
    widened = estimator if model is estimator.model_ else estimator._with_model(model)
    reference = Reference(_predictor(widened, columns, keys), labels)
    reference = reference.with_batches(inputs, sample=sample)
    if widened is not estimator:
        reference.check_widened_from(_predictor(estimator, columns, keys))
    return reference


def as_examples(rows: Rows) -> Rows:
    """Serialise each row as a tf.Example, which leaves a missing number out."""
    examples = [tf.train.Example() for _ in next(iter(rows.values()))]
    for key, cells in rows.items():
        for example, cell in zip(examples, cells, strict=True):
            if isinstance(cell, str):
                example.features.feature[key].bytes_list.value.append(cell.encode())
            elif not np.isnan(cell):
                example.features.feature[key].float_list.value.append(cell)
    return {"examples": np.array([example.SerializeToString() for example in examples], object)}


def _made_up_rows(columns: Sequence[Column], keys: Sequence[str]) -> Rows:
    """Return a request with typical, extreme, unseen and missing cells in every column."""
    rng, rows = np.random.default_rng(0), {}
    for column, key in zip(columns, keys, strict=True):
        cells = [
            column.format_cell(0, value) for value in [_FEATURES[0], *rng.permutation(_FEATURES)]
        ]
        if column.served_dtype == "string":
            cells = [cell if _can_read(column, cell) else "" for cell in cells]
            rows[key] = np.array([*cells, cells[0].upper(), ""], object)
        else:
            numbers = pd.to_numeric(pd.Series(cells), errors="coerce").to_numpy(float)
            # They fit in float32, as those of a tf.Example must.
            numbers = np.r_[numbers, numbers[0].round(), np.nan].clip(-1e38, 1e38)
            rows[key] = numbers.astype("float32").astype(float)
    return rows


def _predictor(estimator: Any, columns: Sequence[Column], keys: Sequence[str]) -> Runner:
    """Return a function that answers a request with the estimator's `predict`."""
    names = getattr(estimator, "feature_names_in_", None)
    order = [f"x{index}" for index in range(estimator.n_features_in_)] if names is None else names

    def run(rows: Rows) -> Rows:
        cells = {column.name: rows[key] for column, key in zip(columns, keys, strict=True)}
        table = pd.DataFrame(cells).reindex(columns=order)
        x = table.set_axis(range(len(order)), axis=1) if names is None else table
        with warnings.catch_warnings(action="ignore"):  # that the rows are unlike training's
            if not hasattr(estimator, "classes_"):
                return {"prediction": estimator.predict(x)}
            probabilities = estimator.predict_proba(x)
        labels = label_table(estimator.classes_).numpy()
        return {"probabilities": probabilities, "label": labels[probabilities.argmax(axis=1)]}

    return run


def _can_read(column: Column, cell: str) -> bool:
    with contextlib.suppress(ValueError):
        column.encode(pd.Series([cell], dtype=object, name=column.name))
        return True
    return False
