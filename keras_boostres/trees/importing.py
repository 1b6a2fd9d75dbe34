"""Fitted trees as a Keras model."""

from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees import from_sklearn
from keras_boostres.trees.fitted import Forest
from keras_boostres.trees.from_lightgbm import read_lightgbm
from keras_boostres.trees.from_xgboost import read_xgboost
from keras_boostres.trees.packing import pack


def from_trees(fitted: Any) -> keras.Model:
    """A Keras model that predicts, for float32 features, what the fitted trees predict.

    A classifier gives `(rows, classes)` probabilities, and any other model `(rows, outputs)`.
    Its leaves train as they are; `kb.trees.soften` lets its thresholds train too. Features that
    were pandas categories take their codes, which `kb.trees.encode` looks up.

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
    return model_of(pack(read_forest(fitted)))


def encode(model: keras.Model, table: pd.DataFrame) -> np.ndarray:
    """The float32 features that an imported model takes, from a table like its training table.

    Columns are taken in order. Categories become their training codes; unseen ones become NaN.
    """
    trees = ensemble_of(model)
    if table.shape[1] != trees.num_features:
        raise ValueError(f"The trees take {trees.num_features} columns. Received: {list(table)}.")
    return encode_columns(table, dict(trees.category_labels))


def encode_columns(table: pd.DataFrame, labels: dict[int, Any]) -> np.ndarray:
    features = np.empty(table.shape, "float32")
    for index, (name, column) in enumerate(table.items()):
        if index in labels:
            codes = pd.Index(labels[index]).get_indexer(column)
            features[:, index] = np.where(codes < 0, np.nan, codes)
        elif pd.api.types.is_numeric_dtype(column):
            features[:, index] = column.to_numpy("float32", na_value=np.nan)
        else:
            raise ValueError(
                f"The fitted model recorded no categories for {name!r}. Pass that column as the "
                "numbers, or the category codes, that it had in training."
            )
    return features


def read_forest(fitted: Any) -> Forest:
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


def model_of(trees: TreeEnsemble) -> keras.Model:
    features = keras.Input((trees.num_features,), dtype="float32", name="features")
    return keras.Model(features, trees(features), name="imported_trees")


def ensemble_of(model: keras.Model) -> TreeEnsemble:
    layers = getattr(model, "layers", [])
    if len(layers) != 2 or not isinstance(layers[1], TreeEnsemble):
        raise ValueError(f"Expected a model from `kb.from_trees`. Received: {model!r}.")
    return layers[1]
