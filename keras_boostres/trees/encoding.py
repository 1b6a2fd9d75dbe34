"""Turns a table into the float32 features on which imported trees decide as their source does."""

import contextlib
import dataclasses
import functools
import json
import warnings
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import pandas as pd
import scipy.sparse

from keras_boostres._backend import tf
from keras_boostres.layers.leaf_masks import LARGEST
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees import categories
from keras_boostres.trees.forest import LARGEST_THRESHOLD, Forest, rounded_down
from keras_boostres.trees.frames import find_columns, has_labels

# Each library rounds a category in its own way, which identifies it in files of every format.
_LIBRARIES = {"trunc": "LightGBM", "floor": "XGBoost", None: "scikit-learn"}
_RECENTRE = "subtract one typical value from that column, in training and ever after, and refit."


class InseparableValueError(ValueError):
    """A value lies between two float64 thresholds that have no float32 between them."""


@dataclasses.dataclass(frozen=True)
class Source:
    """How the fitted trees read a table. A `TreeEnsemble` stores it as JSON.

    Fields that `Forest` has too mean the same here, with pairs in place of a dictionary.

    Attributes:
        names: `Forest.feature_names`.
        thresholds: Pairs of a feature and its sorted thresholds, if the source reads float64.
        threshold_ranks: Pairs of a feature whose thresholds float32 cannot all separate, and the
            rank of each of its splits' thresholds, tree by tree and from left to right.
        takes_ranks: Whether the layer takes those features as ranks. See `exact_copy`.
        is_file: Whether the trees were read from their library's model file.
    """

    names: list[str] | None = None
    thresholds: list[Any] = dataclasses.field(default_factory=list)
    takes_nan: bool = True
    unplaced_labels: list[Any] | None = None
    unlabelled_categories: list[Any] = dataclasses.field(default_factory=list)
    categorical_features: list[int] = dataclasses.field(default_factory=list)
    class_labels: list[Any] | None = None
    threshold_ranks: list[Any] = dataclasses.field(default_factory=list)
    takes_ranks: bool = False
    is_file: bool = False

    @classmethod
    def of(cls, forest: Forest, *, is_file: bool = False) -> Self:
        thresholds = forest.thresholds_by_feature() if forest.reads_float64 else {}
        return cls(
            names=forest.feature_names,
            thresholds=[(feature, values.tolist()) for feature, values in thresholds.items()],
            takes_nan=forest.takes_nan,
            unplaced_labels=forest.unplaced_labels,
            unlabelled_categories=list(forest.unlabelled_categories.items()),
            categorical_features=forest.categorical_features,
            class_labels=forest.class_labels,
            threshold_ranks=_threshold_ranks(forest, thresholds),
            is_file=is_file,
        )

    def to_json(self) -> str:
        return json.dumps(vars(self))

    def unplaced(self) -> list[categories.UnplacedLabels]:
        return [categories.UnplacedLabels(*each) for each in self.unplaced_labels or []]

    def float32_bins(self) -> dict[int, "Bins"]:
        """Return the bins of each feature that the source reads as float64."""
        ranked = dict(self.threshold_ranks) if self.takes_ranks else {}
        return {f: Bins.of(np.array(values), f in ranked) for f, values in self.thresholds}


class Bins(NamedTuple):
    """The float32 values that stand for the float64 ones between each two thresholds.

    Attributes:
        edges: The sorted thresholds. A value's bin is the number of them that lie below it.
        lowest: The lowest float32 in each bin.
        highest: The highest one. It is below `lowest` if the bin holds no float32.
    """

    edges: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of(cls, edges: np.ndarray, as_ranks: bool = False) -> "Bins":
        if as_ranks:
            ranks = np.arange(len(edges) + 1, dtype="float32")
            return cls(edges, ranks, ranks)
        below, tiny = rounded_down(edges, ties_left=True), np.finfo("float32").tiny
        # Processors flush subnormal numbers to zero.
        above = np.where((below >= 0) & (below < tiny), tiny, np.nextafter(below, np.inf))
        return cls(edges, np.insert(above, 0, -LARGEST), np.append(below, np.float32(LARGEST)))

    def has_empty(self) -> bool:
        return bool((self.lowest > self.highest).any())

    def narrow(self, values: np.ndarray, name: Any) -> np.ndarray:
        """Return the nearest float32 values that lie on the same side of every threshold."""
        bins = np.searchsorted(self.edges, values)
        if (is_lost := self.lowest[bins] > self.highest[bins]).any():
            raise InseparableValueError(
                f"Column {name!r} holds {values[is_lost][0]}, between thresholds that float32 "
                f"cannot separate. Use `predict`, or {_RECENTRE}"
            )
        return np.clip(values, self.lowest[bins], self.highest[bins]).astype("float32")


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[Source, dict[int, Bins]]:
    source = Source(**json.loads(text or "{}"))
    return source, source.float32_bins()


def source_of(trees: TreeEnsemble) -> Source:
    return _parsed(trees.source)[0]


def column_names(trees: TreeEnsemble) -> list[str]:
    """Return the training table's labels, or x0, x1 and so on if it had none."""
    return source_of(trees).names or [f"x{index}" for index in range(trees.num_features)]


def warn_of_inseparable_thresholds(trees: TreeEnsemble) -> None:
    """Name each column that has thresholds which differ, and yet are one float32."""
    for feature, bins in _parsed(trees.source)[1].items():
        apart = bins.edges[1:][np.diff(bins.edges) > 1e-12 * np.abs(bins.edges[1:]) + 1e-30]
        if len(np.unique(apart.astype("float32"))) < len(apart):
            warnings.warn(
                f"float32 cannot separate the thresholds of column {column_names(trees)[feature]!r}"
                ". `predict` and the signature 'serving_columns' are exact all the same. To train "
                f"the model, or to send it float32 features, {_RECENTRE}",
                stacklevel=3,
            )


def class_labels(trees: TreeEnsemble) -> list[Any] | None:
    """Return a classifier's classes, which are 0, 1 and so on if its source knew no others."""
    if not trees.num_classes:
        return None
    return source_of(trees).class_labels or list(range(trees.num_classes))


def feature_columns(trees: TreeEnsemble, table: pd.DataFrame, has_names: bool) -> pd.DataFrame:
    """Return the columns that the trees read: by name if both have names, or else all in order."""
    if (names := source_of(trees).names) and has_names:
        table = table.set_axis(list(map(str, table.columns)), axis=1)
        return table[find_columns(names, list(table.columns))]
    if table.shape[1] != trees.num_features:
        raise ValueError(
            f"Without names to match, the table must have exactly the trees' {trees.num_features} "
            f"columns, in order. Received: {list(table)[:30]}."
        )
    return table


def settled_labels(trees: TreeEnsemble) -> dict[int, list[Any]]:
    """Return the labels of each column that has any, or raise if the model leaves them in doubt."""
    source, names = source_of(trees), column_names(trees)
    # Without names the trees were fitted on a matrix, which holds the codes themselves.
    if source.names and (unlabelled := [names[f] for f, _ in source.unlabelled_categories]):
        raise ValueError(
            f"The XGBoost model does not hold the labels of the categories of {unlabelled} in "
            "full. Give each column's labels, in the order of the training column's "
            f'`cat.categories`, as in `from_trees(..., categories={{"{unlabelled[0]}": ["a", '
            '"b"]})`, or to the command as a JSON file, `--categories FILE`. For a column of plain '
            "integers, give None (null in JSON)."
        )
    if not (unplaced := source.unplaced()):
        return {feature: list(labels) for feature, labels in trees.category_labels}
    if (placed := categories.likeliest_labels(unplaced)) is None:
        candidates = sorted({column for each in unplaced for column in each.columns})
        raise ValueError(
            f"LightGBM stored the labels of {len(unplaced)} pandas categories, such as "
            f"{[each.labels[:3] for each in unplaced[:5]]}, but not their columns, which may be "
            f"among {[names[column] for column in candidates]}. List the columns that had the "
            "dtype `category`, as in `from_trees(..., categories=[...])`, or for the command in a "
            "JSON file, `--categories FILE`."
        )
    return placed


def exact_copy(trees: TreeEnsemble) -> TreeEnsemble:
    """Return trees that are exact for every float64 value, or raise an `InseparableValueError`.

    These are the trees themselves, unless float32 cannot separate some feature's thresholds. The
    copy then compares that feature by its rank among them, which `encode_rows` gives it.
    """
    source, bins = _parsed(trees.source)
    if not (crowded := [feature for feature in bins if bins[feature].has_empty()]):
        return trees
    if not source.threshold_ranks or type(trees) is not TreeEnsemble:
        raise InseparableValueError(
            f"float32 cannot separate the thresholds of {column_names(trees)[crowded[0]]!r}. "
            f"Import the trees anew and do not soften them, or {_RECENTRE}"
        )
    splits, thresholds = trees.leaf_order().splits_in_order(), trees.thresholds.numpy().copy()
    splits = splits[np.abs(thresholds[splits]) < LARGEST_THRESHOLD]
    columns = trees.columns.numpy()[splits]
    for feature, ranks in source.threshold_ranks:
        own = splits[np.isin(columns, [feature, trees.num_features + feature])]
        thresholds[own] = ranks[: len(own)]  # A truncated model keeps its first trees.

    ranked = dataclasses.replace(source, takes_ranks=True).to_json()
    copy = TreeEnsemble.from_config(trees.get_config() | {"source": ranked})
    copy.set_weights(trees.get_weights())
    copy.thresholds.assign(thresholds)
    return copy


def _threshold_ranks(forest: Forest, thresholds: dict[int, np.ndarray]) -> list[Any]:
    """Return `Source.threshold_ranks`."""
    if not (crowded := [f for f, values in thresholds.items() if Bins.of(values).has_empty()]):
        return []
    splits, own = forest.leaf_order().splits_in_order(), forest.joined("threshold")
    splits = splits[np.abs(own[splits]) < LARGEST_THRESHOLD]
    features = forest.joined("feature")[splits]
    return [(f, thresholds[f].searchsorted(own[splits[features == f]]).tolist()) for f in crowded]


def encode_rows(trees: TreeEnsemble, x: Any) -> Any:
    """Encode a table or matrix of any kind. Tensors and datasets are returned as given."""
    if hasattr(x, "to_pandas"):  # Arrow and Polars tables have this.
        x = x.to_pandas()
    if isinstance(x, dict | list | tuple):
        parts = list(x.values()) if isinstance(x, dict) else x
        if len(parts) == 1 and len(getattr(parts[0], "shape", ())) == 2:
            return encode_rows(trees, parts[0])  # Keras also wraps a single input so.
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
    if type(x).__name__ == "SparseTensor":
        return tf.sparse.to_dense(tf.sparse.reorder(tf.cast(x, "float32")), absent_value(trees))
    if scipy.sparse.issparse(x):
        x = _densified(x, absent_value(trees))

    if isinstance(x, pd.DataFrame):
        features = _encode_table(trees, x)
    elif isinstance(x, np.ndarray):
        features = _encode_matrix(trees, np.asarray(x))
    else:
        return x
    if not source_of(trees).takes_nan and np.isnan(features).any():
        raise ValueError(
            "The rows hold NaN, which the model that these trees came from refuses. Fill the gaps "
            "as they were filled for `fit`."
        )
    return features


def _encode_table(trees: TreeEnsemble, table: pd.DataFrame) -> np.ndarray:
    table = feature_columns(trees, table, has_labels(table))
    labels, bins = labels_in(trees, table), _parsed(trees.source)[1]
    features = np.empty(table.shape, "float32")
    for index, (name, column) in enumerate(table.items()):
        if index in labels:
            features[:, index] = categories.codes_by_label(column, labels[index])
        else:
            values = _numbers(column, _LIBRARIES[trees.category_rounding])
            features[:, index] = bins[index].narrow(values, name) if index in bins else values
    return features


def labels_in(trees: TreeEnsemble, table: pd.DataFrame) -> dict[int, list[Any]]:
    """Return each column's labels, where the table's dtypes settle what the model leaves open."""
    if not (unplaced := source_of(trees).unplaced()):
        labels: dict[int, Any] = dict(trees.category_labels)
        for feature, fingerprint in source_of(trees).unlabelled_categories:
            labels[feature] = categories.own_labels(table.iloc[:, feature], fingerprint)
        return {feature: list(each) for feature, each in labels.items() if each is not None}
    placed = categories.likeliest_labels(unplaced) or {}
    others = (column for index, (_, column) in enumerate(table.items()) if index not in placed)
    if placed and all(map(categories.holds_numbers, others)):
        return placed
    return categories.placed_labels(unplaced, table)


def _numbers(column: pd.Series, library: str) -> np.ndarray:
    """Return float64. Only scikit-learn also reads the numbers that categories or text spell."""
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
    """Narrow a matrix to float32. Its categories are codes already."""
    if x.ndim == 1 == trees.num_features:
        x = x[:, None]
    if x.dtype == "float32" or x.shape[1:] != (trees.num_features,):
        return x  # Keras says what is wrong with its shape.
    features = x.astype("float32")
    # LightGBM itself rounds a matrix of integers to float32.
    if x.dtype.kind == "f" or _LIBRARIES[trees.category_rounding] != "LightGBM":
        for index, bins in _parsed(trees.source)[1].items():
            features[:, index] = bins.narrow(x[:, index], index)
    return features


def absent_value(trees: TreeEnsemble) -> float:
    """Return the value of a cell that a sparse matrix does not store."""
    return np.nan if _LIBRARIES[trees.category_rounding] == "XGBoost" else 0.0


def _densified(x: Any, absent: float) -> np.ndarray:
    cells = x.tocoo(copy=True)
    cells.sum_duplicates()
    dense = np.full(x.shape, absent, "float64" if x.dtype == "float64" else "float32")
    dense[cells.row, cells.col] = cells.data
    return dense
