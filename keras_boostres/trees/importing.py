"""Imports fitted trees as a Keras model, and checks that it predicts as they do."""

import sys
import warnings
from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._conversion.equivalence import TOLERANCE, ConversionError, first_difference
from keras_boostres._typing import Rates
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees import from_sklearn
from keras_boostres.trees.encoding import Source, encode_rows
from keras_boostres.trees.forest import Forest, pack, refuse, rounded_down
from keras_boostres.trees.from_lightgbm import read_lightgbm
from keras_boostres.trees.from_xgboost import read_xgboost

_BATCH_SIZE = 2048  # with Keras's 32, its own work would take longer than the trees'
_DENSE_CELLS = 2**26  # the most of a sparse matrix that `predict` fills in at once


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
    forest = read_forest(fitted)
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
    forest = read_forest(fitted)
    verify(pack(forest), forest, fitted, batch_sizes=[64])
    return forest


def read_forest(fitted: Any) -> Forest:
    """Return the trees of a fitted model, without checking them."""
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


@keras.saving.register_keras_serializable(package="keras_boostres")
class ImportedTrees(keras.Model):
    """A functional model of one `TreeEnsemble`.

    Keras would take a table's columns in order, round float64 across thresholds, and fill a
    sparse matrix with zeros. This model passes its rows through `encode` first.
    """

    @classmethod
    def of(cls, trees: TreeEnsemble) -> "ImportedTrees":
        features = keras.Input((trees.num_features,), dtype="float32", name="features")
        return cls(features, trees(features), name="imported_trees")

    def encode(self, x: Any) -> Any:
        return encode_rows(self.layers[1], x)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.encode(inputs), *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(held_out := kwargs.get("validation_data"), tuple | list):
            kwargs["validation_data"] = (self.encode(held_out[0]), *held_out[1:])
        return super().fit(self.encode(x), *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self.encode(x), *args, **kwargs)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if scipy.sparse.issparse(x) and x.shape[0] > (step := max(_DENSE_CELLS // x.shape[1], 1)):
            rows = x.tocsr()
            blocks = (rows[start : start + step] for start in range(0, x.shape[0], step))
            return np.concatenate([self.predict(b, batch_size, *args, **kwargs) for b in blocks])
        x = self.encode(x)
        if batch_size is None and isinstance(x, np.ndarray):
            batch_size = _BATCH_SIZE
        return super().predict(x, batch_size, *args, **kwargs)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self.encode(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self.encode(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self.encode(x))

    def count_stages(self) -> int:
        return self.layers[1].count_stages()

    def truncated(self, stages: int) -> "ImportedTrees":
        return self.of(self.layers[1].truncated(stages))

    def stage_rates(self) -> Rates:
        return []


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
