"""Fitted trees in one form, whichever library grew them, and their packing into a layer."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from keras_boostres.layers.leaf_masks import LeafOrder
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.objectives import Objective
from keras_boostres.trees.categories import UnplacedLabels, storable_label

LARGEST_THRESHOLD = 1e38  # A split beyond this only separates NaN from all numbers.


@dataclasses.dataclass
class Tree:
    """One tree, as arrays with an entry for each node. Node 0 is the root.

    Attributes:
        left: Each node's left child, which is -1 for a leaf.
        right: Likewise, its right child.
        feature: The feature that a split reads.
        threshold: Lower values go left.
        missing_left: Whether NaN goes left.
        values: What each leaf adds, as `(nodes, width)`.
        ties_left: Whether a value that equals the threshold goes left.
        categorical: For each categorical split, its listed categories, whether those go left, and
            whether unknown ones do. Known categories that are not listed go the other way.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    values: np.ndarray
    ties_left: bool = True
    categorical: dict[int, tuple[np.ndarray, bool, bool]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(repr=False)
class Forest:
    """The model `link(baseline + sum of the trees)`, and how its source reads a table.

    Attributes:
        trees: Those with one value in a leaf take turns over the outputs.
        num_features: The width of the input.
        baseline: The score of each output before any tree.
        link: As in `TreeEnsemble`.
        category_rounding: How a category is made a whole number: "trunc", "floor" or None.
        known_categories: A categorical feature's values, where it knows more than its splits list.
        categorical_features: The features that were declared categorical, even if none is split on.
        category_labels: For a feature, the labels that its codes 0, 1, 2 and so on stand for.
        unplaced_labels: LightGBM's lists of labels. `category_labels` presumes their columns, and
            a table can settle them.
        unlabelled_categories: XGBoost's categorical features that have no readable labels, each
            with their fingerprint if a part of them was stored.
        feature_names: The labels of the training table's columns, if it had any.
        class_labels: A classifier's classes, if the source knows more than their numbers.
        loss: LightGBM's or XGBoost's name for the objective.
        objective: That loss, if it is a regression's and this package has it too.
        monotone: For each constrained feature, 1 if the scores rise with it and -1 if they fall.
        reads_float64: Whether the source compares float64 features with its thresholds.
        takes_nan: Whether the source accepts missing values.
        has_seen_rows: Whether the trees may have been fitted on the rows of an estimator that takes
            them as its `init_model`. If so, those rows cannot judge them.
        predict: Gives the source's own predictions for a matrix of numbers and codes.
    """

    trees: list[Tree]
    num_features: int
    baseline: np.ndarray
    link: str
    category_rounding: str | None = None
    known_categories: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    categorical_features: list[int] = dataclasses.field(default_factory=list)
    category_labels: dict[int, list[Any]] = dataclasses.field(default_factory=dict)
    unplaced_labels: list[UnplacedLabels] | None = None
    unlabelled_categories: dict[int, str | None] = dataclasses.field(default_factory=dict)
    feature_names: list[str] | None = None
    class_labels: list[Any] | None = None
    loss: str = ""
    objective: Objective | None = None
    monotone: dict[int, int] = dataclasses.field(default_factory=dict)
    reads_float64: bool = False
    takes_nan: bool = True
    has_seen_rows: bool = True
    predict: Callable[[np.ndarray], np.ndarray] | None = None

    def joined(self, name: str) -> np.ndarray:
        """Return one field of all the trees' nodes, tree after tree."""
        return np.concatenate([getattr(tree, name) for tree in self.trees])

    def roots(self) -> np.ndarray:
        """Return the index of each tree's first node in the joined arrays."""
        return np.cumsum([0, *(len(tree.left) for tree in self.trees[:-1])])

    def leaf_order(self) -> LeafOrder:
        """Return how the nodes of the joined arrays hang together."""
        children = np.stack([self.joined("left"), self.joined("right")], axis=1)
        roots, nodes = self.roots(), np.arange(len(children))[:, None]
        offsets = np.repeat(roots, np.diff(roots, append=len(children)))[:, None]
        return LeafOrder(roots, np.where(children < 0, nodes, children + offsets))

    def categorical_splits(self) -> dict[int, tuple[np.ndarray, bool, bool]]:
        """Return `Tree.categorical` of all the trees, by index in the joined arrays."""
        return {
            root + node: rule
            for root, tree in zip(self.roots().tolist(), self.trees, strict=True)
            for node, rule in tree.categorical.items()
        }

    def thresholds_by_feature(self) -> dict[int, np.ndarray]:
        """Return the sorted thresholds of the numeric splits."""
        is_numeric = self.joined("left") >= 0
        is_numeric[list(self.categorical_splits())] = False
        is_numeric &= np.abs(self.joined("threshold")) < LARGEST_THRESHOLD
        features = self.joined("feature")[is_numeric]
        thresholds = self.joined("threshold")[is_numeric].astype(float)
        return {int(f): np.unique(thresholds[features == f]) for f in np.unique(features)}

    def categories_by_feature(self) -> dict[int, np.ndarray]:
        """Return the sorted values that categorical splits tell apart."""
        listed: dict[int, list[np.ndarray]] = {}
        for tree in self.trees:
            for node, (categories, _, _) in tree.categorical.items():
                listed.setdefault(int(tree.feature[node]), []).append(categories)
        return {
            feature: np.unique(self.known_categories.get(feature, np.concatenate(lists)))
            for feature, lists in sorted(listed.items())
        }


def constrained(signs: Iterable[Any]) -> dict[int, int]:
    """Return `Forest.monotone`, from a sign for each feature."""
    return {feature: int(sign) for feature, sign in enumerate(signs) if int(sign)}


def link_for(fitted: Any, link: str, objective: str) -> str:
    """Adapt an objective's link to the estimator: a classifier gives a column for each class."""
    if hasattr(fitted, "predict_proba"):
        if link not in ("logistic", "sigmoid", "softmax"):
            refuse(fitted, f"the objective {objective!r}, which gives no probabilities")
        return "logistic" if link == "sigmoid" else link
    return "sigmoid" if link == "logistic" and hasattr(fitted, "fit") else link


def refuse(fitted: Any, what: str) -> NoReturn:
    """Raise a `ValueError` that names the option which cannot be imported."""
    raise ValueError(f"from_trees cannot reproduce {type(fitted).__name__} with {what}.")


def pack(forest: Forest, source: str = "") -> TreeEnsemble:
    """Return a layer of the trees. `source` is the layer's argument of that name."""
    roots, reached, is_leaf = forest.roots(), forest.leaf_order(), forest.joined("left") < 0
    # Splits come first and leaves last. Pruned nodes are never reached, and so are left out.
    leaves, order = reached.leaves, np.concatenate([*reached.levels, reached.leaves])
    renumbered = np.zeros(len(is_leaf), int)
    renumbered[order] = np.arange(len(order))

    vocabularies = forest.categories_by_feature()
    offsets, goes_right = _category_table(forest, vocabularies)
    width = max(map(len, vocabularies.values()), default=0)
    feature = np.where(is_leaf, 0, forest.joined("feature"))
    columns = np.where(forest.joined("missing_left"), feature, forest.num_features + feature)
    for position, categorical in enumerate(vocabularies):
        columns[(offsets > 0) & (feature == categorical)] = 2 * forest.num_features + position
    values = forest.joined("values")[leaves]
    layer = TreeEnsemble(
        num_features=forest.num_features,
        num_trees=len(roots),
        num_nodes=len(order),
        num_leaves=len(leaves),
        depth=len(reached.levels),
        leaf_width=values.shape[1],
        num_outputs=len(forest.baseline),
        link=forest.link,
        categorical_features=list(vocabularies),
        vocabulary_size=width,
        category_table_size=len(goes_right),
        category_rounding=forest.category_rounding,
        category_labels=[
            (feature, list(map(storable_label, labels)))
            for feature, labels in forest.category_labels.items()
        ],
        source=source,
        name="trees",
    )
    layer.leaf_values.assign(values)
    layer.baseline.assign(forest.baseline)
    layer.roots.assign(renumbered[roots])
    layer.successors.assign(renumbered[reached.children[order]].ravel())
    layer.columns.assign(columns[order])
    thresholds = np.where(is_leaf, 0, forest.joined("threshold"))[order]
    layer.thresholds.assign(rounded_down(thresholds, forest.trees[0].ties_left))
    if vocabularies:
        padded = [np.r_[v, np.full(width - len(v), np.nan)] for v in vocabularies.values()]
        layer.vocabularies.assign(np.stack(padded))
        layer.category_offsets.assign(offsets[order])
        layer.category_goes_right.assign(goes_right.astype("int32"))
    return layer


def _category_table(
    forest: Forest, vocabularies: dict[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's offset into a table of the codes that go right, and that table.

    A categorical split has an entry for unknown categories, one for missing ones, and one for each
    known category. Every other node has the offset 0.
    """
    features, missing_left = forest.joined("feature"), forest.joined("missing_left")
    offsets, parts, size = np.zeros(len(features), int), [np.zeros(1, bool)], 1
    for node, (listed, listed_left, unknown_left) in forest.categorical_splits().items():
        known = vocabularies[features[node]]
        goes_right = np.full(2 + len(known), listed_left, bool)
        goes_right[:2] = not unknown_left, not missing_left[node]
        goes_right[2 + known.searchsorted(listed)] = not listed_left
        offsets[node], size = size, size + len(goes_right)
        parts.append(goes_right)
    return offsets, np.concatenate(parts)


def rounded_down(thresholds: np.ndarray, ties_left: bool) -> np.ndarray:
    """Return the greatest float32 that goes left at each threshold."""
    limits = np.finfo("float32")
    bounded = np.clip(thresholds.astype(float), limits.min, limits.max)
    narrow = bounded.astype("float32")
    goes_right = narrow > bounded if ties_left else narrow >= bounded
    narrow[goes_right] = np.nextafter(narrow[goes_right], limits.min)
    # Processors flush subnormal numbers to zero, which would send 0 the wrong way.
    return np.where((narrow < 0) & (narrow > -limits.tiny), -limits.tiny, narrow)
