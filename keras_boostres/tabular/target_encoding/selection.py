"""Which columns and pairs are worth encoding."""

import itertools
from collections.abc import Iterable

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from keras_boostres.tabular.columns.column import MANY_LEVELS
from keras_boostres.tabular.target_encoding.models import joined

FEWEST_ROWS, MOST_ROWS = 1000, 50_000
_MOST_COLUMNS, MOST_PAIRS = 16, 24
_CODES_GAIN, _PAIR_GAIN = 4.0, 2.5  # standard errors
_PRIOR_ROWS, _ROWS_FOR_A_TREE = 3.0, 10_000
_CODES_SWINGS, _MARGIN = 5, 1.5  # the margin is in standard errors, on each side of a mean


class Evidence:
    """Asks whether the other rows of a level foretell a row's target beyond what is known already.

    Args:
        owners: A number for each row. Rows of one owner say nothing of each other.
    """

    def __init__(self, keys: np.ndarray, targets: np.ndarray, owners: np.ndarray) -> None:
        self.keys, self.targets, self.owners = keys, targets, owners

    def are_codes(self, slot: int, numbers: np.ndarray) -> bool:
        """Whether a value matters beyond its place among its neighbours."""
        values, order = np.unique(numbers, return_inverse=True)
        if len(values) <= MANY_LEVELS:  # each would have a place of its own
            return bool(np.mean([_swings(order, each) for each in self.targets.T]) >= _CODES_SWINGS)
        ranks = pd.Series(numbers).rank(pct=True).fillna(2).to_numpy()
        places = [(ranks * bins).astype(int) for bins in (8, 24, 72)]
        places += [order * bins // len(values) for bins in (8, 24)]  # which part rare extremes
        return self._gain(self._codes(slot), places) > _CODES_GAIN

    def helpful_pairs(self, slots: Iterable[int]) -> list[list[int]]:
        """One of each pair has many levels: trees and networks find the others by themselves."""
        codes = {slot: self._codes(slot) for slot in slots}
        widest = sorted(codes, key=lambda slot: -codes[slot].max())[:_MOST_COLUMNS]
        gains = {}
        for a, b in itertools.combinations(sorted(widest), 2):
            most = max(codes[a].max(), codes[b].max())
            if most < MANY_LEVELS:
                continue
            both = pd.factorize(joined(self.keys[:, a], self.keys[:, b]))[0]
            if both.max() > 1.05 * most:
                gains[a, b] = self._gain(both, [codes[a], codes[b]])
        best = sorted(gains, key=lambda pair: -gains[pair])
        return [list(pair) for pair in best if gains[pair] > _PAIR_GAIN]

    def _codes(self, slot: int) -> np.ndarray:
        return pd.factorize(self.keys[:, slot])[0]

    def _gain(self, codes: np.ndarray, known: list[np.ndarray]) -> float:
        """In standard errors."""
        known_means = np.hstack([self._means_of_others(each) for each in known])
        left, new = (
            values - known_means @ np.linalg.lstsq(known_means, values)[0]
            for values in (self.targets, self._means_of_others(codes))
        )
        agreement = np.sum(left * new, axis=1)
        return agreement.sum() / np.sqrt(np.sum(agreement**2) + 1e-12)

    def _means_of_others(self, codes: np.ndarray) -> np.ndarray:
        own = pd.factorize(codes * (self.owners.max() + 1) + self.owners)[0]

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(codes, values)[codes] - np.bincount(own, values)[own]

        counts = total(np.ones(len(codes))) + _PRIOR_ROWS
        return np.column_stack([total(each) / counts for each in self.targets.T])


def are_plain_classes(x: np.ndarray, indicators: np.ndarray) -> bool:
    """Whether one small tree all but separates them. Statistics would then only blur its cuts."""
    x, indicators = (each[:: len(x) // _ROWS_FOR_A_TREE + 1] for each in (x, indicators))
    tree = DecisionTreeRegressor(max_leaf_nodes=32, random_state=0).fit(x, indicators)
    left = tree.predict(x).reshape(indicators.shape) - indicators
    return bool(left.var(axis=0).sum() < 0.02 * indicators.var(axis=0).sum())


def _swings(order: np.ndarray, target: np.ndarray) -> int:
    """How many rises and falls, in turn, a centred target's mean makes from value to value."""
    counts = np.bincount(order) + _PRIOR_ROWS
    means, margins = np.bincount(order, target) / counts, _MARGIN * target.std() / np.sqrt(counts)
    moves, floor, ceiling = [], -np.inf, np.inf  # of what all means since the last move could be
    for low, high in zip(means - margins, means + margins, strict=True):
        if low > ceiling or high < floor:
            moves.append(low > ceiling)
            floor, ceiling = low, high
        else:
            floor, ceiling = max(floor, low), min(ceiling, high)
    return len(list(itertools.groupby(moves)))
