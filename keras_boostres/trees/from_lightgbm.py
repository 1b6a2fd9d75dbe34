"""Reads LightGBM's estimators, boosters and model files."""

import re
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres import objectives
from keras_boostres.trees.categories import (
    UnplacedLabels,
    is_numeral,
    likeliest_labels,
    storable_label,
)
from keras_boostres.trees.forest import Forest, Tree, constrained, link_for, refuse

_LINKS = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile"], "linear"),
    **dict.fromkeys(["mape", "lambdarank", "rank_xendcg"], "linear"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "exponential"),
    "binary": "logistic",
    "cross_entropy": "sigmoid",
    "multiclass": "softmax",
}
# These are the two lowest bits of a node's `decision_type`. The next two say what is missing.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2
_ZERO = np.float32(1e-35)  # LightGBM reads anything this small as 0.
_LATEST_FORMAT = 4


def load_lightgbm(content: bytes) -> Any:
    """Return the Booster in what `Booster.save_model` wrote."""
    import lightgbm

    text = content.decode("utf-8-sig").replace("\r\n", "\n").strip()
    if (version := int(re.findall(r"version=v(\d+)", text)[0])) > _LATEST_FORMAT:
        raise NotImplementedError(f"has LightGBM's format {version}, which is not supported yet.")
    # The labels of categories come last, so a file that was cut short would lose them unnoticed.
    if not re.search(r"\n(end of parameters|pandas_categorical:.*)$", text):
        raise ValueError("its end is missing")
    # Given the trees' sizes, LightGBM reads in threads, where a fault ends the whole process.
    return lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text) + "\n")


def read_lightgbm(fitted: Any) -> Forest:
    """Return the trees of an estimator or a Booster, up to its best iteration."""
    booster = fitted.booster_ if hasattr(fitted, "fit") else fitted
    text = booster.model_to_string()
    header, *trees = map(_fields, re.split(r"\nTree=\d+", text.split("\nend of trees")[0]))
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS or "sqrt" in options:
        refuse(fitted, f"the objective {' '.join([objective, *options])!r}")

    if not trees:
        refuse(fitted, "no trees")

    names, outputs = booster.feature_name(), int(header["num_tree_per_iteration"])
    factor = outputs / len(trees) if "average_output" in header else 1.0
    factor *= next((float(o.split(":")[1]) for o in options if o.startswith("sigmoid:")), 1.0)
    ranges = header["feature_infos"].split()
    categorical = _categorical_features(ranges, text)
    lists = [list(map(storable_label, labels)) for labels in booster.pandas_categorical or []]
    presumed, unplaced = _category_labels(lists, ranges, categorical)
    return Forest(
        [_tree(fitted, fields, factor) for fields in trees],
        booster.num_feature(),
        np.zeros(outputs),
        link_for(fitted, _LINKS[objective], objective),
        category_rounding="trunc",
        categorical_features=categorical,
        category_labels=presumed,
        unplaced_labels=unplaced,
        feature_names=None if names == [f"Column_{i}" for i in range(len(names))] else names,
        loss=objective,
        objective=_regression_objective(objective, text),
        monotone=constrained(header.get("monotone_constraints", "").split()),
        reads_float64=True,
        predict=getattr(fitted, "predict_proba", fitted.predict),
    )


def _fields(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _regression_objective(name: str, text: str) -> objectives.Objective | None:
    parameters = dict(re.findall(r"\n\[(alpha|tweedie_variance_power): (.+)\]", text))
    power = float(parameters.get("tweedie_variance_power", 1.5))
    match name:
        case "regression":
            return objectives.SquaredError()
        case "huber" | "poisson" | "gamma":
            return objectives.get(name)
        case "regression_l1":
            return objectives.Quantile(0.5)
        case "quantile" if "alpha" in parameters:
            return objectives.Quantile(float(parameters["alpha"]))
        case "tweedie":
            return objectives.Tweedie(power) if power > 1 else objectives.Poisson()
    return None


def _categorical_features(ranges: list[str], text: str) -> list[int]:
    """Return the declared ones. Older files show them only by their lists of values."""
    declared = re.search(r"\[categorical_feature: ([\d,]+)\]", text)
    listed = {i for i, each in enumerate(ranges) if each != "none" and not each.startswith("[")}
    return sorted(listed | set(map(int, declared[1].split(",") if declared else [])))


def _category_labels(
    lists: list[list[Any]], ranges: list[str], categorical: list[int]
) -> tuple[dict[int, list[Any]], list[UnplacedLabels]]:
    """Return `Forest.category_labels` and `Forest.unplaced_labels`.

    LightGBM stores the labels of pandas categories in order, but not their columns. By default
    those are its categorical features. But an ordered category is a numeric feature, and a column
    of plain integers can be declared categorical.
    """
    # A feature's range is "none", "[lowest:highest]", or its categories, among which -1 is NaN.
    seen = [
        [float(value) for value in each.strip("[]").split(":") if value != "-1" or "[" in each]
        if each != "none"
        else []
        for each in ranges
    ]

    def could_hold(column: int, labels: list[Any]) -> bool:
        return all(value.is_integer() and 0 <= value < len(labels) for value in seen[column])

    is_default = len(categorical) == len(lists) and all(map(could_hold, categorical, lists))

    def is_candidate(column: int, labels: list[Any]) -> bool:
        if is_default and column not in categorical:  # Only a full range of codes casts doubt.
            return seen[column] == [0, len(labels) - 1]
        return could_hold(column, labels)

    def evidence(column: int, labels: list[Any]) -> int:
        """Count the signs that a column had these labels."""
        # Text that is sent to the wrong column is an error. Numbers would be misread in silence.
        if any(map(is_numeral, labels)) and labels != list(range(len(labels))):
            return 0
        # `astype("category")` sorts the labels, and makes a categorical feature.
        is_sorted = pd.Index(labels).is_monotonic_increasing
        reaches_last_code = max(seen[column], default=None) == len(labels) - 1
        if column not in categorical:
            return int(reaches_last_code)
        return int(is_sorted) + int(reaches_last_code or is_default)

    unplaced = []
    for labels in lists:
        columns = [column for column in range(len(ranges)) if is_candidate(column, labels)]
        unplaced.append(UnplacedLabels(labels, columns, [evidence(c, labels) for c in columns]))
    if is_default:
        return dict(zip(categorical, lists, strict=True)), unplaced
    return likeliest_labels(unplaced) or {}, unplaced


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
