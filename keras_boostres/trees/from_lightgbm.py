"""LightGBM's boosters."""

import re
from typing import Any

import numpy as np

from keras_boostres.trees.categories import UnplacedLabels, storable_label
from keras_boostres.trees.forest import Forest, Tree, link_for, refuse

_LINKS = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile"], "linear"),
    **dict.fromkeys(["mape", "lambdarank", "rank_xendcg"], "linear"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "exponential"),
    "binary": "logistic",
    "cross_entropy": "sigmoid",
    "multiclass": "softmax",
}
# Bits of a node's `decision_type`; the next two say what counts as missing.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2
_ZERO = np.float32(1e-35)  # LightGBM reads anything this small as 0


def read_lightgbm(fitted: Any) -> Forest:
    booster = fitted.booster_ if hasattr(fitted, "fit") else fitted
    text = booster.model_to_string()  # up to the best iteration, as `predict` is
    header, *trees = map(_fields, re.split(r"\nTree=\d+", text.split("\nend of trees")[0]))
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS or "sqrt" in options:
        refuse(fitted, f"the objective {' '.join([objective, *options])!r}")

    names, outputs = booster.feature_name(), int(header["num_tree_per_iteration"])
    factor = outputs / len(trees) if "average_output" in header else 1.0
    factor *= next((float(o.split(":")[1]) for o in options if o.startswith("sigmoid:")), 1.0)
    presumed, unplaced = _category_labels(booster, header["feature_infos"].split(), text)
    return Forest(
        [_tree(fitted, fields, factor) for fields in trees],
        booster.num_feature(),
        np.zeros(outputs),
        link_for(fitted, _LINKS[objective], objective),
        category_rounding="trunc",
        category_labels=presumed,
        unplaced_labels=unplaced,
        feature_names=None if names == [f"Column_{i}" for i in range(len(names))] else names,
        reads_float64=True,
        predict=getattr(fitted, "predict_proba", fitted.predict),
    )


def _fields(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.splitlines())}


def _category_labels(
    booster: Any, ranges: list[str], text: str
) -> tuple[dict[int, list[Any]], list[UnplacedLabels]]:
    """LightGBM stores the labels of pandas categories in order, but not their columns.

    By default those are its categorical features. But an ordered category is a numeric feature,
    and a column of integers can be named as a categorical one.
    """
    lists = [list(map(storable_label, labels)) for labels in booster.pandas_categorical or []]
    match = re.search(r"\[categorical_feature: ([\d,]+)\]", text)
    categorical = sorted(map(int, match[1].split(","))) if match else []
    # A feature's range is "none", "[lowest:highest]", or its categories, led by -1.
    seen = [
        [float(value) for value in re.findall(r"[^\[\]:]+", each.removeprefix("-1:"))]
        if each != "none"
        else []
        for each in ranges
    ]

    def could_hold(column: int, labels: list[Any]) -> bool:
        return all(value.is_integer() and 0 <= value < len(labels) for value in seen[column])

    is_default = len(categorical) == len(lists) and all(map(could_hold, categorical, lists))

    def is_candidate(column: int, labels: list[Any]) -> bool:
        if is_default and column not in categorical:  # only a full range of codes casts doubt on it
            return seen[column] == [0, len(labels) - 1]
        return could_hold(column, labels)

    unplaced = [
        UnplacedLabels(labels, [c for c in range(len(ranges)) if is_candidate(c, labels)])
        for labels in lists
    ]
    return dict(zip(categorical, lists, strict=True)) if is_default else {}, unplaced


def _tree(fitted: Any, fields: dict[str, str], factor: float) -> Tree:
    def array(name: str, dtype: Any = int) -> np.ndarray:
        return np.array(fields[name].split(), dtype)

    kind, threshold = array("decision_type"), array("threshold", float)
    leaves = array("leaf_value", float)
    if fields.get("is_linear") == "1":
        refuse(fitted, "linear_tree=True")
    if (kind >> 2 == _ZERO_IS_MISSING).any():
        refuse(fitted, "zero_as_missing=True")

    def with_leaves(values: np.ndarray, filler: float) -> np.ndarray:
        return np.concatenate([values, np.full(len(leaves), filler, values.dtype)])

    def children(name: str) -> np.ndarray:
        child = array(name)
        return with_leaves(np.where(child < 0, len(kind) + ~child, child), -1)

    # Where a feature had no missing values in training, NaN is read as 0.
    missing_left = np.where(kind >> 2 == _NAN_IS_MISSING, kind & _DEFAULT_LEFT > 0, threshold >= 0)
    below_zero = np.nextafter(-_ZERO, np.float32(-1))
    tree = Tree(
        children("left_child"),
        children("right_child"),
        with_leaves(array("split_feature"), 0),
        with_leaves(np.where(threshold == -float(_ZERO), below_zero, threshold), 0),
        with_leaves(missing_left & (kind & _CATEGORICAL == 0), False),
        factor * np.concatenate([np.zeros(len(kind)), leaves])[:, None],
    )
    if int(fields["num_cat"]):
        bitsets = np.split(array("cat_threshold", "uint32"), array("cat_boundaries")[1:])
        for node in np.flatnonzero(kind & _CATEGORICAL).tolist():
            bits = np.unpackbits(bitsets[int(threshold[node])].view("uint8"), bitorder="little")
            tree.categorical[node] = (np.flatnonzero(bits), True, False)
    return tree
