"""One linear model of all levels and words, whose prediction is a feature."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from keras_boostres.tabular.statistics.key_table import KeyTable, joined, operations_for
from keras_boostres.tabular.statistics.level_means import indicators, term_keys

_LEVEL_VALUE = 0.3  # beside a text, whose TF-IDF vector has length 1
_SALT = 2**40 + 15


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

    def learnt(self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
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
    return xp.where(tokens != before, tokens + _SALT * slot, 0)
