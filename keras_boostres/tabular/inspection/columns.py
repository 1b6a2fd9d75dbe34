"""What the columns do for a model: permutation importance and partial dependence."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.dummy import DummyRegressor
from sklearn.inspection import permutation_importance

from keras_boostres import _subjects as subjects
from keras_boostres._checks import check_integer
from keras_boostres.inspection.losses import LabelledRows, raw_scores
from keras_boostres.tabular.columns import Category
from keras_boostres.tabular.columns.rare_values import FEW_ROWS, blur_rare_values
from keras_boostres.tabular.columns.rows import Encoded
from keras_boostres.tabular.fitted.explanations import with_each_column_shuffled
from keras_boostres.tabular.fitted.table import FittedTable
from keras_boostres.tabular.training.repeats import row_hashes
from keras_boostres.trees.frames import find_column

# A partial dependence is computed at so many values, each as a mean over so many rows.
_GRID_VALUES, _AVERAGED_ROWS = 12, 200
_GRID_QUANTILES = np.linspace(0.02, 0.98, _GRID_VALUES)  # outliers would squash the curve


def permutation_importances(
    model: Any, x: Any, y: Any, feature_names: Sequence[str] | None, repeats: int
) -> tuple[list[str], np.ndarray]:
    """Return the columns' names, and the `(columns, repeats)` rises in loss from shuffling each."""
    check_integer("repeats", repeats)
    rows = LabelledRows(model, x, y)
    if rows.x.ndim != 2:
        raise ValueError(f"Importances need (rows, columns). Received shape: {rows.x.shape}.")

    def loss(features: np.ndarray) -> float:
        return rows.losses(raw_scores(rows.model, features)).mean()

    if fitted := subjects.fitted_table(model):
        return raw_column_importances(fitted, x, loss, repeats)
    unnamed = [f"x{index}" for index in range(rows.x.shape[1])]
    names = getattr(x, "columns", unnamed) if feature_names is None else feature_names
    if len(names) != len(unnamed):
        raise ValueError(f"There are {len(unnamed)} columns and {len(names)} names.")
    result = permutation_importance(
        DummyRegressor(),  # scikit-learn asks for an estimator, which this scoring does not use
        rows.x,
        None,
        scoring=lambda _, features, __: -loss(features),
        n_repeats=repeats,
        random_state=0,
    )
    return [str(name) for name in names], result.importances


def raw_column_importances(
    fitted: FittedTable, x: Any, loss: Callable[[np.ndarray], float], repeats: int
) -> tuple[list[str], np.ndarray]:
    """Do what `permutation_importances` does for an estimator, with any `loss` of its features.

    A raw column is shuffled as a whole: a date's features move together, and target encoding
    follows the levels.
    """
    rows, rng, columns = fitted.encode(x), np.random.default_rng(0), fitted.encoder.columns
    losses = np.empty((len(columns), repeats))
    for repeat in range(repeats):
        donors = rows[rng.permutation(len(rows))]
        variants = with_each_column_shuffled(fitted.encoder, rows, donors)
        # An exposure comes last, and is left out because it is no feature.
        for index, variant in zip(range(len(columns)), variants, strict=False):
            losses[index, repeat] = loss(fitted.with_target_encoding(variant).x)
    return [column.name for column in columns], losses - loss(fitted.with_target_encoding(rows).x)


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
