"""Compares imported trees with their source, on rows that lie on either side of its splits."""

import sys
from typing import Any

import numpy as np

from keras_boostres._utils.eager import in_chunks
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees.fitted import Forest, refuse
from keras_boostres.trees.packing import rounded_down

_TOLERANCE = 1e-4  # of the largest prediction; float32 sums of thousands of trees stay below it


def verify(layer: TreeEnsemble, forest: Forest, fitted: Any, rows: int) -> None:
    categories = forest.categories_by_feature()
    for feature, values in categories.items():
        if (values.astype("float32").astype(float) != values).any():
            refuse(fitted, f"categories that float32 cannot hold, in feature {feature}")
    x = _rows_at_splits(forest, categories, rows)
    assert forest.predict is not None
    expected = np.reshape(forest.predict(x), (len(x), -1))
    actual = in_chunks(layer, x)
    if forest.link == "logistic":  # some sources give the second class alone
        actual, expected = actual[:, -1:], expected[:, -1:]

    name = type(fitted).__module__.split(".")[0]
    version = getattr(sys.modules.get(name), "__version__", "")
    cause = f"{name} {version} stores or uses them in a way that this release does not know"
    if actual.shape != expected.shape:
        refuse(
            fitted, f"{expected.shape[1]} outputs where its trees have {actual.shape[1]}: {cause}"
        )
    difference = np.abs(actual - expected).max()
    if not difference <= _TOLERANCE * np.abs(expected).max():
        refuse(fitted, f"predictions that differ from its trees' by {difference:.3g}: {cause}")


def _rows_at_splits(forest: Forest, categories: dict[int, np.ndarray], count: int) -> np.ndarray:
    rng, x = np.random.default_rng(0), np.zeros((count, forest.num_features), "float32")
    for feature, thresholds in forest.thresholds_by_feature().items():
        left = rounded_down(thresholds, forest.trees[0].ties_left)
        values = np.r_[left, np.nextafter(left, np.float32(np.inf))]
        x[:, feature] = rng.choice(np.where(np.abs(values) < 1e-30, 0, values), count)
    known = {feature: np.arange(len(labels)) for feature, labels in forest.category_labels.items()}
    for feature, values in (categories | known).items():
        x[:, feature] = rng.choice(values, count) if len(values) else np.nan
    return np.where(rng.random(x.shape) < 0.05 * forest.takes_nan, np.float32("nan"), x)
