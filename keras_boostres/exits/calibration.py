"""Chooses the threshold at which rows stop, with a bound on how often that is a mistake.

Thresholds are tested from the strictest down, until one fails. Testing in a fixed order needs no
correction for the number of tests (Jazbec and others, "Fast yet Safe: Early-Exiting with Risk
Control", 2024). Stopping sooner for the sake of a rare class keeps the bound.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from keras_boostres._checks import check_number
from keras_boostres._outputs import OutputMeaning
from keras_boostres.exits.classes import as_choices, from_choices

CONFIDENCE_LEVEL = 0.95
DEFAULT_DISAGREEMENT = 0.01
DEFAULT_ACCURACY_LOSS = 0.005

# The thresholds to test, for fitted exits and for a shared head. Each list falls from one that no
# row passes. The bound holds only because they are fixed before any row is seen.
LOG_ODDS = np.r_[1e30, np.geomspace(100, 16, 40), np.linspace(15, -5, 501)]
CONFIDENCES = np.r_[1, 1 - np.geomspace(1e-6, 0.005, 60)[:-1], np.arange(199, 0, -1) / 200]

# The rarest classes, up to a fifth of all rows, may lose a tenth of their own.
_RARE_SHARE = 0.2
RARE_LOSS = 0.1


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """The result of calibrating a threshold.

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


@dataclasses.dataclass(frozen=True)
class Limit:
    """The share of mistakes that is allowed, and whether labels say what a mistake is."""

    share: float
    uses_labels: bool

    @classmethod
    def from_arguments(cls, disagreement: float | None, loss: float | None, has_data: bool) -> Self:
        """Return the limit that the arguments of `early_exit` ask for."""
        if disagreement is not None and loss is not None:
            raise ValueError("Pass `max_disagreement` or `max_accuracy_loss`, but not both.")
        if loss is not None or (disagreement is None and not has_data):
            limit = cls(DEFAULT_ACCURACY_LOSS if loss is None else loss, True)
        else:
            limit = cls(DEFAULT_DISAGREEMENT if disagreement is None else disagreement, False)
        check_number(limit.argument, limit.share, 0, 1)
        return limit

    @property
    def argument(self) -> str:
        """The name of the argument that sets this limit."""
        return "max_accuracy_loss" if self.uses_labels else "max_disagreement"

    @property
    def rows_needed(self) -> int:
        return rows_needed(self.share)


class ExitLogits(NamedTuple):
    """An exit's logits for some rows, and the function by which it scores any logits."""

    logits: np.ndarray
    score: Callable[[np.ndarray], np.ndarray]


class Outcomes(NamedTuple):
    """Each row's score at each exit, and whether to stop there is a mistake, as `(rows, exits)`."""

    scores: np.ndarray
    is_mistake: np.ndarray

    @classmethod
    def of(
        cls,
        exits: Sequence[ExitLogits],
        final: np.ndarray,
        meaning: OutputMeaning,
        labels: np.ndarray | None = None,
    ) -> Self:
        """Compare the exits with the `final` logits. With `labels`, only right answers count."""
        classes = as_choices(final, meaning).argmax(axis=2)
        counts = True if labels is None else (classes == labels).all(axis=1, keepdims=True)
        differs = [(as_choices(z, meaning).argmax(axis=2) != classes).any(axis=1) for z, _ in exits]
        scores = [score(logits) for logits, score in exits]
        return cls(_columns(scores, len(final)), _columns(differs, len(final)) * counts)

    def mistakes(self, kept: list[int], grid: np.ndarray) -> np.ndarray:
        """Return how many mistakes the `kept` exits make at each threshold."""
        return totals_by_threshold(self.scores[:, kept], self.is_mistake[:, kept], grid)


def rare_class_outcomes(
    exits: Sequence[ExitLogits], final: np.ndarray, meaning: OutputMeaning
) -> Iterator[Outcomes]:
    """Yield the outcomes for each group of rare classes, where a mistake is to lose such a class.

    The groups are the classes with no rows, then those with at most 1, 2, 4 and so on. A group may
    have too few rows to test. The rows that come closest to it then make up the number, with their
    logits moved until the model would just give them its class, and the exits' moved as far.
    """
    choices = as_choices(final, meaning)
    gaps = (choices.max(axis=2, keepdims=True) - choices).reshape(len(final), -1)
    counts = np.sum(gaps == 0, axis=0)
    for group in np.unique(counts <= np.r_[0, 2 ** np.arange(24)][:, None], axis=0):
        own_rows = counts[group].sum()
        if not group.any() or own_rows > _RARE_SHARE * counts.sum():
            continue
        distances = gaps[:, group].min(axis=1)
        rows = np.argsort(distances)[: max(np.sum(distances == 0), rows_needed(RARE_LOSS))]
        nearest = np.flatnonzero(group)[gaps[rows][:, group].argmin(axis=1)]
        choice, wanted = np.divmod(nearest, choices.shape[2])
        each = np.arange(len(rows))
        scores = []
        is_lost = []
        for logits, score in exits:
            moved = as_choices(logits[rows], meaning)
            moved[each, choice, wanted] += distances[rows]
            scores.append(score(from_choices(moved, meaning)))
            is_lost.append(moved.argmax(axis=2)[each, choice] != wanted)
        yield Outcomes(_columns(scores, len(rows)), _columns(is_lost, len(rows)))


def _columns(arrays: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Return an array for each exit, of which there may be none, as `(rows, exits)`."""
    return np.array(arrays, "float32").reshape(len(arrays), rows).T


def lowest_threshold(
    rows: Outcomes, rare: Iterable[Outcomes], kept: list[int], grid: np.ndarray, allowed: float
) -> tuple[float, int]:
    """Return the last threshold before the `kept` exits fail a test, and its mistakes in `rows`.

    The search ends at the first failure, even if a lower threshold would pass by luck.
    """
    mistakes = rows.mistakes(kept, grid)
    fails = mistakes > allowed
    for group in rare:
        fails |= group.mistakes(kept, grid) > max(mistakes_allowed(len(group.scores), RARE_LOSS), 0)
    last = np.r_[fails[1:], True].argmax()
    return float(grid[last]), int(mistakes[last])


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


def totals_by_threshold(scores: np.ndarray, values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Add up `(rows, exits)` values at the exits that rows take, for each of falling thresholds."""
    best_yet = np.maximum.accumulate(np.nan_to_num(scores, nan=-np.inf), axis=1)
    # A row takes an exit from the first threshold that it passes there, until it passes earlier.
    starts = np.searchsorted(-grid.astype(scores.dtype), -best_yet, side="right")
    ends = np.column_stack([np.full(len(scores), len(grid)), starts])[:, :-1]
    gained, lost = (np.bincount(at.ravel(), values.ravel(), len(grid) + 1) for at in (starts, ends))
    return np.cumsum(gained - lost)[:-1]
