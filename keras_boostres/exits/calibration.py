"""Chooses the threshold at which rows stop, with a bound on how often that is a mistake.

Thresholds are tested from the strictest down, until one fails. Testing in a fixed order needs no
correction for the number of tests (Jazbec and others, "Fast yet Safe: Early-Exiting with Risk
Control", 2024).
"""

import dataclasses
import math

import numpy as np
from scipy import special, stats

from keras_boostres.exits.layers import has_binary_units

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


def activation_of(outputs: np.ndarray) -> str:
    """Tell from many rows' outputs which activation made them, since no layer need say so."""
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
    """Return each row's class in a last axis of one, or each binary unit's 0 or 1."""
    if has_binary_units(outputs.shape[-1], activation):
        return (outputs > (0.5 if activation == "sigmoid" else 0)).astype(int)
    return outputs.argmax(axis=-1, keepdims=True)


def mistakes_of(classes: np.ndarray, final: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Return, as `(rows, exits)`, where stopping changes the class or loses a right answer.

    Args:
        classes: `(rows, exits, ...)`, as `classes_of` gives them.
        final: Those of the whole model.
        labels: The true classes, as numbers or one-hot; or None.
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
