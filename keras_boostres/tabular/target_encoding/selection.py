"""Which columns of numbers are codes, and which pairs of categories say more than both apart."""

import itertools
from collections.abc import Iterable

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from keras_boostres.tabular.columns.category import MANY_LEVELS
from keras_boostres.tabular.target_encoding.models import pair_keys

_PRIOR_ROWS = 3.0  # each level's mean is drawn towards 0 as if by so many rows
# The z-scores that count as evidence. Taking a quantity for a code does more harm than a useless
# pair does, so it needs more.
_CODES_Z, _PAIR_Z = 4.0, 2.5
# Among a few values, codes show by a mean that turns this often. A smooth curve has fewer turns.
_CODES_SWINGS = 5
_SWING_MARGIN = 1.5  # a rise or a fall must pass so many standard errors on both of its ends
_MAX_PAIRED_COLUMNS = 16  # the search is quadratic, so only those with the most levels take part
_MIN_PAIR_GROWTH = 1.05  # a pair with no more levels than one of its columns is that column
# Classes count as separable if a tree of so many leaves explains all but this share of them.
_TREE_LEAVES, _TREE_ROWS, _UNEXPLAINED_SHARE = 32, 10_000, 0.02


class TermSearch:
    """Tests whether the other rows of a level predict a row's target beyond what is known already.

    Args:
        keys: The rows' keys.
        targets: The rows' centred and scaled targets.
        groups: A number for each row. The rows of one group say nothing of each other.
    """

    def __init__(self, keys: np.ndarray, targets: np.ndarray, groups: np.ndarray | None) -> None:
        self.keys, self.targets, self.groups = keys, targets, groups

    def are_codes(self, slot: int, numbers: np.ndarray) -> bool:
        """Return whether a column's values matter beyond their place among their neighbours."""
        values, order = np.unique(numbers, return_inverse=True)
        if len(values) <= MANY_LEVELS:  # each value would have a bin of its own
            swings = [_count_swings(order, target) for target in self.targets.T]
            return bool(np.mean(swings) >= _CODES_SWINGS)
        # A quantity is explained by bins of equal rows, or by bins of equally many values, which
        # set rare extremes apart.
        ranks = pd.Series(numbers).rank(pct=True).fillna(2).to_numpy()
        binnings = [(ranks * bins).astype(int) for bins in (8, 24, 72)]
        binnings += [order * bins // len(values) for bins in (8, 24)]
        known = [self._means_of_others(bins) for bins in binnings]
        return self._z_score(self._levels(slot), known) > _CODES_Z

    def helpful_pairs(self, slots: Iterable[int]) -> list[list[int]]:
        """Return the pairs of slots that predict beyond their two columns, the best first.

        One of each pair has many levels, since trees and networks find other pairs by themselves.
        """
        levels = {slot: self._levels(slot) for slot in slots}
        sizes = {slot: codes.max() for slot, codes in levels.items()}
        if max(sizes.values(), default=0) < MANY_LEVELS:
            return []
        widest = sorted(levels, key=lambda slot: -sizes[slot])[:_MAX_PAIRED_COLUMNS]
        means = {slot: self._means_of_others(levels[slot]) for slot in widest}
        scores = {}
        for a, b in itertools.combinations(sorted(widest), 2):
            if (size := max(sizes[a], sizes[b])) >= MANY_LEVELS:
                both = pd.factorize(pair_keys(self.keys[:, a], self.keys[:, b]))[0]
                if both.max() > _MIN_PAIR_GROWTH * size:
                    scores[a, b] = self._z_score(both, [means[a], means[b]])
        best = sorted(scores, key=lambda pair: -scores[pair])
        return [list(pair) for pair in best if scores[pair] > _PAIR_Z]

    def _levels(self, slot: int) -> np.ndarray:
        return pd.factorize(self.keys[:, slot])[0]

    def _z_score(self, levels: np.ndarray, known: list[np.ndarray]) -> float:
        """Return the z-score of the levels' partial covariance with the targets, given `known`."""
        x, y = np.hstack(known), np.hstack([self.targets, self._means_of_others(levels)])
        of_targets, of_means = np.hsplit(y - x @ np.linalg.lstsq(x, y)[0], 2)
        products = np.sum(of_targets * of_means, axis=1)
        return products.sum() / np.sqrt(np.sum(products**2) + 1e-12)

    def _means_of_others(self, levels: np.ndarray) -> np.ndarray:
        """Return, for each row, the smoothed mean targets of its level in the other groups."""
        own = None
        if self.groups is not None:
            own = pd.factorize(levels * (self.groups.max() + 1) + self.groups)[0]

        def total(values: np.ndarray) -> np.ndarray:
            of_own_group = values if own is None else np.bincount(own, values)[own]
            return np.bincount(levels, values)[levels] - of_own_group

        counts = total(np.ones(len(levels))) + _PRIOR_ROWS
        return np.column_stack([total(target) / counts for target in self.targets.T])


def are_separable(x: np.ndarray, indicators: np.ndarray) -> bool:
    """Return whether a small tree all but separates the classes, whose cuts means would blur."""
    x, indicators = (each[:: len(x) // _TREE_ROWS + 1] for each in (x, indicators))
    tree = DecisionTreeRegressor(max_leaf_nodes=_TREE_LEAVES, random_state=0).fit(x, indicators)
    errors = tree.predict(x).reshape(indicators.shape) - indicators
    return bool(errors.var(axis=0).sum() < _UNEXPLAINED_SHARE * indicators.var(axis=0).sum())


def _count_swings(order: np.ndarray, target: np.ndarray) -> int:
    """Count the rises and falls, in turn, of a centred target's mean from value to value."""
    counts = np.bincount(order) + _PRIOR_ROWS
    means = np.bincount(order, target) / counts
    margins = _SWING_MARGIN * target.std() / np.sqrt(counts)
    # `floor` and `ceiling` bound the values that all the means since the last move could share.
    moves, floor, ceiling = [], -np.inf, np.inf
    for low, high in zip(means - margins, means + margins, strict=True):
        if low > ceiling or high < floor:
            moves.append(low > ceiling)
            floor, ceiling = low, high
        else:
            floor, ceiling = max(floor, low), min(ceiling, high)
    return len(list(itertools.groupby(moves)))
