"""The two models of target encoding: smoothed means of levels, and one ridge regression.

Both read the *keys* that the columns give, which are 60-bit hashes of levels and of words. A key's
index in a row is its *slot*. A *term* is a pair of slots whose levels are taken together; a single
column names its slot twice. Both models compute their features from an array or, in an export,
from a tensor.
"""

import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.linalg

from keras_boostres._backend import tf
from keras_boostres._backend.ops import runs_on_tensorflow_kernels

_END = np.iinfo("int64").max  # above every key, so that a search always lands in the table
# These give a value another key in each term and in each text. Saved tables depend on them.
_TERM_SALT, _WORD_SALT = 0x1F3779B97F4A7C15, 2**40 + 15
_LEVEL_VALUE = 0.3  # a level's entry in the ridge's input, where a whole text has length 1
# The ridge's prediction is only a feature, so a rough solution is enough.
_RIDGE_TOLERANCE, _RIDGE_MAX_ITERATIONS = 1e-4, 200


@dataclasses.dataclass(frozen=True)
class KeyTable:
    """Sorted `keys`, and a row of `values` for each. An absent key reads as a row of zeros."""

    keys: np.ndarray
    values: np.ndarray

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(np.array([_END]), np.zeros((1, width), "float32"))

    def cleared(self) -> Self:
        """Return an empty table of the same width."""
        return self.empty(self.values.shape[1])

    def __getitem__(self, keys: Any) -> Any:
        ops = operations_for(keys)
        index = ops.searchsorted(self.keys, keys)
        index = ops.where(ops.take(self.keys, index) == keys, index, len(self.keys) - 1)
        return ops.take(self.values, index)

    def plus(self, keys: np.ndarray, values: np.ndarray) -> Self:
        """Return a table with `values` added to the rows of these distinct keys."""
        merged = np.union1d(self.keys, keys)
        sums = np.zeros((len(merged), self.values.shape[1]), "float32")
        sums[np.searchsorted(merged, self.keys)] = self.values
        sums[np.searchsorted(merged, keys)] += values
        return type(self)(merged, sums)


@dataclasses.dataclass(frozen=True)
class LevelMeans:
    """For each term: the smoothed mean of each centred target, then the log of the count.

    A mean is `sum(weight * target) / (sum(weight) + prior)`, over the rows of the level.

    Attributes:
        terms: The columns and pairs of columns that are encoded.
        priors: For each term, the weight with which its means are drawn towards 0.
        table: For each level: its rows, their weight, and the weighted sum of each target.
    """

    terms: list[list[int]]
    priors: list[float]
    table: KeyTable

    @classmethod
    def empty(cls, terms: list[list[int]], targets: int, prior: float) -> Self:
        return cls(terms, [prior] * len(terms), KeyTable.empty(2 + targets))

    @property
    def num_targets(self) -> int:
        return self.table.values.shape[1] - 2

    @property
    def num_features(self) -> int:
        return len(self.terms) * (self.num_targets + 1)

    def features(self, keys: Any) -> Any:
        """Return the means and the counts, both scaled to lie about between -1 and 1."""
        ops, found = operations_for(keys), self.table[_term_keys(keys, self.terms)]
        means = found[..., 2:] / (found[..., 1:2] + np.array(self.priors, "float32")[:, None])
        return ops.flatten(ops.concatenate([2 * means, ops.log(1 + found[..., :1]) / 2 - 1], 2))

    def updated(self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        """Return the means after these rows have been counted too."""
        levels, indicators = _indicators(_term_keys(keys, self.terms), self.table)
        weighted = weights[:, None] * targets[:, : self.num_targets]
        sums = indicators.T @ np.c_[np.ones(len(weights)), weights, weighted]
        return dataclasses.replace(self, table=self.table.plus(levels, sums))

    def best_priors(
        self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray, priors: Sequence[float]
    ) -> list[float]:
        """Return, for each term, the one of `priors` that best predicts these held-out rows."""
        found = self.table[_term_keys(keys, self.terms)]
        candidates, errors = np.array(priors, float), []
        for prior in candidates:
            means = found[..., 2:] / (found[..., 1:2] + prior)
            errors.append(weights @ np.sum((means - targets[:, None, : self.num_targets]) ** 2, 2))
        return candidates[np.argmin(errors, axis=0)].tolist()


@dataclasses.dataclass(frozen=True)
class SparseRidge:
    """Ridge regression on indicators of levels, and on the TF-IDF of words and of word pairs.

    Attributes:
        terms: The columns and pairs of columns whose levels have indicators.
        texts: For each text, the range of the slots of its words.
        penalty: The strength of the L2 penalty.
        rows: How many rows it has learnt from.
        table: For each key: its entry in the input, its precision so far, and its coefficients.
    """

    terms: list[list[int]]
    texts: list[list[int]]
    penalty: float
    rows: int
    table: KeyTable

    @classmethod
    def empty(cls, terms: list[list[int]], texts: list[list[int]], targets: int) -> Self:
        return cls(terms, texts, 1.0, 0, KeyTable.empty(2 + targets))

    def features(self, keys: Any) -> Any:
        """Return the prediction of each target."""
        ops, total = operations_for(keys), 0
        for tokens, is_text in self._tokens(keys):
            found = self.table[tokens]
            values = found[..., :1]
            length = (ops.sum(values**2, 1) + 1e-12) ** 0.5 if is_text else 1.0
            total = total + ops.sum(values * found[..., 2:], 1) / length
        return total

    def updated(self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        """Return the model after it has learnt these rows too.

        The first update solves a plain ridge regression. In later ones, each coefficient is held
        to its old value by its precision, which grows with the rows that have decided it.
        """
        grown = dataclasses.replace(self, rows=self.rows + len(keys))
        table, used_keys, x = grown._design_matrix(keys)
        if not len(used_keys):
            return grown
        found, root = table[used_keys], np.sqrt(weights)[:, None]
        residuals, x = root * (targets - x @ found[:, 2:]), (x * root).tocsr()
        # In these units, every coefficient's step has a penalty of 1.
        units = (self.penalty + found[:, 1]) ** -0.5
        steps = units[:, None] * _solve_ridge((x * units).tocsr(), residuals)
        changes = np.c_[np.zeros(len(used_keys)), (x**2).sum(axis=0), steps]
        return dataclasses.replace(grown, table=table.plus(used_keys, changes))

    def _design_matrix(
        self, keys: np.ndarray
    ) -> tuple[KeyTable, np.ndarray, scipy.sparse.csr_array]:
        """Return the table with the rows' new keys added, their keys, and a column for each."""
        table, used_keys, blocks = self.table, [], []
        for tokens, is_text in self._tokens(keys):
            distinct, block = _indicators(tokens, self.table)
            inverse_frequency = np.log((1 + self.rows) / (1 + block.sum(axis=0))) + 1
            known = self.table[distinct][:, 0]
            values = np.where(known > 0, known, inverse_frequency if is_text else _LEVEL_VALUE)
            first_column = np.eye(1, table.values.shape[1])
            table = table.plus(distinct, (values - known)[:, None] * first_column)
            block = block * values
            if is_text:
                block = block / np.sqrt((block**2).sum(axis=1) + 1e-12)[:, None]
            used_keys.append(distinct)
            blocks.append(block)
        return table, np.concatenate(used_keys), scipy.sparse.hstack(blocks, "csr")

    def _tokens(self, keys: Any) -> list[tuple[Any, bool]]:
        """Return the keys of the terms and those of each text, each with whether it is a text."""
        parts = [(_term_keys(keys, self.terms), False)] if self.terms else []
        return parts + [(_word_keys(keys[:, a:b], a), True) for a, b in self.texts]


def pair_keys(first: Any, second: Any) -> Any:
    """Return the key of an ordered pair. Keys of cells have 60 bits, so nothing overflows."""
    return 2 * first + second


def _term_keys(keys: Any, terms: list[list[int]]) -> Any:
    """Return the `(rows, terms)` keys of the rows' levels."""
    ops, (first, second) = operations_for(keys), np.array(terms, int).reshape(-1, 2).T
    salts = np.array([_TERM_SALT * (1 + a + 7919 * b) % 2**60 for a, b in terms], "int64")
    return pair_keys(ops.take(keys, first, 1), ops.take(keys, second, 1)) + salts


def _word_keys(words: Any, slot: int) -> Any:
    """Return the keys of each row's different words and word pairs, filled up with 0."""
    ops = operations_for(words)
    pairs = ops.where(words[:, 1:] > 0, pair_keys(words[:, :-1], words[:, 1:]), 0)
    tokens = ops.sort(ops.concatenate([words, pairs], 1), 1)
    before = ops.concatenate([0 * tokens[:, :1], tokens[:, :-1]], 1)
    return ops.where(tokens != before, tokens + _WORD_SALT * slot, 0)


def _indicators(keys: np.ndarray, table: KeyTable) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """Return the keys that may be learnt, and a sparse `(rows, keys)` matrix of who has which.

    A key is learnt if `table` has it or several rows do. Whatever was stored under the key of one
    row would give that row's target away.
    """
    is_key = keys != 0
    columns, distinct = pd.factorize(keys[is_key], sort=True)
    starts = np.r_[0, np.cumsum(is_key.sum(axis=1))]
    shape = (len(keys), len(distinct))
    indicators = scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), shape)
    kept = np.flatnonzero((np.bincount(columns) > 1) | (table[distinct][:, 0] > 0))
    return distinct[kept], indicators[:, kept]


def _solve_ridge(x: scipy.sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Return the `(columns, targets)` coefficients of a ridge regression with a penalty of 1."""
    # SciPy would otherwise copy the matrix, for each target, to transpose it.
    operator = scipy.sparse.linalg.LinearOperator(x.shape, x.dot, x.T.dot, dtype=x.dtype)
    tolerances = {"atol": _RIDGE_TOLERANCE, "btol": _RIDGE_TOLERANCE}
    solutions = [
        scipy.sparse.linalg.lsqr(operator, y, 1.0, iter_lim=_RIDGE_MAX_ITERATIONS, **tolerances)[0]
        for y in targets.T
    ]
    return np.transpose(solutions)


def operations_for(array: Any) -> Any:
    """Return the few functions that the models need, for an array or for a tensor."""
    return _NUMPY_OPERATIONS if isinstance(array, np.ndarray) else _tensor_operations()


def _search_distinct(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Search once for each different key, which is quicker because levels repeat."""
    indices, distinct = pd.factorize(wanted.ravel())
    return np.searchsorted(keys, distinct)[indices].reshape(wanted.shape)


_NUMPY_OPERATIONS = types.SimpleNamespace(
    take=lambda values, index, axis=0: np.take(values, index, axis),
    searchsorted=_search_distinct,
    where=np.where,
    concatenate=np.concatenate,
    sum=np.sum,
    sort=np.sort,
    log=np.log,
    flatten=lambda values: values.reshape(len(values), -1),
)


@functools.cache
def _tensor_operations() -> Any:
    def searchsorted(keys: np.ndarray, wanted: Any) -> Any:
        if runs_on_tensorflow_kernels():
            found = tf.searchsorted(keys, tf.reshape(wanted, [-1]), out_type=tf.int64)
            return tf.ensure_shape(tf.reshape(found, tf.shape(wanted)), wanted.shape)
        # ONNX has no such op, so this is a binary search, unrolled.
        table, low, size = tf.constant(keys), tf.zeros_like(wanted), len(keys)
        while size > 1:
            is_later = tf.gather(table, low + (size // 2 - 1)) < wanted
            low, size = tf.where(is_later, low + size // 2, low), size - size // 2
        return low

    return types.SimpleNamespace(
        take=lambda values, index, axis=0: tf.gather(values, index, axis=axis),
        searchsorted=searchsorted,
        where=tf.where,
        concatenate=tf.concat,
        sum=tf.reduce_sum,
        sort=tf.sort,
        log=tf.math.log,
        flatten=lambda values: tf.reshape(values, (-1, values.shape[1:].num_elements())),
    )
