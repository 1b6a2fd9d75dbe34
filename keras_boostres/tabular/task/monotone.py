"""Monotone constraints: which columns have them, and how trees keep to them.

A constrained column reaches the model as one feature that rises with it, and through nothing else.
Each member is monotone in that feature by construction, and so is their blend, whose weights and
temperatures are positive.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns import Category, Number, Ordinal
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.trees.frames import Table, selected_columns

_TRUTH_VALUES = ("false", "true")


def constrain_columns(
    monotonic_cst: Any, table: Table, encoder: ColumnEncoder, objective: Objective
) -> dict[str, int]:
    """Return the sign of each constrained column, and keep those out of the target encoding."""
    signs = _signs_by_name(monotonic_cst, table)
    if signs and (objective.num_classes or 2) > 2:
        raise ValueError(
            f"`monotonic_cst` on {list(signs)} needs a regression or two classes, and the target "
            f"has {objective.num_classes} classes."
        )
    if signs and objective.link_name is None:
        raise ValueError("`monotonic_cst` needs an objective with a `link_name`, which rises.")
    positions = {column.name: index for index, column in enumerate(encoder.columns)}
    for name in signs:
        column = encoder.columns[positions[name]] if name in positions else None
        if isinstance(column, Number):
            column.may_be_codes = False
        elif isinstance(column, Category) and {*column.categories} == {*_TRUTH_VALUES}:
            encoder.columns[positions[name]] = Ordinal(
                name, list(_TRUTH_VALUES), missing_words=column.missing_words
            )
        elif not isinstance(column, Ordinal):
            reason = encoder.left_out.get(name, "it is the exposure")
            raise ValueError(
                f"`monotonic_cst` needs numbers or booleans, and cannot constrain {name!r}: "
                + (f"it is read as {column.describe()}." if column else f"{reason}.")
            )
    return signs


def feature_signs(encoder: ColumnEncoder, signs: Mapping[str, int], width: int) -> np.ndarray:
    """Return the sign of each of a model's `width` features, which is 0 for a free one."""
    of_columns = [signs.get(column.name, 0) for column in encoder.feature_columns]
    return np.pad(of_columns, (0, width - len(of_columns)))


def make_monotone(trees: TreeEnsemble, signs: np.ndarray) -> None:
    """Clip the leaves, so that each split on a constrained feature orders all that lie below it.

    Trees that keep to the constraints are left as they are. Training their leaves breaks them, and
    so does scikit-learn, which moves the leaves of a quantile loss after it has grown them.
    """
    floor, ceiling = trees.leaf_ranges().bounds(signs)
    trees.leaf_values.assign(trees.leaf_values.numpy().clip(floor[:, None], ceiling[:, None]))


def _signs_by_name(monotonic_cst: Any, table: Table) -> dict[str, int]:
    if monotonic_cst is None:
        return {}
    if isinstance(monotonic_cst, Mapping | pd.Series):
        given = dict(monotonic_cst)
        names, signs = selected_columns("monotonic_cst", list(given), table), list(given.values())
    else:
        names, signs = list(table.frame), np.ravel(monotonic_cst).tolist()
    if len(signs) != len(set(names)) or any(sign not in (-1, 0, 1) for sign in signs):
        raise ValueError(
            "`monotonic_cst` must give 1, -1 or 0 to columns by name, or list one for each "
            f"of the {table.frame.shape[1]} columns. Received: monotonic_cst={monotonic_cst!r}."
        )
    return {name: int(sign) for name, sign in zip(names, signs, strict=True) if sign}
