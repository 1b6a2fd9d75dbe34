"""Target means and counts of categories, and of pairs of them."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy.sparse

from keras_boostres.tabular.statistics.key_table import KeyTable, joined, operations_for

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

    def learnt(self, keys: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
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
