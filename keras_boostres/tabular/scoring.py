"""An estimator's results on chunks of a file."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres._utils.labels import find_column, find_columns
from keras_boostres._utils.summary import summarise
from keras_boostres.tabular.labelled_file import holds_nothing


def scores(estimator: Any, chunks: Iterable[tuple[Any, np.ndarray]]) -> dict[str, float]:
    """Keeps the labels and predictions in memory, but not the features."""
    pairs = ((estimator._targets(y), estimator._predictions(x)) for x, y in chunks)
    y, predicted = map(np.concatenate, zip(*pairs, strict=True))
    return summarise(y, predicted, hasattr(estimator, "classes_"))


def prediction_table(
    estimator: Any, x: pd.DataFrame, keep: Sequence[str], explain: bool, coverage: float | None
) -> pd.DataFrame:
    """The kept columns, predictions, their bounds, and then contributions."""
    x = x.reset_index(drop=True)
    kept = x[find_columns(list(dict.fromkeys(keep)), list(x))]
    x = _with_empty_rows_unexposed(estimator, x)
    parts = [kept, _predictions(estimator, x)]
    if coverage is not None:
        if not hasattr(estimator, "predict_interval"):
            raise ValueError("An interval needs a regression.")
        parts.append(
            pd.DataFrame(estimator.predict_interval(x, coverage), columns=["lower", "upper"])
        )
    if explain:
        explained = estimator.explain(x)
        names = ["baseline", *(f"contribution_{name}" for name in explained.columns[1:])]
        parts.append(explained.set_axis(names, axis=1))
    table = pd.concat(parts, axis=1)
    if (repeated := table.columns[table.columns.duplicated()]).size:
        raise ValueError(
            f"The output has a column {repeated[0]!r} of its own, so none can be kept."
        )
    return table


def _with_empty_rows_unexposed(estimator: Any, x: pd.DataFrame) -> pd.DataFrame:
    """A missing exposure is refused, but a spreadsheet's empty rows must not fail the file."""
    exposure = estimator.encoder_.exposure
    if exposure and (is_empty := holds_nothing(x)).any():
        name, x = find_column(exposure.name, list(x)), x.copy()
        x[name] = x[name].mask(is_empty, 0 if pd.api.types.is_numeric_dtype(x[name]) else "0")
    return x


def _predictions(estimator: Any, x: pd.DataFrame) -> pd.DataFrame:
    if not hasattr(estimator, "classes_"):
        values = pd.DataFrame(estimator.predict(x))
        names = ["prediction"] if values.shape[1] == 1 else [f"prediction_{i + 1}" for i in values]
        return values.set_axis(names, axis=1)
    probabilities = estimator.predict_proba(x)
    table = pd.DataFrame(probabilities, columns=estimator.classes_).add_prefix("probability_")
    table.insert(0, "label", estimator.classes_[probabilities.argmax(axis=1)])
    return table
