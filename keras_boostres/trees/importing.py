"""Fitted trees as a Keras model."""

from typing import Any

import keras
import numpy as np

from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees import from_sklearn
from keras_boostres.trees.encoding import Source, encode_rows
from keras_boostres.trees.fitted import Forest
from keras_boostres.trees.from_lightgbm import read_lightgbm
from keras_boostres.trees.from_xgboost import read_xgboost
from keras_boostres.trees.imported_trees import ImportedTrees
from keras_boostres.trees.packing import pack
from keras_boostres.trees.verification import verify


def from_trees(fitted: Any) -> keras.Model:
    """A Keras model that predicts what the fitted trees predict, which it checks on their splits.

    A classifier gives `(rows, classes)` probabilities, and any other model `(rows, outputs)`.
    Its leaves train as they are; `kb.trees.soften` lets its thresholds train too. It takes a
    matrix or a table, and reads it as `kb.trees.encode` does.

    Args:
        fitted: scikit-learn's decision tree, random forest, extra trees, gradient boosting or
            histogram gradient boosting; or an estimator or Booster of LightGBM or XGBoost.

    Raises:
        ValueError: For anything that cannot be reproduced exactly, which it names.

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> fitted = DecisionTreeRegressor().fit([[0], [1]], [3, 5])
        >>> kb.from_trees(fitted).predict(np.array([[0.2], [0.7]]), verbose=0).ravel()
        array([3., 5.], dtype=float32)
    """
    forest = _read_forest(fitted)
    trees = pack(forest, Source.of(forest).to_json())
    verify(trees, forest, fitted, batch_sizes=[512, 1])
    return ImportedTrees.of(trees)


def encode(model: keras.Model, table: Any) -> np.ndarray:
    """The float32 features that an imported model takes, from a table like its training table.

    Columns are matched by label if both tables have labels. Categories become their training
    codes, and unseen ones NaN. A float64 value stays on its side of every threshold, or is refused.

    Args:
        model: From `kb.from_trees` or `kb.trees.soften`.
        table: A pandas, Polars or Arrow table, or a dictionary of columns. A dense or sparse matrix
            holds categories as their codes; what a sparse one omits is NaN for XGBoost, else 0.
    """
    return encode_rows(ensemble_of(model), table)


def checked_forest(fitted: Any) -> Forest:
    """The trees, once their import has been shown to predict what `fitted` does."""
    forest = _read_forest(fitted)
    verify(pack(forest), forest, fitted, batch_sizes=[64])
    return forest


def _read_forest(fitted: Any) -> Forest:
    libraries = {kind.__module__.split(".")[0] for kind in type(fitted).__mro__}
    if "lightgbm" in libraries:
        return read_lightgbm(fitted)
    if "xgboost" in libraries:
        return read_xgboost(fitted)
    if isinstance(fitted, from_sklearn.AVERAGED + from_sklearn.BOOSTED + from_sklearn.HISTOGRAM):
        return from_sklearn.read_sklearn(fitted)
    raise ValueError(
        "from_trees takes scikit-learn's decision trees, random forests, extra trees and gradient "
        f"boosting, or a LightGBM or XGBoost model. Received: {type(fitted).__name__}."
    )


def ensemble_of(model: keras.Model) -> TreeEnsemble:
    layers = getattr(model, "layers", [])
    if len(layers) != 2 or not isinstance(layers[1], TreeEnsemble):
        raise ValueError(f"Expected a model from `kb.from_trees`. Received: {model!r}.")
    return layers[1]
