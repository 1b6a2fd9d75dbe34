"""Trees that were fitted on raw columns, rewritten to read encoded ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from keras_boostres.data.frames import find_columns
from keras_boostres.tabular.columns import Category, Column, Number
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.trees.categories import holds_numbers, placed_labels
from keras_boostres.trees.forest import Forest, Tree
from keras_boostres.trees.importing import checked_forest

_Rewriter = Callable[[Tree, np.ndarray], None]  # of a tree's splits on one column


class OwnTrees:
    """The trees, with their columns found in the training table."""

    def __init__(self, fitted: Any, table: pd.DataFrame, has_labels: bool) -> None:
        # FrozenEstimator is how a fitted model survives `clone`.
        source = fitted.estimator if isinstance(fitted, FrozenEstimator) else fitted
        self.forest, self.classes = checked_forest(source), getattr(source, "classes_", None)
        self.table, self.names = table, list(table.columns)
        if self.forest.feature_names and has_labels:
            self.names = find_columns(self.forest.feature_names, self.names)
        if self.forest.num_features != len(self.names):
            raise ValueError(
                f"`init_model` was fitted on {self.forest.num_features} columns, and X has "
                f"{len(self.names)}."
            )
        # LightGBM does not say which columns its labels are of. Plain numbers cast doubt on that.
        presumed, unplaced = self.forest.category_labels, self.forest.unplaced_labels
        if unplaced and any(holds_numbers(table[self.names[feature]]) for feature in presumed):
            placed = placed_labels(unplaced, table[self.names])
            self.forest.category_labels = {f: placed[f] for f in presumed if f in placed}

    @property
    def levels(self) -> dict[str, Sequence[Any]]:
        """The categories that the trees tell apart, by column."""
        forest = self.forest
        listed = {feature: v.tolist() for feature, v in forest.categories_by_feature().items()}
        return {self.names[f]: levels for f, levels in (listed | forest.category_labels).items()}


def reencode(own: OwnTrees, encoder: ColumnEncoder, num_features: int) -> Forest:
    forest, sources = own.forest, encoder.feature_columns
    features = encoder.first_features
    rewriters: dict[int, _Rewriter] = {}
    for tree in forest.trees:
        splits = np.flatnonzero(tree.left >= 0)
        raw_features, tree.feature = tree.feature, np.zeros_like(tree.feature)
        tree.threshold = tree.threshold.astype(float)
        for raw in np.unique(raw_features[splits]).tolist():
            if (name := own.names[raw]) not in features:
                raise ValueError(
                    f"`init_model` splits on {name!r}, which identifies rows. "
                    "Fit it without that column."
                )
            if raw not in rewriters:
                rewriters[raw] = _rewriter(sources[features[name]], own, raw)
            nodes = splits[raw_features[splits] == raw]
            tree.feature[nodes] = features[name]
            rewriters[raw](tree, nodes)
        tree.ties_left = True
    known = {
        i: np.arange(len(c.categories)) + 1
        for i, c in enumerate(sources)
        if isinstance(c, Category)
    }
    return Forest(forest.trees, num_features, forest.baseline, forest.link, None, known)


def _rewriter(column: Column, own: OwnTrees, raw: int) -> _Rewriter:
    if isinstance(column, Number):
        values = np.unique(column.read(own.table[column.name]))
        return functools.partial(
            _move_thresholds, column, values[~np.isnan(values)], own.forest.reads_float64
        )
    if not isinstance(column, Category):
        raise ValueError(
            f"`init_model` splits on {column.name!r}, which is neither numbers nor unordered "
            "categories. Give both models plain numbers there."
        )
    # What the source saw for each of our categories.
    if (labels := own.forest.category_labels.get(raw)) is not None:
        names = column.names_in(pd.Series(labels, dtype=object))
        codes = {name: code for code, name in enumerate(names)}
        seen = np.array([codes.get(name, np.nan) for name in column.categories], float)
    else:
        as_text = pd.Series(column.categories).replace({"true": "1", "false": "0"})
        seen = pd.to_numeric(as_text, errors="coerce").to_numpy(float)
        if np.isnan(seen).any():
            raise ValueError(f"`init_model` recorded no categories for {column.name!r}.")
    return functools.partial(_list_categories, seen, own.forest.known_categories.get(raw))


def _move_thresholds(
    column: Number, values: np.ndarray, reads_float64: bool, tree: Tree, nodes: np.ndarray
) -> None:
    """Encode them so that each of training's sorted `values` stays on its side."""
    as_read = values if reads_float64 else values.astype("float32")
    on_left = np.searchsorted(as_read, tree.threshold[nodes], "right" if tree.ties_left else "left")
    encoded, thresholds = (
        np.clip(column.scaled(numbers)[0], -1e30, 1e30).astype("float32")
        for numbers in (np.r_[-np.inf, values, np.inf], tree.threshold[nodes])
    )
    lowest, highest = encoded[on_left], np.nextafter(encoded[on_left + 1], np.float32(-np.inf))
    if (lowest > highest).any():
        raise ValueError(
            f"float32 cannot separate the values of {column.name!r} as `init_model` does. Round "
            "that column for both models."
        )
    if not tree.ties_left:
        thresholds = np.nextafter(thresholds, np.float32(-np.inf))
    tree.threshold[nodes] = np.clip(thresholds, lowest, highest)


def _list_categories(
    seen: np.ndarray, known: np.ndarray | None, tree: Tree, nodes: np.ndarray
) -> None:
    is_unknown = np.isnan(seen) if known is None else ~np.isin(seen, known)
    for node in nodes.tolist():
        listed, listed_left, unknown_left = tree.categorical.get(
            node, (None, True, tree.missing_left[node])
        )
        if listed is None:
            left = (np.less_equal if tree.ties_left else np.less)(seen, tree.threshold[node])
        else:
            left = np.isin(seen, listed) == listed_left
        left = np.where(is_unknown, unknown_left, left)
        tree.categorical[node] = (np.flatnonzero(left) + 1, True, unknown_left)
