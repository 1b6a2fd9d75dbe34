"""An estimator's results on chunks of a file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres.data.frames import find_columns
from keras_boostres.tabular.odd_rows import (
    checked_chunks,
    errors_with_line_numbers,
    holds_nothing,
    is_filler,
    place,
)
from keras_boostres.tabular.scores import summarise


def scores(estimator: Any, chunks: Iterable[tuple[Any, np.ndarray]]) -> dict[str, float]:
    """Return the usual metrics. The labels and predictions stay in memory, but not the features."""
    pairs = []
    for x, y in chunks:
        with errors_with_line_numbers(x):
            fitted = estimator.table_
            pairs.append((fitted.targets.encode(y), fitted.predict(fitted.encode(x))))
    y, predicted = map(np.concatenate, zip(*pairs, strict=True))
    return summarise(y, predicted, hasattr(estimator, "classes_"))


def prediction_tables(
    estimator: Any,
    chunks: Iterable[pd.DataFrame],
    keep: Sequence[str],
    explain: bool,
    coverage: float | None,
) -> Iterator[pd.DataFrame]:
    """Yield the kept columns, predictions, bounds and contributions of one file's chunks."""
    # Without its exposure, a row of missing values cannot be predicted either.
    find_empty = holds_nothing if estimator.table_.encoder.exposure else is_filler
    return tables_of(lambda x: _results(estimator, x, explain, coverage), chunks, keep, find_empty)


def tables_of(
    results_for: Callable[[pd.DataFrame], pd.DataFrame],
    chunks: Iterable[pd.DataFrame],
    keep: Sequence[str],
    find_empty: Callable[[pd.DataFrame], np.ndarray] = is_filler,
) -> Iterator[pd.DataFrame]:
    """Yield each chunk's kept columns beside its results.

    An empty row, such as one of separators alone, keeps its place and has no results.
    """
    results = None
    for x in checked_chunks(chunks):
        is_empty = find_empty(x)
        if not is_empty.all():
            with errors_with_line_numbers(x):
                results = results_for(x[~is_empty])
        elif results is None:
            raise ValueError(f"There is nothing to predict: the rows from {place(x, 0)} are empty.")
        else:
            results = results[:0]
        kept = x[find_columns(list(dict.fromkeys(keep)), list(x))].reset_index(drop=True)
        table = pd.concat([kept, _with_gaps(results, is_empty)], axis=1)
        if (repeated := table.columns[table.columns.duplicated()]).size:
            raise ValueError(
                f"The output has a column {repeated[0]!r} of its own, so none can be kept."
            )
        yield table


def _with_gaps(results: pd.DataFrame, is_gap: np.ndarray) -> pd.DataFrame:
    if not is_gap.any():
        return results
    # Labels that are whole numbers or truth values must not become floats.
    exact = results.select_dtypes(["integer", "bool"]).convert_dtypes().dtypes.to_dict()
    return results.astype(exact).set_axis(np.flatnonzero(~is_gap)).reindex(range(len(is_gap)))


def _results(
    estimator: Any, x: pd.DataFrame, explain: bool, coverage: float | None
) -> pd.DataFrame:
    x = x.reset_index(drop=True)
    parts = [prediction_columns(estimator, x)]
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
    return pd.concat(parts, axis=1)


def prediction_columns(estimator: Any, x: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions, or a classifier's labels and probabilities, as named columns."""
    if not hasattr(estimator, "classes_"):
        values = pd.DataFrame(estimator.predict(x))
        names = ["prediction"] if values.shape[1] == 1 else [f"prediction_{i + 1}" for i in values]
        return values.set_axis(names, axis=1)
    probabilities = estimator.predict_proba(x)
    table = pd.DataFrame(probabilities, columns=estimator.classes_).add_prefix("probability_")
    table.insert(0, "label", estimator.classes_[probabilities.argmax(axis=1)])
    return table
