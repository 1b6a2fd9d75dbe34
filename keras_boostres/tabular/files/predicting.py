"""A model's scores on a file, and its predictions as the columns of another."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns.odd_rows import (
    checked_chunks,
    errors_with_line_numbers,
    holds_nothing,
    is_filler,
    place,
)
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.files.imported_model import ImportedModel
from keras_boostres.tabular.files.labelled import Chunk, SideColumns
from keras_boostres.tabular.fitted.scores import Scores, mean_ndcg, score_predictions
from keras_boostres.tabular.ranker import BoostResRanker
from keras_boostres.tabular.regressor import BoostResRegressor
from keras_boostres.trees.frames import Table, find_columns

Model = TableEstimator | ImportedModel


def ndcg_cutoff(model: Model) -> int | None:
    """Return the number of documents on which a ranker is scored, or None for any other model."""
    return model.eval_at if isinstance(model, BoostResRanker | ImportedModel) else None


def check_queries(model: Model, side: SideColumns) -> None:
    """Refuse to score or update a ranker without the column of its queries."""
    if ndcg_cutoff(model) and not side.group:
        raise ValueError("A ranker needs the column of queries. Pass --group.")


def score_chunks(model: Model, chunks: Iterable[Chunk], side: SideColumns) -> Scores:
    """Return the metrics on all the rows. Their predictions stay in memory, and not their cells."""
    check_queries(model, side)
    cutoff = ndcg_cutoff(model)
    parts, targets = [], []
    for x, target in chunks:
        ones = np.ones(len(target))
        weights = side.weights(x) if side.weight else ones
        queries = side.groups(x) if cutoff else ones
        with errors_with_line_numbers(x.frame):
            if isinstance(model, ImportedModel):
                outputs = model.predict(x.without(list(side.left_out(x)))), ones
            else:
                rows = model.table_.encode(x)
                outputs = model.table_.predict(rows), rows.exposure
        parts.append((*outputs, weights, queries))
        targets.append(Chunk(x.without(list(x.frame)), target.copy()))  # a view would hold x
    predicted, exposure, weights, queries = map(np.concatenate, zip(*parts, strict=True))
    if isinstance(model, ImportedModel):
        objective, y = model.objective, model.read_targets(Chunk.joined(targets), predicted)
    else:
        objective, known = model.table_.objective, model.table_.targets
        y = np.concatenate([known.encode(each.read_labels(known)) for each in targets])
    if not cutoff:
        return score_predictions(objective, y, predicted, weights, exposure)
    ndcg = mean_ndcg(predicted[:, 0], y[:, 0], queries, cutoff)
    return {"rows": len(y), "queries": len(np.unique(queries)), f"ndcg@{cutoff}": ndcg}


def prediction_tables(
    model: Any,
    chunks: Iterable[Table],
    keep: Sequence[str] = (),
    *,
    explain: bool = False,
    coverage: float | None = None,
    quantiles: Sequence[float] = (),
) -> Iterator[pd.DataFrame]:
    """Yield, for each chunk of one file, the columns that `boostres predict` writes.

    An empty row, such as one of separators alone, keeps its place and has no results.

    Args:
        model: A fitted estimator, or an `ImportedModel`.
        chunks: What `read_chunks` gave.
        keep: The file's columns to copy.
        explain: Whether to add a baseline, and each column's contribution.
        coverage: Add the "lower" and "upper" bounds that hold this share of the targets.
        quantiles: Add a column for each of these levels, such as "quantile_0.9".
    """
    if (coverage is not None or quantiles) and not isinstance(model, BoostResRegressor):
        raise ValueError("Intervals and quantiles need a regression.")
    levels = list(dict.fromkeys(quantiles))

    def results_for(x: Table) -> pd.DataFrame:
        parts = [_prediction_columns(model, x)]
        if coverage is not None:
            parts.append(_by_target(model.predict_interval(x, coverage), ["lower", "upper"]))
        if levels:
            names = [f"quantile_{level}" for level in levels]
            parts.append(_by_target(model.predict_quantiles(x, levels), names))
        if explain:
            names = ["baseline", *(f"contribution_{n}" for n in model.table_.reader.names)]
            parts.append(_by_target(model.explain(x).to_numpy(), names))
        return pd.concat(parts, axis=1)

    # Without its exposure, a row of missing values cannot be predicted either.
    has_exposure = isinstance(model, TableEstimator) and model.table_.encoder.exposure
    find_empty = holds_nothing if has_exposure else is_filler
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


def _prediction_columns(model: Any, x: Table) -> pd.DataFrame:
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
