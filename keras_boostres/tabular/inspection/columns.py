"""What the columns do for a model: permutation importance and partial dependence."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_boostres._checks import check_integer
from keras_boostres.diagnostics.losses import LabelledRows, raw_scores
from keras_boostres.tabular.columns import Category
from keras_boostres.tabular.columns.copies import row_hashes
from keras_boostres.tabular.columns.rare_values import FEW_ROWS, blur_rare_values
from keras_boostres.tabular.columns.rows import Encoded
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.fitted.explanations import permutation_importances
from keras_boostres.tabular.fitted.table import FittedTable
from keras_boostres.trees.frames import find_column

# A partial dependence is computed at so many values, each as a mean over so many rows.
_GRID_VALUES, _AVERAGED_ROWS = 12, 200
_GRID_QUANTILES = np.linspace(0.02, 0.98, _GRID_VALUES)  # outliers would squash the curve


def loss_rises(
    model: keras.Model | TableEstimator,
    x: Any,
    y: Any,
    feature_names: Sequence[str] | None,
    repeats: int,
) -> tuple[list[str], np.ndarray]:
    """Return the columns' names, and the `(columns, repeats)` rises in loss from shuffling each.

    An estimator's raw column is shuffled as a whole: a date's features move together, and target
    encoding follows the levels.
    """
    check_integer("repeats", repeats)
    labelled = LabelledRows(model, x, y)
    if labelled.x.ndim != 2:
        raise ValueError(f"Importances need (rows, columns). Received shape: {labelled.x.shape}.")
    count, width = labelled.x.shape
    if isinstance(model, TableEstimator):
        fitted = model.table_
        names = [column.name for column in fitted.encoder.columns]
        rows = fitted.encode(x)
    else:
        fitted = None
        unnamed = [f"x{index}" for index in range(width)]
        given = getattr(x, "columns", unnamed) if feature_names is None else feature_names
        names = [str(name) for name in given]
        if len(names) != width:
            raise ValueError(f"There are {width} columns and {len(names)} names.")
        rows = Encoded(labelled.x, keys=np.empty((count, 0)), exposure=np.ones(count))

    def predict(part: Encoded) -> np.ndarray:
        return raw_scores(labelled.model, (fitted.with_target_encoding(part) if fitted else part).x)

    def rise(before: np.ndarray, after: np.ndarray) -> float:
        return np.mean(labelled.losses(after) - labelled.losses(before))

    rng = np.random.default_rng(0)
    encoder = fitted.encoder if fitted else None
    shuffles = (rows[rng.permutation(count)] for _ in range(repeats))
    rises = [permutation_importances(predict, rise, rows, each, encoder) for each in shuffles]
    # An exposure comes last, and is left out because it is no feature.
    return names, np.transpose(rises)[: len(names)]


def partial_dependence(fitted: FittedTable, x: Any, name: str) -> pd.DataFrame:
    """Return, for some of a column's values, the mean outputs if every row had that value.

    A category's values are its most frequent, and those of a number or a date are spread over its
    range. So that no single row shows, a level of few rows is left out, and a number of few rows
    is averaged with its neighbours.
    """
    table, encoder = fitted.encode(x), fitted.encoder
    is_replaced = np.array([column.name == name for column in encoder.inputs])
    column, first = encoder.inputs[is_replaced.argmax()], encoder.first_features[name]
    rows, feature = table[:_AVERAGED_ROWS], table.x[:, first]
    if isinstance(column, Category):
        frame = fitted.reader.align(x).frame
        cells = frame[find_column(name, list(frame))].reset_index(drop=True)
        donors, values = _frequent_levels(column, cells, table, np.isnan(feature))
    else:
        if column.kind != "category":  # an ordered category hides its own rare names
            feature, table = blur_rare_values(feature), dataclasses.replace(table, x=table.x.copy())
            table.x[:, first] = feature
        donors = _spread_rows(feature)
        values = [column.format_cell(0, value) for value in feature[donors]]
    if not len(donors):
        return pd.DataFrame()
    variants = [encoder.replace_cells(rows, table[[donor]], is_replaced) for donor in donors]
    outputs = fitted.predict(Encoded.joined(variants)).reshape(len(donors), len(rows), -1)
    return pd.DataFrame(outputs.mean(axis=1), pd.Index(values, name=name))


def _spread_rows(feature: np.ndarray) -> np.ndarray:
    """Return rows whose values differ and are spread evenly over the feature's quantiles."""
    order = np.argsort(feature)[: np.count_nonzero(~np.isnan(feature))]
    spread = order[(_GRID_QUANTILES * len(order)).astype(int)] if len(order) else order
    return spread[np.unique(feature[spread], return_index=True)[1]]


def _frequent_levels(
    column: Category, cells: pd.Series, table: Encoded, is_missing: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return one row of each of the most frequent levels, and how that row writes its level."""
    levels = column.names_in(cells).where(~is_missing, "")
    counts, is_copy = levels.value_counts(), pd.Series(row_hashes(table.x, table.keys)).duplicated()
    # Copies of one row do not make its level common, but a name that the model stores is common.
    is_common = levels[~is_copy].value_counts().reindex(counts.index) > FEW_ROWS
    frequent = counts.index[is_common | counts.index.isin(["", *column.categories])]
    rows = np.array([np.argmax(levels == level) for level in frequent[:_GRID_VALUES]])
    return rows, [str(cells[row]).strip() if levels[row] else "(missing)" for row in rows]
