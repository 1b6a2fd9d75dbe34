"""Imports fitted trees as a Keras model, and checks that it predicts as they do."""

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_boostres._backend.ops import portable_ops
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._io.files import local_copy
from keras_boostres._typing import PathLike, Rates
from keras_boostres.graphs.equivalence import TOLERANCE, ConversionError, first_difference
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees import encoding, from_sklearn
from keras_boostres.trees.categories import fits_fingerprint, likeliest_labels, storable_label
from keras_boostres.trees.forest import Forest, pack, refuse, rounded_down
from keras_boostres.trees.frames import find_column
from keras_boostres.trees.from_lightgbm import load_lightgbm, read_lightgbm
from keras_boostres.trees.from_xgboost import load_xgboost, read_xgboost

Categories = Mapping[str, Sequence[Any] | None] | Sequence[str]

_BATCH_SIZE = 2048  # With Keras's 32, its own work would take longer than the trees'.
_DENSE_CELLS = 2**26  # `predict` fills in at most so much of a sparse matrix at once.
# A model file is known by how it begins, after any byte order mark.
_FILE_STARTS = {
    "LightGBM": rb"(\xef\xbb\xbf)?tree\r?\nversion=",
    "XGBoost": rb'(\xef\xbb\xbf)?\s*\{(\s*"|L.{8})learner',
}


def from_trees(fitted: Any, *, categories: Categories | None = None) -> keras.Model:
    """Import fitted trees as a Keras model, and check that it predicts what they predict.

    The model takes a table or a matrix, and reads it as `kb.trees.encode` does. A classifier gives
    `(rows, classes)` probabilities, and any other model `(rows, outputs)`. Its leaves can be
    trained, and after `kb.trees.soften` its thresholds too. Its export takes raw, named columns.
    The source's monotone constraints hold through any training.

    Args:
        fitted: scikit-learn's decision tree, random forest, extra trees, gradient boosting or
            histogram gradient boosting; an estimator or Booster of LightGBM or XGBoost; or the
            path of a file that their `save_model` wrote (.txt; .json or .ubj), which needs that
            library to be installed.
        categories: What the model does not record about its categories. A dictionary gives a
            column's labels in the order of their codes, or None if the column holds the codes
            themselves. For LightGBM, a list may name the columns that were pandas categories.

    Raises:
        ValueError: For anything that cannot be reproduced exactly, which it names.

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> fitted = DecisionTreeRegressor().fit([[0], [1]], [3, 5])
        >>> kb.from_trees(fitted).predict(np.array([[0.2], [0.7]]), verbose=0).ravel()
        array([3., 5.], dtype=float32)
    """
    _, trees = import_trees(fitted, categories)
    encoding.warn_of_inseparable_thresholds(trees)
    return ImportedTrees.of(trees)


def encode(model: keras.Model, table: Any) -> np.ndarray:
    """Return the float32 features that an imported model takes, from a table like its own.

    Columns are matched by label if both tables have labels. Categories become their training
    codes, and unseen ones NaN. A float64 value stays on its side of every threshold, or is refused.

    Args:
        model: A model from `kb.from_trees` or `kb.trees.soften`.
        table: A pandas, Polars or Arrow table, or a dictionary of columns. A dense or sparse matrix
            holds categories as their codes. A cell that a sparse one omits is NaN for XGBoost, and
            0 for the other libraries.

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> fitted = DecisionTreeRegressor().fit([[0], [1]], [3, 5])
        >>> model = kb.from_trees(fitted, categories={"x0": ["red", "blue"]})
        >>> kb.trees.encode(model, {"colour": ["blue", "green"]}).ravel()
        array([ 1., nan], dtype=float32)
    """
    return encoding.encode_rows(ensemble_of(model), table)


def ensemble_of(model: keras.Model) -> TreeEnsemble:
    """Return the one layer of an imported model."""
    layers = getattr(model, "layers", [])
    if len(layers) != 2 or not isinstance(layers[1], TreeEnsemble):
        raise ValueError(f"Expected a model from `kb.from_trees`. Received: {model!r}.")
    return layers[1]


def import_trees(fitted: Any, categories: Categories | None = None) -> tuple[Forest, TreeEnsemble]:
    """Return the trees of what `from_trees` takes, and the checked layer that it makes of them."""
    forest = read_forest(fitted, categories)
    source = encoding.Source.of(forest, is_file=isinstance(fitted, str | os.PathLike))
    trees = pack(forest, source.to_json()).with_monotone(forest.monotone)
    _verify(trees, forest, fitted, batch_sizes=[512, 1])
    return forest, trees


def checked_forest(fitted: Any) -> Forest:
    """Return `read_forest(fitted)`, once its import has been shown to predict as `fitted` does."""
    forest = read_forest(fitted)
    _verify(pack(forest), forest, fitted, batch_sizes=[64])
    return forest


def read_forest(fitted: Any, categories: Categories | None = None) -> Forest:
    """Return the trees of what `from_trees` takes, or a copy of a `Forest`, without a check."""
    libraries = {kind.__module__.split(".")[0] for kind in type(fitted).__mro__}
    if isinstance(fitted, Forest):
        forest = copy.deepcopy(fitted)
    elif isinstance(fitted, str | os.PathLike):
        forest = _read_file(fitted)
    elif "lightgbm" in libraries:
        forest = read_lightgbm(fitted)
    elif "xgboost" in libraries:
        forest = read_xgboost(fitted)
    elif isinstance(fitted, from_sklearn.AVERAGED + from_sklearn.BOOSTED + from_sklearn.HISTOGRAM):
        forest = from_sklearn.read_sklearn(fitted)
    else:
        raise ValueError(
            f"{type(fitted).__name__} is not supported. from_trees takes scikit-learn's decision "
            "trees, random forests, extra trees and gradient boosting, or a LightGBM or XGBoost "
            "model or its file."
        )
    if hasattr(fitted, "classes_"):
        forest.class_labels = list(map(storable_label, fitted.classes_))
    if forest.link == "softmax":  # Its probabilities are not monotone, though its scores are.
        forest.monotone = {}
    if categories is not None:
        _add_categories(forest, categories)
    return forest


def _read_file(path: PathLike) -> Forest:
    with local_copy(path) as file:
        content = file.read_bytes() if file.is_file() else b""
    library = next((name for name, start in _FILE_STARTS.items() if re.match(start, content)), None)
    if not library:
        raise ValueError(
            f"{path} is not supported: it is not a model file of LightGBM (.txt) or XGBoost "
            "(.json, .ubj), as their `save_model` writes. For a pickle, an older binary file or a "
            "dump, load the model with its own library and call `save_model`. The models of other "
            "libraries, such as CatBoost and YDF, cannot be imported. Ours end in .keras."
        )
    try:
        booster = load_lightgbm(content) if library == "LightGBM" else load_xgboost(content)
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs {library}. Install it with `pip install {library.lower()}`."
        ) from error
    except NotImplementedError as error:
        raise ValueError(f"{path} {error}") from None
    except Exception as error:  # The libraries' errors share no base class.
        reason = re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("\n")[0])[:200]
        raise ValueError(f"{path} is a damaged {library} model: {reason}") from error
    return read_lightgbm(booster) if library == "LightGBM" else read_xgboost(booster, is_file=True)


def _add_categories(forest: Forest, categories: Categories) -> None:
    """Complete the forest's labels with the `categories` argument of `from_trees`."""
    names = forest.feature_names or [f"x{index}" for index in range(forest.num_features)]
    unplaced = forest.unplaced_labels or []
    columns = [categories] if isinstance(categories, str) else list(categories)
    features = [names.index(find_column(str(name), names)) for name in columns]
    if isinstance(categories, Mapping):
        lists = map(_checked_labels, columns, categories.values())
        given = dict(zip(features, lists, strict=True))
    elif len(set(features)) == len(unplaced):
        given = {f: each.labels for f, each in zip(sorted(set(features)), unplaced, strict=True)}
    else:
        raise ValueError(
            f"The model has {len(unplaced)} lists of labels whose columns are unknown, so "
            f"`categories` must list as many columns, or be a dictionary. Received: {columns}."
        )

    stored = likeliest_labels(unplaced, given) if unplaced else forest.category_labels
    if stored is None:
        raise ValueError(
            "`categories` does not settle whose labels LightGBM stored. Give exactly these lists "
            f"to their columns: {[each.labels[:9] for each in unplaced]}."
        )
    split_on = forest.categories_by_feature()
    for feature, labels in given.items():
        fingerprint = forest.unlabelled_categories.pop(feature, None)
        if stored.get(feature, labels) != labels or not fits_fingerprint(labels or [], fingerprint):
            raise ValueError(
                f"The model stores other labels for {names[feature]!r} than `categories` gives. "
                "Give those of the training column, in the order of its `cat.categories`."
            )
        code = int(split_on.get(feature, np.zeros(0)).max(initial=0))
        if labels and code >= len(labels):
            raise ValueError(
                f"The trees know the code {code} in {names[feature]!r}, and `categories` gives "
                f"only {len(labels)} labels for it."
            )
    forest.category_labels = stored | {f: labels for f, labels in given.items() if labels}
    forest.unplaced_labels = None


def _checked_labels(column: str, labels: Any) -> list[Any] | None:
    if labels is None:
        return None
    is_list = np.iterable(labels) and not isinstance(labels, str | set | Mapping)
    stored = list(map(storable_label, labels)) if is_list else []
    if not stored or len(set(stored)) < len(stored):
        raise ValueError(
            f"`categories` must give {column!r} a list of different labels. Received: {labels!r}."
        )
    return stored


@keras.saving.register_keras_serializable(package="keras_boostres")
class ImportedTrees(keras.Model):
    """The model that `kb.from_trees` returns, which is one `TreeEnsemble`.

    Keras would take a table's columns in order, round float64 across thresholds, and fill a
    sparse matrix with zeros. This model passes its rows through `encode` first.
    """

    @classmethod
    def of(cls, trees: TreeEnsemble) -> "ImportedTrees":
        features = keras.Input((trees.num_features,), dtype="float32", name="features")
        return cls(features, trees(features), name="imported_trees")

    def encode(self, x: Any) -> Any:
        return encoding.encode_rows(self.layers[1], x)

    def as_inputs(self, x: Any) -> np.ndarray:
        """Return a table or a matrix as the features that the trees take."""
        return np.asarray(self.encode(x), "float32")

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
        try:
            x = self.encode(x)
        except encoding.InseparableValueError:
            exact = self.of(encoding.exact_copy(self.layers[1]))
            return exact.predict(x, batch_size, *args, **kwargs)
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

    def export(
        self, filepath: PathLike, format: str = "tf_saved_model", *args: Any, **kwargs: Any
    ) -> Any:
        with contextlib.nullcontext() if format == "tf_saved_model" else portable_ops():
            return super().export(filepath, format, *args, **kwargs)

    def more_signatures(
        self, class_names: Sequence[Any] | None
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the signature "serving_columns" and its schema, which `kb.export` adds."""
        from keras_boostres.trees.serving_columns import TreeColumns  # It needs TensorFlow.

        try:
            columns = TreeColumns(self.layers[1], class_names)
        except ValueError as error:
            if encoding.source_of(self.layers[1]).is_file:
                raise
            # Whoever has the model in Python can still send it the matrix from `kb.trees.encode`.
            warnings.warn(f"The export has no signature 'serving_columns'. {error}", stacklevel=4)
            return {}, {}
        return {"serving_columns": columns.signature()}, {"columns.json": columns.schema()}


def _verify(layer: TreeEnsemble, forest: Forest, fitted: Any, batch_sizes: list[int]) -> None:
    """Raise unless `layer` predicts what `fitted` does, in a batch of each size."""
    categories = forest.categories_by_feature()
    for feature, values in categories.items():
        if (values.astype("float32").astype(float) != values).any():
            refuse(fitted, f"categories that float32 cannot hold, in feature {feature}")
    x = _rows_at_splits(forest, categories, max(batch_sizes))
    assert forest.predict is not None
    with warnings.catch_warnings(action="ignore"):  # It warns that a matrix has no column names.
        expected = np.reshape(forest.predict(x), (len(x), -1))
    if forest.link == "logistic" and expected.shape[1] == 1:  # A Booster gives only class 1.
        expected = np.c_[1 - expected, expected]

    # A small prediction can be a sum of large leaves, and carries their rounding.
    rounding = {"prediction": TOLERANCE * np.abs(expected).max()}
    for size in batch_sizes:
        source, result = {"prediction": expected[:size]}, {"prediction": in_chunks(layer, x[:size])}
        if difference := first_difference(source, result, noise=rounding):
            name = fitted if isinstance(fitted, str | os.PathLike) else type(fitted).__name__
            raise ConversionError(
                f"from_trees cannot reproduce {name}, whose trees give predictions that differ "
                f"from its own: {difference}. It changes its trees' answer, or this version of its "
                "library stores them in a way that is not known here. Keep predicting with the "
                "fitted model itself."
            )


def _rows_at_splits(forest: Forest, categories: dict[int, np.ndarray], count: int) -> np.ndarray:
    """Return rows that lie on, or one float32 above, the thresholds, with some values missing."""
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
