"""Compares imported trees with their source, on rows that lie on either side of its splits."""

import sys
import warnings
from typing import Any

import numpy as np

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._conversion.equivalence import TOLERANCE, ConversionError, first_difference
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees.fitted import Forest, refuse
from keras_boostres.trees.packing import rounded_down


def verify(layer: TreeEnsemble, forest: Forest, fitted: Any, batch_sizes: list[int]) -> None:
    """Raise unless `layer` predicts what `fitted` does, in a batch of each size."""
    categories = forest.categories_by_feature()
    for feature, values in categories.items():
        if (values.astype("float32").astype(float) != values).any():
            refuse(fitted, f"categories that float32 cannot hold, in feature {feature}")
    x = _rows_at_splits(forest, categories, max(batch_sizes))
    assert forest.predict is not None
    with warnings.catch_warnings(action="ignore"):  # that a matrix has no column names
        expected = np.reshape(forest.predict(x), (len(x), -1))
    if forest.link == "logistic" and expected.shape[1] == 1:  # a Booster gives the second class
        expected = np.c_[1 - expected, expected]

    # A small prediction can be a sum of large leaves, and carries their rounding.
    rounding = {"prediction": TOLERANCE * np.abs(expected).max()}
    for size in batch_sizes:
        source, result = {"prediction": expected[:size]}, {"prediction": in_chunks(layer, x[:size])}
        if difference := first_difference(source, result, noise=rounding):
            library = type(fitted).__module__.split(".")[0]
            version = getattr(sys.modules.get(library), "__version__", "")
            raise ConversionError(
                f"from_trees cannot reproduce {type(fitted).__name__}, whose trees give "
                f"predictions that differ from its own: {difference}. It changes its trees' "
                f"answer, or {library} {version} stores them in a way that this release does not "
                "know. Keep predicting with the fitted model itself."
            )


def _rows_at_splits(forest: Forest, categories: dict[int, np.ndarray], count: int) -> np.ndarray:
    rng, x = np.random.default_rng(0), np.zeros((count, forest.num_features), "float32")
    for feature, thresholds in forest.thresholds_by_feature().items():
        left = rounded_down(thresholds, forest.trees[0].ties_left)
        values = np.r_[left, np.nextafter(left, np.float32(np.inf))]
        x[:, feature] = rng.choice(np.where(np.abs(values) < 1e-30, 0, values), count)
    x[-1], x[-2] = 0, -np.abs(x[-2]) - 1
    known = {feature: np.arange(len(labels)) for feature, labels in forest.category_labels.items()}
    for feature, values in (categories | known).items():
        x[:, feature] = rng.choice(values, count) if len(values) else np.nan
    return np.where(rng.random(x.shape) < 0.05 * forest.takes_nan, np.float32("nan"), x)
