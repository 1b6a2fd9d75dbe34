"""A table as the float32 features on which imported trees decide as their source does."""

import json
import warnings
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres._utils.labels import find_columns, has_labels
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees.fitted import Forest


def describe_source(forest: Forest) -> str:
    """The names of its columns, and any thresholds that are finer than float32."""
    thresholds = forest.thresholds_by_feature() if forest.reads_float64 else {}
    names = forest.feature_names or range(forest.num_features)
    for feature, values in thresholds.items():
        apart = values[1:][np.diff(values) > 1e-12 * np.abs(values[1:]) + 1e-30]
        if len(np.unique(apart.astype("float32"))) < len(apart):
            warnings.warn(
                f"float32 cannot separate the thresholds of column {names[feature]!r}, so the "
                "import is exact only for float32 features. Fit the trees on that column less its "
                "median.",
                stacklevel=3,
            )
    exact = [(feature, values.tolist()) for feature, values in thresholds.items()]
    return json.dumps({"names": forest.feature_names, "thresholds": exact})


def encode_table(trees: TreeEnsemble, table: pd.DataFrame) -> np.ndarray:
    source = json.loads(trees.source or "{}")
    if source.get("names") and has_labels(table):
        table = table.set_axis(list(map(str, table.columns)), axis=1)
        table = table[find_columns(source["names"], list(table.columns))]
    if table.shape[1] != trees.num_features:
        raise ValueError(f"The trees take {trees.num_features} columns. Received: {list(table)}.")

    labels, thresholds = dict(trees.category_labels), dict(source.get("thresholds", []))
    features = np.empty(table.shape, "float32")
    for index, (name, column) in enumerate(table.items()):
        if index in labels:
            features[:, index] = _codes(column, labels[index])
        elif pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy("float64", na_value=np.nan)
            features[:, index] = _narrowed(values, thresholds.get(index, []), name)
        else:
            raise ValueError(
                f"The fitted model recorded no categories for {name!r}. Pass that column as the "
                "numbers, or the category codes, that it had in training."
            )
    return features


def encode_matrix(trees: TreeEnsemble, x: np.ndarray) -> np.ndarray:
    """Categories are codes already."""
    features = x.astype("float32")
    for index, thresholds in json.loads(trees.source or "{}").get("thresholds", []):
        features[:, index] = _narrowed(x[:, index], thresholds, index)
    return features


def _codes(column: pd.Series, labels: Any) -> np.ndarray:
    values = column.astype(object)
    codes = pd.Index(labels, dtype=object).get_indexer(values)
    spelt = {_as_text(label): code for code, label in enumerate(labels)}
    is_unseen = (codes < 0) & values.notna().to_numpy()  # or only of another dtype
    codes[is_unseen] = [spelt.get(_as_text(value), -1) for value in values[is_unseen]]
    if (unseen := np.count_nonzero(is_unseen & (codes < 0))) > max(len(codes) / 2, 2):
        warnings.warn(
            f"{unseen / len(codes):.0%} of column {column.name!r} is not among the trees' "
            "categories, and counts as missing.",
            stacklevel=2,
        )
    return np.where(codes < 0, np.nan, codes)


def _as_text(value: Any) -> str:
    return str(value).strip().removesuffix(".0")


def _narrowed(values: np.ndarray, thresholds: list[float], name: Any) -> np.ndarray:
    """The nearest float32 on the same side of every threshold."""
    narrow, sides = values.astype("float32"), np.searchsorted(thresholds, values)
    crossed = np.searchsorted(thresholds, narrow) - sides
    back = np.nextafter(narrow, np.where(crossed > 0, -np.inf, np.inf).astype("float32"))
    narrow = np.where(crossed == 0, narrow, back)
    if (is_lost := np.searchsorted(thresholds, narrow) != sides).any():
        raise ValueError(
            f"Column {name!r} holds {values[is_lost][0]}, between thresholds that float32 cannot "
            "separate. Fit the trees on that column less its median."
        )
    return narrow
