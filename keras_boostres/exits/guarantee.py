"""Chooses the threshold at which rows stop, with a bound on how often that is a mistake.

Thresholds are tested from the strictest down, until one fails. Testing in a fixed order needs no
correction for the number of tests (Jazbec and others, "Fast yet Safe: Early-Exiting with Risk
Control", 2024).
"""

import dataclasses
import math

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """What calibration showed.

    Attributes:
        limit: The share of mistakes that was allowed.
        rows: The number of calibration rows.
        mistakes: How many of them the chosen threshold got wrong.
        uses_labels: Whether a mistake is a right answer lost, and not any change of class.
    """

    limit: float
    rows: int
    mistakes: int
    uses_labels: bool

    @property
    def bound(self) -> float:
        """The Clopper-Pearson upper bound on the share of mistakes."""
        return float(stats.beta.ppf(CONFIDENCE_LEVEL, self.mistakes + 1, self.rows - self.mistakes))


def rows_needed(limit: float) -> int:
    """Return the fewest rows that can show `limit` to hold, which is with no mistake among them."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log(1 - limit))


def mistakes_allowed(rows: int, limit: float) -> int:
    """Return the most mistakes whose bound is within `limit`, or -1 if there are too few rows."""
    chances = stats.binom.cdf(np.arange(math.ceil(rows * limit) + 1), rows, limit)
    return int(np.sum(chances <= 1 - CONFIDENCE_LEVEL)) - 1


def exits_taken(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return each row's first exit, from `(rows, exits)` scores, or `exits` if it takes none."""
    return np.column_stack([scores > threshold, np.ones(len(scores), bool)]).argmax(axis=1)


def count_mistakes(scores: np.ndarray, is_mistake: np.ndarray, threshold: float) -> int:
    """Count the rows that stop at an exit where `is_mistake`, of shape `(rows, exits)`, holds."""
    taken = exits_taken(scores, threshold)
    early = np.flatnonzero(taken < scores.shape[1])
    return int(is_mistake[early, taken[early]].sum())


def lowest_threshold(
    scores: np.ndarray, is_mistake: np.ndarray, thresholds: np.ndarray, allowed: float
) -> float:
    """Return the last of the falling `thresholds` before one makes over `allowed` mistakes.

    No score may pass the first threshold. A lucky one further down is never reached.
    """
    chosen = thresholds[0]
    for threshold in thresholds[1:]:
        if count_mistakes(scores, is_mistake, threshold) > allowed:
            break
        chosen = threshold
    return float(chosen)
