"""The models of target encoding."""

import dataclasses
import functools
import types
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from keras_boostres._backend.ops import runs_on_tensorflow_kernels

_END = np.iinfo("int64").max  # above every key, so that a search always lands in the table


@dataclasses.dataclass(frozen=True)
class KeyTable:
    """Sorted `keys`, and a row of `values` for each. An absent key reads as zeros."""

    keys: np.ndarray
    values: np.ndarray

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(np.array([_END]), np.zeros((1, width), "float32"))

    def emptied(self) -> Self:
        return self.empty(self.values.shape[1])

    def __getitem__(self, keys: Any) -> Any:
        xp = operations_for(keys)
        index = xp.searchsorted(self.keys, keys)
        index = xp.where(xp.take(self.keys, index) == keys, index, len(self.keys) - 1)
        return xp.take(self.values, index)

    def plus(self, keys: np.ndarray, values: np.ndarray) -> Self:
        """With `values` added to the rows of these distinct keys."""
        merged = np.union1d(self.keys, keys)
        sums = np.zeros((len(merged), self.values.shape[1]), "float32")
        sums[np.searchsorted(merged, self.keys)] = self.values
        sums[np.searchsorted(merged, keys)] += values
        return type(self)(merged, sums)


def joined(first: Any, second: Any) -> Any:
    """The key of an ordered pair. Keys of cells have 60 bits, so nothing overflows."""
    return 2 * first + second


def operations_for(array: Any) -> Any:
    """The few functions that statistics need, for an array or for a tensor."""
    return _IN_ARRAYS if isinstance(array, np.ndarray) else _in_tensors()


_IN_ARRAYS = types.SimpleNamespace(
    take=lambda values, index, axis=0: np.take(values, index, axis),
    searchsorted=np.searchsorted,
    where=np.where,
    concatenate=np.concatenate,
    sum=np.sum,
    sort=np.sort,
    log=np.log,
    flatten=lambda values: values.reshape(len(values), -1),
)


@functools.cache
def _in_tensors() -> Any:
    import tensorflow as tf

    def searchsorted(keys: np.ndarray, wanted: Any) -> Any:
        if runs_on_tensorflow_kernels():
            found = tf.searchsorted(keys, tf.reshape(wanted, [-1]), out_type=tf.int64)
            return tf.ensure_shape(tf.reshape(found, tf.shape(wanted)), wanted.shape)
        # By halving, since ONNX has no such op.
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


_PRIORS = np.array([2.0, 6.0, 20.0, 60.0])
_SALT = 0x1F3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class LevelMeans:
    """For each term: the smoothed mean of each centred target, then the log of the count.

    Attributes:
        terms: Pairs of slots in the rows' keys. A single column names its slot twice.
        priors: For each term, as how many rows its means are drawn towards 0.
        table: Each level's rows, weight, and weighted sums of the targets.
    """

    terms: list[list[int]]
    priors: list[float]
    table: KeyTable

    @classmethod
    def empty(cls, terms: list[list[int]], targets: int) -> Self:
        return cls(terms, [_PRIORS[1]] * len(terms), KeyTable.empty(2 + targets))

    @property
    def num_targets(self) -> int:
        return self.table.values.shape[1] - 2

    @property
    def num_features(self) -> int:
        return len(self.terms) * (self.num_targets + 1)

    def features(self, keys: Any) -> Any:
        xp, found = operations_for(keys), self.table[term_keys(keys, self.terms)]
        means = found[..., 2:] / (found[..., 1:2] + np.array(self.priors, "float32")[:, None])
        return xp.flatten(xp.concatenate([2 * means, xp.log(1 + found[..., :1]) / 2 - 1], 2))

    def updated(self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        levels, cells = indicators(term_keys(keys, self.terms), self.table)
        sums = (
            cells.T
            @ np.c_[
                np.ones(len(weights)), weights, weights[:, None] * targets[:, : self.num_targets]
            ]
        )
        return dataclasses.replace(self, table=self.table.plus(levels, sums))

    def best_priors(
        self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> list[float]:
        """For rows that it has not learnt from."""
        found = self.table[term_keys(keys, self.terms)]
        errors = [
            weights
            @ np.sum(
                (found[..., 2:] / (found[..., 1:2] + prior) - targets[:, None, : self.num_targets])
                ** 2,
                2,
            )
            for prior in _PRIORS
        ]
        return _PRIORS[np.argmin(errors, axis=0)].tolist()


def term_keys(keys: Any, terms: list[list[int]]) -> Any:
    """`(rows, terms)`. One value has another key in each term."""
    xp, (first, second) = operations_for(keys), np.array(terms, int).reshape(-1, 2).T
    salts = np.array([_SALT * (1 + a + 7919 * b) % 2**60 for a, b in terms], "int64")
    return joined(xp.take(keys, first, 1), xp.take(keys, second, 1)) + salts


def indicators(keys: np.ndarray, table: KeyTable) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """Return the keys that may be learnt, and a sparse `(rows, keys)` matrix of who has which.

    A key is learnt if `table` has it or several rows do. Whatever was stored under the key of one
    row would give that row's target away.
    """
    is_key = keys != 0
    distinct, columns, counts = np.unique(keys[is_key], return_inverse=True, return_counts=True)
    starts = np.r_[0, np.cumsum(is_key.sum(axis=1))]
    shape = (len(keys), len(distinct))
    cells = scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), shape)
    learnt = np.flatnonzero((counts > 1) | (table[distinct][:, 0] > 0))
    return distinct[learnt], cells[:, learnt]


_LEVEL_VALUE = 0.3  # beside a text, whose TF-IDF vector has length 1
_WORD_SALT = 2**40 + 15


@dataclasses.dataclass(frozen=True)
class SparseRidge:
    """Ridge regression on indicators of levels, and on TF-IDF of words and of word pairs.

    Attributes:
        terms: As in `LevelMeans`.
        texts: The first and last slot, plus one, of each text's words.
        penalty: The ridge's.
        rows: How many it has learnt from.
        table: Each key's value as a feature, its precision so far, and its coefficients.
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
        xp, total = operations_for(keys), 0
        for tokens, is_text in self._parts(keys):
            found = self.table[tokens]
            values = found[..., :1]
            length = (xp.sum(values**2, 1) + 1e-12) ** 0.5 if is_text else 1.0
            total = total + xp.sum(values * found[..., 2:], 1) / length
        return total

    def updated(self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        """Each coefficient moves less, the more rows have decided it: at first this is a ridge."""
        grown = dataclasses.replace(self, rows=self.rows + len(keys))
        distinct, blocks, table = [], [], self.table
        for tokens, is_text in self._parts(keys):
            own, cells = indicators(tokens, self.table)
            rarity = np.log((1 + grown.rows) / (1 + cells.sum(axis=0))) + 1
            known = self.table[own][:, 0]
            values = np.where(known > 0, known, rarity if is_text else _LEVEL_VALUE)
            table = table.plus(own, (values - known)[:, None] * np.eye(1, table.values.shape[1]))
            cells = cells * values
            if is_text:
                cells = cells / np.sqrt((cells**2).sum(axis=1) + 1e-12)[:, None]
            distinct.append(own)
            blocks.append(cells)
        own, root = np.concatenate(distinct), np.sqrt(weights)[:, None]
        if not len(own):
            return grown
        x, found = scipy.sparse.hstack(blocks, "csr"), table[own]
        residuals, x = root * (targets - x @ found[:, 2:]), (x * root).tocsr()
        freedom = (self.penalty + found[:, 1]) ** -0.5
        scaled = (x * freedom).tocsr()
        steps = [
            freedom * scipy.sparse.linalg.lsqr(scaled, each, 1.0, 1e-4, 1e-4, iter_lim=200)[0]
            for each in residuals.T
        ]
        changes = np.c_[np.zeros(len(own)), (x**2).sum(axis=0), np.transpose(steps)]
        return dataclasses.replace(grown, table=table.plus(own, changes))

    def _parts(self, keys: Any) -> list[tuple[Any, bool]]:
        parts = [(term_keys(keys, self.terms), False)] if self.terms else []
        return parts + [(_tokens(keys[:, a:b], a), True) for a, b in self.texts]


def _tokens(words: Any, slot: int) -> Any:
    """Each row's different words and word pairs, filled up with 0."""
    xp = operations_for(words)
    pairs = xp.where(words[:, 1:] > 0, joined(words[:, :-1], words[:, 1:]), 0)
    tokens = xp.sort(xp.concatenate([words, pairs], 1), 1)
    before = xp.concatenate([0 * tokens[:, :1], tokens[:, :-1]], 1)
    return xp.where(tokens != before, tokens + _WORD_SALT * slot, 0)
