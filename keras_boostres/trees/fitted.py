"""Fitted trees in one form, whichever library grew them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from keras_boostres.trees.categories import UnplacedLabels


@dataclasses.dataclass
class Tree:
    """Arrays with one entry a node. Node 0 is the root, and a leaf's children are -1."""

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # lower values go left
    missing_left: np.ndarray
    values: np.ndarray  # (nodes, width)
    ties_left: bool = True
    # A categorical node's (listed categories, whether they go left, whether unknown ones do).
    # Known categories that are not listed go the other way.
    categorical: dict[int, tuple[np.ndarray, bool, bool]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Forest:
    """`link(baseline + sum of the trees)`. Trees of width 1 take turns over the outputs."""

    trees: list[Tree]
    num_features: int
    baseline: np.ndarray
    link: str
    # How a categorical value is made whole: "trunc", "floor" or not at all.
    category_rounding: str | None = None
    # Each categorical feature's known values, where that is more than its nodes list.
    known_categories: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    # The labels that a feature's codes 0, 1, ... stand for.
    category_labels: dict[int, list[Any]] = dataclasses.field(default_factory=dict)
    # LightGBM's lists of labels. A table settles their columns, which `category_labels` presumes.
    unplaced_labels: list[UnplacedLabels] | None = None
    # XGBoost's categorical features that have no readable labels, each with their fingerprint if
    # part of them was stored.
    unlabelled_categories: dict[int, str | None] = dataclasses.field(default_factory=dict)
    # The labels of the training table's columns, if it had any.
    feature_names: list[str] | None = None
    # Whether the source compares its thresholds with float64 features, and not with float32 ones.
    reads_float64: bool = False
    # The source's own predictions for a matrix of features and codes, and whether it may hold NaN.
    predict: Callable[[np.ndarray], np.ndarray] | None = None
    takes_nan: bool = True

    def thresholds_by_feature(self) -> dict[int, np.ndarray]:
        """The sorted thresholds of the numeric splits."""
        parts = []
        for tree in self.trees:
            is_numeric = (tree.left >= 0) & (np.abs(tree.threshold) < 1e38)
            is_numeric[list(tree.categorical)] = False
            parts.append(np.c_[tree.feature, tree.threshold][is_numeric])
        features, thresholds = np.concatenate(parts).T
        return {int(f): np.unique(thresholds[features == f]) for f in np.unique(features)}

    def categories_by_feature(self) -> dict[int, np.ndarray]:
        """The sorted values that categorical splits tell apart."""
        listed: dict[int, list[np.ndarray]] = {}
        for tree in self.trees:
            for node, (categories, _, _) in tree.categorical.items():
                listed.setdefault(int(tree.feature[node]), []).append(categories)
        return {
            feature: np.unique(self.known_categories.get(feature, np.concatenate(lists)))
            for feature, lists in sorted(listed.items())
        }


def link_for(fitted: Any, link: str, objective: str) -> str:
    """Adapt an objective's link to the estimator: a classifier gives a column for each class."""
    if hasattr(fitted, "predict_proba"):
        if link not in ("logistic", "sigmoid", "softmax"):
            refuse(fitted, f"the objective {objective!r}, which gives no probabilities")
        return "logistic" if link == "sigmoid" else link
    return "sigmoid" if link == "logistic" and hasattr(fitted, "fit") else link


def refuse(fitted: Any, what: str) -> NoReturn:
    raise ValueError(f"from_trees cannot reproduce {type(fitted).__name__} with {what}.")
