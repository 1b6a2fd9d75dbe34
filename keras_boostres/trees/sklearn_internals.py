"""Every private name of scikit-learn that this package relies on. Each has a test that names it."""

from typing import Any

import numpy as np


def boosting_baseline(fitted: Any) -> np.ndarray:
    """The constant scores that a GradientBoosting estimator starts from."""
    return fitted._raw_predict_init(np.zeros((1, fitted.n_features_in_), "float32"))[0]


def histogram_baseline(fitted: Any) -> np.ndarray:
    return fitted._baseline_prediction.ravel()


def histogram_categories(fitted: Any) -> list[np.ndarray]:
    """The sorted values of each categorical column."""
    return fitted._preprocessor.named_transformers_["encoder"].categories_


def histogram_trees(fitted: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each tree's records of nodes, and its bitsets of the categories that go left."""
    return [(tree.nodes, tree.raw_left_cat_bitsets) for turn in fitted._predictors for tree in turn]
