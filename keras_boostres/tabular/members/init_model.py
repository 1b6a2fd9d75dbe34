"""The user's own fitted trees, the `init_model`, as a member.

They were fitted on raw columns, and a member reads encoded ones. So `InitTrees` first tells the
encoder which categories to keep, and `InitModel.for_task` then rewrites every split.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.optimize
from sklearn.frozen import FrozenEstimator

from keras_boostres._backend.prediction import in_chunks
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns import Category, Column, Number
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.targets import Targets, TargetScale
from keras_boostres.tabular.fitted.table_model import held_out_scores
from keras_boostres.tabular.members.member import Trained, ValidationRun
from keras_boostres.tabular.members.trees import as_member_layer
from keras_boostres.tabular.training.budget import Budget
from keras_boostres.tabular.training.task import Task
from keras_boostres.trees.categories import holds_numbers, placed_labels
from keras_boostres.trees.forest import Forest, Tree
from keras_boostres.trees.frames import find_columns
from keras_boostres.trees.importing import checked_forest

# For each link of a regression's trees, the name that an objective gives it.
_LINK_NAMES = {"linear": "identity", "mean": "identity", "exponential": "exponential"}
_Rewriter = Callable[[Tree, np.ndarray], None]  # changes these nodes of a tree


class InitTrees:
    """The trees of an `init_model`, with their columns found in the training table.

    Attributes:
        forest: A copy of the trees, which `InitModel.for_task` rewrites in place.
        classes: The labels of a classifier that knows them, or None.
        table: The raw training table.
        names: For each of the trees' features, the name of its column in that table.
    """

    def __init__(self, fitted: Any, table: pd.DataFrame, has_names: bool) -> None:
        # FrozenEstimator is how a fitted model survives `clone`.
        source = fitted.estimator if isinstance(fitted, FrozenEstimator) else fitted
        self.forest, self.classes = checked_forest(source), getattr(source, "classes_", None)
        self.table, self.names = table, list(table.columns)
        if self.forest.feature_names and has_names:
            self.names = find_columns(self.forest.feature_names, self.names)
        if self.forest.num_features != len(self.names):
            raise ValueError(
                f"`init_model` was fitted on {self.forest.num_features} columns, and X has "
                f"{len(self.names)}."
            )
        # LightGBM does not say which column each list of labels belongs to, so the importer has
        # guessed. If it gave labels to a column of plain numbers, the table must settle it.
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


@dataclasses.dataclass(frozen=True)
class InitModel:
    """A member whose trees are already fitted.

    Attributes:
        layer: The trees, rewritten to read the encoded features.
        has_seen_rows: Whether they were fitted on the training rows, which then cannot judge them.
    """

    is_network: ClassVar[bool] = False
    name: ClassVar[str] = "init_model"

    layer: TreeEnsemble
    has_seen_rows: bool

    @classmethod
    def for_task(
        cls, task: Task, trees: InitTrees, encoder: ColumnEncoder, targets: Targets
    ) -> "InitModel":
        """Import the trees, or raise ValueError if they predict something else than the task."""
        forest, objective = trees.forest, task.objective
        if not objective.num_classes:
            _check_regression(forest, objective)
        if targets.scale != TargetScale():
            _rescale(forest, targets.scale)
        layer = as_member_layer(task, _reencode(trees, encoder, task.rows.x.shape[1]))
        if targets.classes is not None:
            _check_classes(task, layer, trees.classes, targets.classes.tolist())
        return cls(layer, forest.has_seen_rows)

    def describe(self) -> str:
        return f"your {self.layer.num_trees} trees"

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        scores = [held_out_scores(task, self.layer, fold.held_out) for fold in task.folds]
        return ValidationRun(np.concatenate(scores), lambda *_: Trained([self.layer]))


def _check_regression(forest: Forest, objective: Objective) -> None:
    """Raise ValueError unless the trees have the objective's link and its number of targets."""
    if not ((link := _LINK_NAMES.get(forest.link)) and objective.has_link(link)):
        raise ValueError(
            f"`init_model` has a {forest.link} link, and {type(objective).__name__} does not."
        )
    if (count := len(forest.baseline)) != objective.num_outputs:
        raise ValueError(
            f"`init_model` predicts {count} target{'s' * (count != 1)}, and y has "
            f"{objective.num_outputs}."
        )


def _rescale(forest: Forest, scale: TargetScale) -> None:
    """Change the leaves in place, from the targets' own units to the model's."""
    forest.baseline = scale.to_model(forest.baseline)
    units = np.broadcast_to(scale.unit, len(forest.baseline))
    for index, tree in enumerate(forest.trees):
        has_one_output = tree.values.shape[1] == 1  # such trees take turns over the outputs
        tree.values = tree.values / (units[index % len(units)] if has_one_output else units)


def _check_classes(task: Task, layer: TreeEnsemble, own: Any, labels: list[Any]) -> None:
    """Raise ValueError unless the trees' `own` classes are the sorted `labels`, in that order.

    XGBoost and boosters know only the classes' numbers. Those stand for the labels if the trees'
    predictions for the training rows agree better with that order than with any other.
    """
    if layer.num_classes != len(labels):
        raise ValueError(
            f"`init_model` predicts {layer.num_classes or 'no'} classes, and y has {len(labels)}."
        )
    numbers = list(range(len(labels)))
    classes = numbers if own is None else np.asarray(own).tolist()
    if own is not None and classes == labels:
        return
    problem = "Fit both on the same labels."
    if classes == numbers:
        probabilities, is_of_class = in_chunks(layer, task.rows.x), task.rows.y == numbers
        agreement = is_of_class.T @ (probabilities - probabilities.mean(axis=0))
        _, best = scipy.optimize.linear_sum_assignment(agreement, maximize=True)
        if best.tolist() == numbers:
            return
        problem = f"Its predictions do not follow the labels in that order. {problem}"
    raise ValueError(
        f"`init_model` has the classes {classes[:20]}, and the target has {labels[:20]}. {problem}"
    )


def _reencode(trees: InitTrees, encoder: ColumnEncoder, num_features: int) -> Forest:
    """Rewrite trees that were fitted on raw columns, so that they read the encoded ones."""
    forest, columns = trees.forest, encoder.feature_columns
    features = encoder.first_features
    rewriters: dict[int, _Rewriter] = {}
    for tree in forest.trees:
        splits = np.flatnonzero(tree.left >= 0)
        raw_features, tree.feature = tree.feature, np.zeros_like(tree.feature)
        tree.threshold = tree.threshold.astype(float)
        for raw in np.unique(raw_features[splits]).tolist():
            if (name := trees.names[raw]) not in features:
                raise ValueError(
                    f"`init_model` splits on {name!r}, which identifies rows. "
                    "Fit it without that column."
                )
            if raw not in rewriters:
                rewriters[raw] = _rewriter(columns[features[name]], trees, raw)
            nodes = splits[raw_features[splits] == raw]
            tree.feature[nodes] = features[name]
            rewriters[raw](tree, nodes)
        tree.ties_left = True
    known = {  # our codes start at 1, since 0 is any other category
        feature: np.arange(len(column.categories)) + 1
        for feature, column in enumerate(columns)
        if isinstance(column, Category)
    }
    return Forest(forest.trees, num_features, forest.baseline, forest.link, None, known)


def _rewriter(column: Column, trees: InitTrees, raw: int) -> _Rewriter:
    """Return the function that rewrites splits on a column, the trees' feature number `raw`."""
    if isinstance(column, Number):
        values = np.unique(column.read(trees.table[column.name]))
        return functools.partial(
            _move_thresholds, column, values[~np.isnan(values)], trees.forest.reads_float64
        )
    if not isinstance(column, Category):
        raise ValueError(
            f"`init_model` splits on {column.name!r}, which is neither numbers nor unordered "
            "categories. Give both models plain numbers there."
        )
    # Find the number that the trees were given for each of our categories: a code, or its value.
    if (labels := trees.forest.category_labels.get(raw)) is not None:
        names = column.names_in(pd.Series(labels, dtype=object))
        codes = {name: code for code, name in enumerate(names)}
        seen = np.array([codes.get(name, np.nan) for name in column.categories], float)
    else:
        as_text = pd.Series(column.categories).replace({"true": "1", "false": "0"})
        seen = pd.to_numeric(as_text, errors="coerce").to_numpy(float)
        if np.isnan(seen).any():
            raise ValueError(f"`init_model` recorded no categories for {column.name!r}.")
    return functools.partial(_list_categories, seen, trees.forest.known_categories.get(raw))


def _move_thresholds(
    column: Number, values: np.ndarray, reads_float64: bool, tree: Tree, nodes: np.ndarray
) -> None:
    """Scale the nodes' thresholds as the column is scaled.

    Rounding to float32 could move a threshold past a value, so each is then clipped to the gap
    between the two sorted training `values` that it separated.
    """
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
    """Make each of the nodes list those of our codes that go left.

    Args:
        seen: For each of our categories, the number that the trees were given for it, or NaN.
        known: The numbers that the trees know as categories, or None if they take any.
    """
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
