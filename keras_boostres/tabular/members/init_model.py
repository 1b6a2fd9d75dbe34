"""The user's own fitted trees, the `init_model`, as a member.

They were fitted on raw columns, and a member reads encoded ones. So `InitTrees` first declares how
the encoder reads their columns, and `InitModel.for_task` then rewrites every split.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.optimize
from sklearn.frozen import FrozenEstimator

from keras_boostres._backend.prediction import in_chunks
from keras_boostres.layers.leaf_masks import LARGEST
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns import Category, Column, Number, Ordinal, tree_cells
from keras_boostres.tabular.columns.encoder import LARGEST_FEATURE, ColumnEncoder
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.columns.targets import Targets, TargetScale
from keras_boostres.tabular.fitted.table_model import TableModel, held_out_scores
from keras_boostres.tabular.members.member import Trained, ValidationRun
from keras_boostres.tabular.members.trees import as_member_layer
from keras_boostres.tabular.task.budget import Budget
from keras_boostres.tabular.task.task import Task
from keras_boostres.trees import encoding
from keras_boostres.trees.categories import storable_label
from keras_boostres.trees.forest import Forest, Tree, constrained, rounded_down
from keras_boostres.trees.frames import Table
from keras_boostres.trees.importing import import_trees

# For each link of a regression's trees, the name that an objective gives it.
_LINK_NAMES = {"linear": "identity", "mean": "identity", "exponential": "exponential"}
_Rewriter = Callable[[Tree, np.ndarray], None]  # changes these nodes of a tree


class InitTrees:
    """The trees of an `init_model`, with their columns found in the training table.

    Attributes:
        forest: A copy of the trees, which `InitModel.for_task` rewrites in place.
        cells: The table's column for each of the trees' features.
        source: What the table's file says of those cells.
        labels: For a feature, the labels that its codes stand for.
        columns: How each of those columns must be read, by its name.
        monotonic: The sign of each column that the trees are constrained in.
        schema: The table's name for each input of the trees' own export, and their classes. It is
            None if the table has further columns, which that export's clients would not send.
    """

    def __init__(self, fitted: Any, table: Table) -> None:
        # FrozenEstimator is how a fitted model survives `clone`.
        fitted = fitted.estimator if isinstance(fitted, FrozenEstimator) else fitted
        self.forest, layer = import_trees(fitted)
        if table.source.is_sparse and np.isnan(encoding.absent_value(layer)):
            raise ValueError(
                "XGBoost takes the absent cells of a sparse matrix as missing, and an estimator as "
                "0. Pass dense rows, here and to `predict`, with NaN in those cells if "
                "`init_model` was fitted on a sparse matrix."
            )
        self.source = table.source
        self.cells = encoding.feature_columns(layer, table.frame, table.has_names)
        if (self.cells.dtypes == "object").all():  # a file's cells have no types to go by
            self.labels = encoding.settled_labels(layer)
        else:
            self.labels = encoding.labels_in(layer, self.cells)
        if not self.forest.unplaced_labels:  # the layer's labels have become text, as intervals do
            self.labels |= self.forest.category_labels
        self.columns = {name: self._column(f) for f, name in enumerate(self.cells)}
        self.monotonic = {
            self.cells.columns[feature]: sign
            for feature, sign in self.forest.monotone.items()
            if feature not in self.forest.categorical_features
        }
        names = dict(zip(self.cells, encoding.column_names(layer), strict=True))
        schema = {"names": names, "classes": encoding.class_labels(layer)}
        self.schema = schema if len(names) == table.frame.shape[1] else None

    def _column(self, feature: int) -> Column:
        values = self.cells.iloc[:, feature]
        is_categorical = feature in self.forest.categorical_features
        if feature in self.labels:
            is_ordered = feature in self.forest.monotone and not is_categorical
            labels = self.labels[feature]
            return tree_cells.labelled_column(values, labels, self.source, is_ordered=is_ordered)
        if not is_categorical:
            return tree_cells.number_column(values, self.source)
        codes = pd.Series(tree_cells.read_numbers(values, self.source), name=values.name)
        listed = self.forest.categories_by_feature().get(feature, np.zeros(0))
        return Category.fit(codes, levels=listed.tolist())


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
        layer = layer.with_monotone(constrained(task.monotonic))
        if targets.classes is not None:
            _check_classes(task, layer, forest.class_labels, targets.classes)
        return cls(layer, forest.has_seen_rows)

    def describe(self) -> str:
        return f"your {self.layer.num_trees} trees"

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        scores = [held_out_scores(task, self.layer, fold.held_out) for fold in task.folds]
        return ValidationRun(np.concatenate(scores), lambda *_: Trained([self.layer]))

    def predict(self, task: Task, rows: Rows) -> np.ndarray:
        """Return what a blend of these trees alone predicts, in the model's units."""
        return in_chunks(TableModel.for_task(task, [self.layer]), rows.x).astype(float)


def follows_order(y: np.ndarray, probabilities: np.ndarray) -> bool:
    """Return whether predictions agree better with the class numbers `y` than with any reordering.

    XGBoost and boosters know only the classes' numbers, which then stand for the sorted labels.
    """
    numbers = np.arange(probabilities.shape[1])
    agreement = (y.reshape(-1, 1) == numbers).T @ (probabilities - probabilities.mean(axis=0))
    _, best = scipy.optimize.linear_sum_assignment(agreement, maximize=True)
    return bool((best == numbers).all())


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


def _check_classes(
    task: Task, layer: TreeEnsemble, own: list[Any] | None, classes: np.ndarray
) -> None:
    """Raise ValueError unless the trees' `own` classes are the target's, in their sorted order."""
    labels, numbers = list(map(storable_label, classes)), list(range(len(classes)))
    if layer.num_classes != len(labels):
        raise ValueError(
            f"`init_model` predicts {layer.num_classes or 'no'} classes, and y has {len(labels)}."
        )
    are_numbers = own in (None, numbers)
    if own == labels or (are_numbers and follows_order(task.rows.y, in_chunks(layer, task.rows.x))):
        return
    reason = " Its predictions do not follow the labels in that order." if are_numbers else ""
    raise ValueError(
        f"`init_model` has the classes {(own or numbers)[:20]}, and the target has {labels[:20]}."
        f"{reason} Fit both on the same labels."
    )


def _reencode(trees: InitTrees, encoder: ColumnEncoder, num_features: int) -> Forest:
    """Rewrite trees that were fitted on raw columns, so that they read the encoded ones."""
    forest, columns, starts = trees.forest, encoder.feature_columns, encoder.first_features
    features = np.array([starts[name] for name in trees.cells])
    rewriters = [_rewriter(columns[feature], trees, raw) for raw, feature in enumerate(features)]
    for tree in forest.trees:
        splits = np.flatnonzero(tree.left >= 0)
        tree.threshold = tree.threshold.astype(float)
        for raw in np.unique(tree.feature[splits]):
            rewriters[raw](tree, splits[tree.feature[splits] == raw])
        tree.feature, tree.ties_left = features[tree.feature.clip(0)], True
    known = {  # our codes start at 1, since 0 is any other category
        feature: np.arange(len(column.categories)) + 1
        for feature, column in enumerate(columns)
        if isinstance(column, Category)
    }
    return Forest(forest.trees, num_features, forest.baseline, forest.link, None, known)


def _rewriter(column: Column, trees: InitTrees, raw: int) -> _Rewriter:
    """Return the function that rewrites splits on a column, the trees' feature number `raw`."""
    if isinstance(column, Number):
        values = np.unique(column.read(trees.cells[column.name], trees.source))
        return functools.partial(
            _move_thresholds, column, values[~np.isnan(values)], trees.forest.reads_float64
        )
    labels = pd.Series(trees.labels.get(raw), dtype=object)
    if isinstance(column, Ordinal):
        return functools.partial(_rank_thresholds, column.encode(labels)[0])
    assert isinstance(column, Category)
    if raw in trees.labels:  # an unseen label is missing, and a blank may be a label
        codes = {name: code for code, name in column.names_in(labels).items()}
        numbers = [np.nan, *(codes.get(name, np.nan) for name in ["", *column.categories])]
    else:  # an unseen code is not missing, but is in no list
        numbers = [np.inf, np.nan, *map(float, column.categories)]
    known = trees.forest.known_categories.get(raw)
    return functools.partial(_list_categories, np.array(numbers), known)


def _move_thresholds(
    column: Number, values: np.ndarray, reads_float64: bool, tree: Tree, nodes: np.ndarray
) -> None:
    """Scale the nodes' thresholds as the column is scaled.

    Rounding to float32 could move a threshold past a value. So each is kept on the right side of
    the short decimal that is nearest to it, and then of the sorted training `values`.
    """

    def encode(numbers: np.ndarray) -> np.ndarray:
        return column.scaled(numbers)[0].clip(-LARGEST_FEATURE, LARGEST_FEATURE).astype("float32")

    def below(features: np.ndarray) -> np.ndarray:
        return np.nextafter(features, np.float32(-np.inf))

    edges = tree.threshold[nodes]
    if not reads_float64:  # a value goes left if it is rounded to a float32 that does
        last = rounded_down(edges, tree.ties_left)
        edges = (last.astype(float) + np.nextafter(last, np.float32(LARGEST))) / 2
    thresholds = encode(edges) if tree.ties_left else below(encode(edges))
    decimals = np.char.mod("%.6g", edges).astype(float)
    decimals[abs(decimals) < 1e-30] = 0  # LightGBM splits just beside 0
    thresholds = np.where(
        decimals <= edges,
        np.maximum(thresholds, encode(decimals)),
        np.minimum(thresholds, below(encode(decimals))),
    )
    as_read = values if reads_float64 else values.astype("float32")
    on_left = np.searchsorted(as_read, tree.threshold[nodes], "right" if tree.ties_left else "left")
    encoded = np.pad(encode(values), 1, constant_values=(-np.inf, np.inf))
    lowest, highest = encoded[on_left], below(encoded[on_left + 1])
    if (lowest > highest).any():
        raise ValueError(
            f"float32 cannot separate the values of {column.name!r} as `init_model` does. Round "
            "that column for both models."
        )
    tree.threshold[nodes] = thresholds.clip(lowest, highest)


def _rank_thresholds(ranks: np.ndarray, tree: Tree, nodes: np.ndarray) -> None:
    """Put each node's threshold at the rank of the last label that goes left."""
    codes = np.arange(len(ranks))
    on_left = codes.searchsorted(tree.threshold[nodes], "right" if tree.ties_left else "left")
    tree.threshold[nodes] = np.r_[-np.inf, ranks].astype("float32")[on_left]


def _list_categories(
    numbers: np.ndarray, known: np.ndarray | None, tree: Tree, nodes: np.ndarray
) -> None:
    """Make each of the nodes list those of our codes that go left.

    Args:
        numbers: What the trees were given for an unseen category, for a missing one, and for each
            of our categories.
        known: The numbers that the trees know as categories, or None if they take any.
    """
    is_missing = np.isnan(numbers) if known is None else ~np.isin(numbers, known)
    for node in nodes.tolist():
        if node in tree.categorical:
            listed, listed_left, _ = tree.categorical[node]
            left = np.isin(numbers, listed) == listed_left
        else:
            left = (np.less_equal if tree.ties_left else np.less)(numbers, tree.threshold[node])
        left = np.where(is_missing, tree.missing_left[node], left)
        tree.categorical[node] = (np.flatnonzero(left[2:]) + 1, True, left[0])
        tree.missing_left[node] = left[1]
