"""Chooses the threshold at which rows stop, with a bound on how often that is a mistake.

Thresholds are tested from the strictest down, until one fails. Testing in a fixed order needs no
correction for the number of tests (Jazbec and others, "Fast yet Safe: Early-Exiting with Risk
Control", 2024). The last part of the file reads classes and logits from a model's outputs.
"""

import dataclasses
import math
from typing import Self

import numpy as np
from scipy import special, stats

from keras_boostres._checks import check_number
from keras_boostres.exits.layers import has_binary_units

CONFIDENCE_LEVEL = 0.95
DEFAULT_DISAGREEMENT, DEFAULT_ACCURACY_LOSS = 0.01, 0.005

# The thresholds to test, for fitted exits and for a shared head. Each list falls from one that no
# row passes. The bound holds only because they are fixed before any row is seen.
LOG_ODDS = np.r_[1e30, np.geomspace(100, 16, 20), np.linspace(15, -5, 1001)]
CONFIDENCES = np.r_[1, 1 - np.geomspace(1e-6, 0.005, 60)[:-1], np.arange(199, 0, -1) / 200]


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

    def check_rows(self, name: str, rows: int | None, to_fit: int = 0) -> None:
        """Refuse data with too few rows to calibrate on, after `to_fit` of them are taken."""
        if rows is not None and rows < self.rows_needed + to_fit:
            parts = f": {self.rows_needed:,} to calibrate on and {to_fit} to fit exits on"
            raise ValueError(
                f"To guarantee {self.argument}={self.share}, `{name}` needs at least "
                f"{self.rows_needed + to_fit:,} rows{parts if to_fit else ''}. It has {rows:,}. "
                "Pass more rows, or a larger limit."
            )

    def calibrate(
        self,
        scores: np.ndarray,
        classes: np.ndarray,
        final: np.ndarray,
        labels: np.ndarray | None,
        grid: np.ndarray,
    ) -> tuple[float, Guarantee]:
        """Return the lowest threshold in `grid` that keeps the limit, and its guarantee."""
        if self.uses_labels and labels is None:
            raise ValueError(
                "`max_accuracy_loss` needs labels in `validation_data`. Without labels, pass "
                "`max_disagreement`."
            )
        is_mistake = mistakes_of(classes, final, labels if self.uses_labels else None)
        allowed = mistakes_allowed(len(scores), self.share)
        threshold = lowest_threshold(scores, is_mistake, grid, allowed)
        mistakes = count_mistakes(scores, is_mistake, threshold)
        return threshold, Guarantee(self.share, len(scores), mistakes, self.uses_labels)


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

    The first must be one that no score passes. The search ends at the first failure, even if a
    lower threshold would pass by luck.
    """
    chosen = thresholds[0]
    for threshold in thresholds[1:]:
        if count_mistakes(scores, is_mistake, threshold) > allowed:
            break
        chosen = threshold
    return float(chosen)


def activation_of(outputs: np.ndarray) -> str:
    """Infer the activation from many rows' outputs, since a model need not declare it."""
    if not np.isfinite(outputs).all():
        raise ValueError("The model gives NaN or an infinity for some rows. Leave those rows out.")

    def sums_to_one(values: np.ndarray) -> bool:  # loosely, for half precision
        return outputs.shape[1] > 1 and np.allclose(values.sum(axis=1), 1, atol=0.02)

    if outputs.min() >= 0 and outputs.max() <= 1:
        return "softmax" if sums_to_one(outputs) else "sigmoid"
    return "log_softmax" if outputs.max() <= 0 and sums_to_one(np.exp(outputs)) else "linear"


def logits_of(outputs: np.ndarray, activation: str) -> np.ndarray:
    """Undo the activation. A softmax leaves only the logits' differences, so they are centred."""
    if activation == "linear":
        return outputs
    if activation == "sigmoid":
        return special.logit(outputs.clip(1e-7, 1 - 1e-7))
    logs = np.log(outputs.clip(1e-20)) if activation == "softmax" else outputs
    return logs - logs.mean(axis=-1, keepdims=True)


def classes_of(outputs: np.ndarray, activation: str) -> np.ndarray:
    """Return each row's class, in a last axis of length 1, or each binary unit's 0 or 1."""
    if has_binary_units(outputs.shape[-1], activation):
        return (outputs > (0.5 if activation == "sigmoid" else 0)).astype(int)
    return outputs.argmax(axis=-1, keepdims=True)


def mistakes_of(classes: np.ndarray, final: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Return, as `(rows, exits)`, where stopping changes the class or loses a right answer.

    Args:
        classes: Each exit's classes, of shape `(rows, exits, ...)`, as `classes_of` gives them.
        final: The classes that the whole model gives.
        labels: The true classes, as numbers or one-hot. With None, every change is a mistake.
    """
    differs = (classes != final[:, None]).any(axis=-1)
    if labels is None:
        return differs
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] > final.shape[1]:
        labels = labels.argmax(axis=1, keepdims=True)
    if labels.shape != final.shape or labels.dtype.kind not in "biuf":
        raise ValueError(
            "The labels must be class numbers, or have a column for each of the model's outputs. "
            f"Received labels of the shape {labels.shape} and the dtype {labels.dtype}."
        )
    return differs & (labels == final).all(axis=1, keepdims=True)
