"""A model's scores on a file, and its predictions as the columns of another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.files.odd_rows import (
    checked_chunks,
    errors_with_line_numbers,
    holds_nothing,
    is_filler,
    place,
)
from keras_boostres.tabular.fitted.scores import Scores, score_predictions
from keras_boostres.tabular.fitted.table import FittedTable, Labelled
from keras_boostres.tabular.regressor import BoostResRegressor
from keras_boostres.trees.frames import Table, as_table, find_columns


def score_chunks(fitted: FittedTable, chunks: Iterable[Labelled]) -> Scores:
    """Return the metrics on all the rows. Their predictions stay in memory, but not their cells."""
    parts = []
    for chunk in chunks:
        table = as_table(chunk.x)
        with errors_with_line_numbers(table.frame):
            rows = fitted.encode(table)
        weights = np.ones(len(rows)) if chunk.sample_weight is None else chunk.sample_weight
        parts.append((fitted.targets.encode(chunk.y), fitted.predict(rows), weights, rows.exposure))
    y, predicted, weights, exposure = map(np.concatenate, zip(*parts, strict=True))
    return score_predictions(fitted.objective, y, predicted, weights, exposure)


def prediction_tables(
    estimator: TableEstimator,
    chunks: Iterable[Table],
    keep: Sequence[str] = (),
    *,
    explain: bool = False,
    coverage: float | None = None,
    quantiles: Sequence[float] = (),
) -> Iterator[pd.DataFrame]:
    """Yield, for each chunk of one file, the columns that `boostres predict` writes.

    Args:
        estimator: A fitted estimator.
        chunks: What `read_chunks` gave.
        keep: The file's columns to copy.
        explain: Whether to add a baseline, and each column's contribution.
        coverage: Add the "lower" and "upper" bounds that hold this share of the targets.
        quantiles: Add a column for each of these levels, such as "quantile_0.9".
    """
    if (coverage is not None or quantiles) and not isinstance(estimator, BoostResRegressor):
        raise ValueError("Intervals and quantiles need a regression.")
    levels = list(dict.fromkeys(quantiles))

    def results_for(x: Table) -> pd.DataFrame:
        parts = [prediction_columns(estimator, x)]
        if coverage is not None:
            parts.append(_by_target(estimator.predict_interval(x, coverage), ["lower", "upper"]))
        if levels:
            names = [f"quantile_{level}" for level in levels]
            parts.append(_by_target(estimator.predict_quantiles(x, levels), names))
        if explain:
            names = ["baseline", *(f"contribution_{n}" for n in estimator.table_.reader.names)]
            parts.append(_by_target(estimator.explain(x).to_numpy(), names))
        return pd.concat(parts, axis=1)

    # Without its exposure, a row of missing values cannot be predicted either.
    find_empty = holds_nothing if estimator.table_.encoder.exposure else is_filler
    return tables_of(results_for, chunks, keep, find_empty)


def tables_of(
    results_for: Callable[[Table], pd.DataFrame],
    chunks: Iterable[Table],
    keep: Sequence[str],
    find_empty: Callable[[pd.DataFrame], np.ndarray] = is_filler,
) -> Iterator[pd.DataFrame]:
    """Yield each chunk's kept columns beside its results.

    An empty row, such as one of separators alone, keeps its place and has no results.
    """
    results = None
    for chunk in checked_chunks(chunks):
        frame, is_empty = chunk.frame, find_empty(chunk.frame)
        if not is_empty.all():
            with errors_with_line_numbers(frame):
                results = results_for(chunk.rows(~is_empty))
        elif results is None:
            where = place(frame, 0)
            raise ValueError(f"There is nothing to predict: the rows from {where} are empty.")
        else:
            results = results[:0]
        kept = frame[find_columns(list(dict.fromkeys(keep)), list(frame))].reset_index(drop=True)
        table = pd.concat([kept, _with_gaps(results, is_empty)], axis=1)
        if (repeated := table.columns[table.columns.duplicated()]).size:
            raise ValueError(
                f"The output has a column {repeated[0]!r} of its own, so none can be kept."
            )
        yield table


def prediction_columns(model: Any, x: Table) -> pd.DataFrame:
    """Return the predictions, or a classifier's labels and probabilities, as named columns."""
    if not hasattr(model, "classes_"):
        return _by_target(model.predict(x), ["prediction"])
    probabilities = model.predict_proba(x)
    table = pd.DataFrame(probabilities, columns=model.classes_).add_prefix("probability_")
    table.insert(0, "label", model.classes_[probabilities.argmax(axis=1)])
    return table


def _by_target(values: np.ndarray, names: list[str]) -> pd.DataFrame:
    """Return these columns for each target. If there are several, they end in _1, _2 and so on."""
    values = values.reshape(len(values), -1)
    if (targets := values.shape[1] // len(names)) > 1:
        names = [f"{name}_{target}" for target in range(1, targets + 1) for name in names]
    return pd.DataFrame(values, columns=names)


def _with_gaps(results: pd.DataFrame, is_gap: np.ndarray) -> pd.DataFrame:
    """Return the results with an empty row at each gap."""
    if not is_gap.any():
        return results
    # Labels that are whole numbers or truth values must not become floats.
    exact = results.select_dtypes(["integer", "bool"]).convert_dtypes().dtypes.to_dict()
    return results.astype(exact).set_axis(np.flatnonzero(~is_gap)).reindex(range(len(is_gap)))
