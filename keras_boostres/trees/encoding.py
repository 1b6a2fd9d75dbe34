"""A table as the float32 features on which imported trees decide as their source does."""

import contextlib
import dataclasses
import functools
import json
import warnings
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import scipy.sparse

from keras_boostres.data.frames import find_columns, has_labels
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees import categories
from keras_boostres.trees.forest import Forest

# Each library rounds a category in its own way, which names it in files of every format.
_LIBRARIES = {"trunc": "LightGBM", "floor": "XGBoost", None: "scikit-learn"}
_RECENTRE = "Subtract one typical value from that column, in training and ever after, and refit."


@dataclasses.dataclass(frozen=True)
class Source:
    """How the fitted trees read a table. A `TreeEnsemble` stores it as JSON.

    Attributes:
        thresholds: (feature, sorted thresholds), if the source compares in float64.

    The others are as in `Forest`, with pairs in place of a dictionary.
    """

    names: list[str] | None = None
    thresholds: list[Any] = dataclasses.field(default_factory=list)
    takes_nan: bool = True
    unplaced_labels: list[Any] | None = None
    unlabelled_categories: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, forest: Forest) -> Self:
        thresholds = forest.thresholds_by_feature() if forest.reads_float64 else {}
        names = forest.feature_names or range(forest.num_features)
        for feature, values in thresholds.items():
            apart = values[1:][np.diff(values) > 1e-12 * np.abs(values[1:]) + 1e-30]
            if len(np.unique(apart.astype("float32"))) < len(apart):
                warnings.warn(
                    f"float32 cannot separate the thresholds of column {names[feature]!r}, so the "
                    f"import is exact only for float32 features. {_RECENTRE}",
                    stacklevel=3,
                )
        return cls(
            forest.feature_names,
            [(feature, values.tolist()) for feature, values in thresholds.items()],
            forest.takes_nan,
            forest.unplaced_labels,
            list(forest.unlabelled_categories.items()),
        )

    def to_json(self) -> str:
        return json.dumps(vars(self))


def encode_rows(trees: TreeEnsemble, x: Any) -> Any:
    """Encode a table or matrix of any kind. Tensors and datasets are returned as given."""
    if hasattr(x, "to_pandas"):  # Arrow and Polars
        x = x.to_pandas()
    if isinstance(x, dict | list | tuple):
        parts = list(x.values()) if isinstance(x, dict) else x
        if len(parts) == 1 and len(getattr(parts[0], "shape", ())) == 2:
            return encode_rows(trees, parts[0])  # Keras's ways of naming the one input
        if any(keras.ops.is_tensor(p) or isinstance(p, keras.KerasTensor) for p in parts[:1]):
            return x
        has_names = isinstance(x, dict) or any(isinstance(row, dict) for row in x[:1])
        x = pd.DataFrame(x) if has_names else np.array(x, object)
    if isinstance(x, pd.Series):
        x = x.to_frame().set_axis([0], axis=1)
    if isinstance(x, np.ndarray) and x.dtype.kind not in "biuf":
        x = pd.DataFrame(x)
        if not has_labels(x) and all(categories.holds_numbers(column) for _, column in x.items()):
            x = x.to_numpy("float64", na_value=np.nan)

    if isinstance(x, pd.DataFrame):
        return _without_unknown_gaps(trees, _encode_table(trees, x))
    if scipy.sparse.issparse(x):
        x = _densified(x, _absent_value(trees))
    if isinstance(x, np.ndarray):
        return _without_unknown_gaps(trees, _encode_matrix(trees, np.asarray(x)))
    if type(x).__name__ == "SparseTensor":
        import tensorflow as tf

        return tf.sparse.to_dense(tf.sparse.reorder(tf.cast(x, "float32")), _absent_value(trees))
    return x


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> Source:
    return Source(**json.loads(source or "{}"))


def _encode_table(trees: TreeEnsemble, table: pd.DataFrame) -> np.ndarray:
    source = _parsed(trees.source)
    if source.names and has_labels(table):
        table = table.set_axis(list(map(str, table.columns)), axis=1)
        table = table[find_columns(source.names, list(table.columns))]
    if table.shape[1] != trees.num_features:
        raise ValueError(f"The trees take {trees.num_features} columns. Received: {list(table)}.")

    labels: dict[int, Any] = dict(trees.category_labels)
    if source.unplaced_labels:
        unplaced = [categories.UnplacedLabels(*each) for each in source.unplaced_labels]
        labels = categories.placed_labels(unplaced, table)
    thresholds, unlabelled = dict(source.thresholds), dict(source.unlabelled_categories)
    features = np.empty(table.shape, "float32")
    for index, (name, column) in enumerate(table.items()):
        if index in labels:
            features[:, index] = categories.codes_by_label(column, labels[index])
        elif index in unlabelled:
            features[:, index] = categories.own_codes(column, unlabelled[index])
        else:
            values = _numbers(column, _LIBRARIES[trees.category_rounding])
            features[:, index] = _narrowed(values, thresholds.get(index, []), name)
    return features


def _numbers(column: pd.Series, library: str) -> np.ndarray:
    """scikit-learn reads the numbers that categories or text spell. The others do not."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy("float64", na_value=np.nan)
    if categories.holds_numbers(column) or library == "scikit-learn":
        with contextlib.suppress(TypeError, ValueError):
            return column.astype(object).where(column.notna(), np.nan).to_numpy("float64")
    raise ValueError(
        f"Column {column.name!r} has the dtype {column.dtype}, and the {library} model records no "
        "categories for it. Prepare that column exactly as it was for `fit`."
    )


def _encode_matrix(trees: TreeEnsemble, x: np.ndarray) -> np.ndarray:
    """Categories are codes already."""
    if x.ndim == 1 == trees.num_features:
        x = x[:, None]
    if x.dtype == "float32" or x.shape[1:] != (trees.num_features,):
        return x  # Keras says what is wrong with its shape
    features = x.astype("float32")
    # LightGBM itself rounds a matrix of integers to float32.
    if x.dtype.kind == "f" or _LIBRARIES[trees.category_rounding] != "LightGBM":
        for index, thresholds in _parsed(trees.source).thresholds:
            features[:, index] = _narrowed(x[:, index], thresholds, index)
    return features


def _absent_value(trees: TreeEnsemble) -> float:
    """What a cell that a sparse matrix does not store means. A stored 0 is always 0."""
    return np.nan if _LIBRARIES[trees.category_rounding] == "XGBoost" else 0.0


def _densified(x: Any, absent: float) -> np.ndarray:
    cells = x.tocoo(copy=True)
    cells.sum_duplicates()
    dense = np.full(x.shape, absent, "float64" if x.dtype == "float64" else "float32")
    dense[cells.row, cells.col] = cells.data
    return dense


def _without_unknown_gaps(trees: TreeEnsemble, features: np.ndarray) -> np.ndarray:
    if not _parsed(trees.source).takes_nan and np.isnan(features).any():
        raise ValueError(
            "The rows hold NaN, which the model that these trees came from refuses. Fill the gaps "
            "as they were filled for `fit`."
        )
    return features


def _narrowed(values: np.ndarray, thresholds: list[float], name: Any) -> np.ndarray:
    """The nearest float32 on the same side of every threshold."""
    narrow, sides = values.astype("float32"), np.searchsorted(thresholds, values)
    crossed = np.searchsorted(thresholds, narrow) - sides
    back = np.nextafter(narrow, np.where(crossed > 0, -np.inf, np.inf).astype("float32"))
    narrow = np.where(crossed == 0, narrow, back)
    if (is_lost := np.searchsorted(thresholds, narrow) != sides).any():
        raise ValueError(
            f"Column {name!r} holds {values[is_lost][0]}, between thresholds that float32 cannot "
            f"separate. {_RECENTRE}"
        )
    return narrow
