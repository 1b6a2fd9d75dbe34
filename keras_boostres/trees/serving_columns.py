"""The signature "serving_columns", which gives imported trees raw, named columns."""

import functools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from keras_boostres._backend.prediction import ROWS_AT_ONCE, in_chunks, served
from keras_boostres.graphs.equivalence import Batch, Reference, Rows, first_difference
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.serving.writers import Signature, class_outputs, input_keys, label_table
from keras_boostres.trees import encoding
from keras_boostres.trees.categories import RESPELLINGS, codes_of_texts
from keras_boostres.trees.forest import LARGEST_THRESHOLD

_TOLERANCE, _CHECKED_ROWS = 1e-5, 128
_CODE = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan"
_WORDS_AS_CODES = [("^true$", "1"), ("^false$", "0"), ("^$", "nan")]


class TreeColumns:
    """Reads a request's columns in a graph, as `kb.trees.encode` reads a table in Python.

    A column of numbers is float64. One of categories is text, which is either a label or, if the
    trees were fitted on plain codes, a number.
    """

    def __init__(self, trees: TreeEnsemble, class_names: Sequence[Any] | None) -> None:
        self.labels, self.trees = encoding.settled_labels(trees), encoding.exact_copy(trees)
        self.source, self.names = encoding.source_of(self.trees), encoding.column_names(trees)
        self.bins = self.source.float32_bins()
        self.categorical = {*self.source.categorical_features, *trees.categorical_features}
        self.categorical |= self.labels.keys()
        self.inputs = [
            tf.TensorSpec([None], tf.string if index in self.categorical else tf.float64, key)
            for index, key in enumerate(input_keys(self.names))
        ]
        self.classes = encoding.class_labels(trees) if class_names is None else class_names

    def signature(self) -> tuple[Signature, Reference]:
        """Return the signature, and the reference that it is checked against."""
        rows = self._rows_at_splits()
        labels = {} if self.classes is None else {"label": label_table(self.classes).numpy()}
        answer = Reference(self._predict, labels).answer
        alone = {key: values[:1] for key, values in rows.items()}
        batches = [
            Batch("one row alone", alone, answer(alone)),
            Batch("rows at the thresholds, with unseen and missing cells", rows, answer(rows)),
        ]
        reference = Reference(
            self._predict, labels, batches, tolerance=_TOLERANCE, compare=_exact_difference
        )
        return Signature(self._serve, self.inputs), reference

    def schema(self) -> str:
        """Return the text of assets.extra/columns.json."""
        inputs = [
            {"key": spec.name, "column": name}
            | {"kind": "category" if spec.dtype == tf.string else "number"}
            for spec, name in zip(self.inputs, self.names, strict=True)
        ]
        classes = None if self.classes is None else np.asarray(self.classes).tolist()
        return json.dumps({"inputs": inputs, "classes": classes}, indent=2, default=str)

    def _serve(self, *columns: tf.Tensor) -> dict[str, tf.Tensor]:
        numbers = tf.stack([self._numbers(*each) for each in enumerate(columns)])
        if not self.source.takes_nan:
            lacking = tf.boolean_mask(self.names, tf.reduce_any(tf.math.is_nan(numbers), axis=1))
            message = "The source of these trees takes no missing values, as in"
            tf.debugging.Assert(tf.size(lacking) == 0, [message, lacking])
        features = tf.transpose(tf.cast(self._narrowed(numbers), tf.float32))
        return self._named(in_chunks(functools.partial(served, self.trees), features, ROWS_AT_ONCE))

    def _named(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        if self.classes is not None:
            return class_outputs(outputs, self.classes)
        return {"prediction": outputs[:, 0] if outputs.shape[1] == 1 else outputs}

    def _numbers(self, feature: int, cells: tf.Tensor) -> tf.Tensor:
        """Return a column as float64, with each category as its code."""
        if feature not in self.categorical:
            return cells
        if feature not in self.labels:
            texts = _respelt(cells, _WORDS_AS_CODES)
            # A server that batches requests shows this to all their clients, so it has no cell.
            message = f"The trees know {self.names[feature]!r} only by its numbers."
            are_codes = tf.reduce_all(tf.strings.regex_full_match(texts, _CODE))
            with tf.control_dependencies([tf.debugging.Assert(are_codes, [message])]):
                return tf.strings.to_number(texts, tf.float64)
        exact, respelt = codes_of_texts(self.labels[feature])
        codes = _look_up(cells, exact)
        if not respelt:
            return codes
        return tf.where(tf.math.is_nan(codes), _look_up(_respelt(cells), respelt), codes)

    def _narrowed(self, numbers: tf.Tensor) -> tf.Tensor:
        """Do what `Bins.narrow` does, to all features at once. They are `(features, rows)`."""
        if not self.bins:
            return numbers
        shape = len(self.names), 1 + max(len(bins.edges) for bins in self.bins.values())
        edges, lowest, highest = (np.full(shape, side) for side in (np.inf, -np.inf, np.inf))
        for feature, bins in self.bins.items():
            for table, own in zip((edges, lowest, highest), bins, strict=True):
                table[feature, : len(own)] = own
        found = tf.searchsorted(edges, numbers)
        bounds = (tf.gather(table, found, batch_dims=1) for table in (lowest, highest))
        return tf.where(tf.math.is_nan(numbers), numbers, tf.clip_by_value(numbers, *bounds))

    def _predict(self, rows: Rows) -> Rows:
        """Answer a request in Python."""
        table = pd.DataFrame({index: rows[spec.name] for index, spec in enumerate(self.inputs)})
        for feature in self.categorical - self.labels.keys():
            table[feature] = [float(cell or "nan") for cell in table[feature]]
        with warnings.catch_warnings(action="ignore"):  # It warns of the unseen categories.
            outputs = in_chunks(self.trees, encoding.encode_rows(self.trees, table))
        return {name: y.numpy() for name, y in self._named(tf.constant(outputs)).items()}

    def _rows_at_splits(self) -> Rows:
        """Return a request whose numbers lie at the thresholds, with every kind of cell."""
        trees, rng, rows = self.trees, np.random.default_rng(0), {}
        splits = slice(trees.num_nodes - trees.num_leaves)
        columns, thresholds = trees.columns.numpy()[splits], trees.thresholds.numpy()[splits]
        for feature, spec in enumerate(self.inputs):
            gaps: list[Any]
            if feature in self.labels:
                cells, gaps = list(map(str, self.labels[feature])), ["", "an unseen label"]
            elif feature in self.categorical:
                cells, gaps = list(map(str, self._known_codes(feature))), [""]
            else:
                own = thresholds[np.isin(columns, [feature, trees.num_features + feature])]
                edges = self.bins[feature].edges if feature in self.bins else own
                edges = np.append(edges[np.abs(edges) < LARGEST_THRESHOLD], edges.dtype.type(0))
                values = np.r_[edges, np.nextafter(edges, np.inf)].astype(float)
                cells, gaps = np.where(np.abs(values) < 1e-30, 0, values).tolist(), [np.nan]
            is_gap = rng.random(_CHECKED_ROWS) < 0.1 * self.source.takes_nan
            drawn = np.where(is_gap, *(rng.choice(each, _CHECKED_ROWS) for each in (gaps, cells)))
            rows[spec.name] = drawn.astype(spec.dtype.as_numpy_dtype)
        return rows

    def _known_codes(self, feature: int) -> list[float]:
        """Return the codes that the trees tell apart, and two that they may not know."""
        known = np.zeros(0)
        if feature in (split_on := self.trees.categorical_features):
            known = self.trees.vocabularies.numpy()[split_on.index(feature)]
        return [*known[~np.isnan(known)].tolist(), 0, 1_000_000]


def _look_up(texts: tf.Tensor, codes: dict[str, int]) -> tf.Tensor:
    """Return each text's code, or NaN. `tf.unique` is a hash table that needs no resource."""
    _, found = tf.unique(tf.concat([tf.constant(list(codes), tf.string), texts], 0))
    return tf.gather(
        np.array([*codes.values(), np.nan]), tf.minimum(found[len(codes) :], len(codes))
    )


def _respelt(texts: tf.Tensor, more_rules: Sequence[tuple[str, str]] = ()) -> tf.Tensor:
    texts = tf.strings.lower(texts)
    for pattern, replacement in [*RESPELLINGS, *more_rules]:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    return texts


def _exact_difference(expected: Rows, actual: Rows, tolerance: float, noise: Any = None) -> Any:
    """Allow nothing for the rounding of inputs, which would excuse any fault at a threshold."""
    return first_difference(expected, actual, tolerance)
