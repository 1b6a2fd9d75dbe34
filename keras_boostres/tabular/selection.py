"""Validation rows, and what is chosen on them: the blend's shares and its temperature."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.optimize
from scipy.special import softmax
from sklearn import metrics

from keras_boostres._checks import check_choice
from keras_boostres.objectives import Objective
from keras_boostres.tabular.task import Rows

MIN_ROWS = 20  # fewer cannot spare any
_FOLDS, _ENOUGH_ROWS, _MOST_ROWS, _PICKS = 4, 1200, 6000, 20

Loss = Callable[[Rows, np.ndarray], Any]  # of blended probabilities, or scores


def validation_folds(
    rows: Rows, by_class: bool, rng: np.random.Generator, folds: int = _FOLDS
) -> list[np.ndarray]:
    """Masks of held-out rows: one for a large table, and up to four for a small one."""
    if len(rows) < MIN_ROWS:
        return []
    order = rng.permutation(len(rows))
    if by_class:
        order = order[np.argsort(rows.y[order, 0], kind="stable")]
    folds = max(folds, len(rows) // _MOST_ROWS)
    fold_of = np.empty(len(rows), int)
    fold_of[order] = np.arange(len(rows)) % folds
    if by_class:  # every class must stay among the training rows
        _, first_rows, counts = np.unique(rows.y, return_index=True, return_counts=True)
        fold_of[first_rows[counts == 1]] = -1
    needed = min(_FOLDS, -(-_ENOUGH_ROWS * folds // len(rows)))
    return [mask for fold in range(needed) if (mask := fold_of == fold).any()]


def selection_loss(name: str | None, objective: Objective) -> Loss:
    losses = _CLASS_LOSSES if objective.num_classes else _REGRESSION_LOSSES
    check_choice("eval_metric", name, [None, *losses])
    if objective.num_classes:
        return losses[name or "log_loss"]
    return functools.partial(_regression_loss, objective, name)


def choose_shares(predictions: np.ndarray, rows: Rows, loss: Loss) -> np.ndarray:
    """Greedy selection with replacement over `(rows, members, outputs)` predictions."""
    picks = np.zeros(predictions.shape[1])
    for count in range(1, _PICKS + 1):
        chosen = np.einsum("rmo,m->ro", predictions, picks)
        losses = [loss(rows, (chosen + each) / count) for each in predictions.swapaxes(0, 1)]
        picks[np.argmin(losses)] += 1
    return picks / _PICKS


def choose_temperature(probabilities: np.ndarray, rows: Rows) -> float:
    def loss(log_temperature: float) -> float:
        logits = np.log(probabilities + 1e-12) / np.exp(log_temperature)
        # Drawn towards 1 by a prior that weighs as much as a few rows.
        return _log_loss(rows, softmax(logits, axis=1)) + 2 * log_temperature**2 / len(rows)

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-1, 2)).x))


def _log_loss(rows: Rows, probabilities: np.ndarray) -> float:
    right = probabilities[np.arange(len(rows)), rows.y[:, 0].astype(int)]
    return np.average(-np.log(right + 1e-12), weights=rows.weights)


def _one_hot(rows: Rows, probabilities: np.ndarray) -> np.ndarray:
    return rows.y == np.arange(probabilities.shape[1])


_CLASS_LOSSES: dict[str, Loss] = {
    "log_loss": _log_loss,
    "brier": lambda rows, p: np.average(((p - _one_hot(rows, p)) ** 2).sum(1), 0, rows.weights),
    "error": lambda rows, p: np.average(p.argmax(1) != rows.y[:, 0], 0, rows.weights),
    "auc": lambda rows, p: (
        -metrics.roc_auc_score(_one_hot(rows, p), p, average="weighted", sample_weight=rows.weights)
    ),
}
_REGRESSION_LOSSES = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}


def _regression_loss(objective: Objective, name: str | None, rows: Rows, score: np.ndarray) -> Any:
    y, scores = (keras.ops.convert_to_tensor(array, "float32") for array in (rows.y, score))
    if name is None:
        return np.average(keras.ops.convert_to_numpy(objective.value(y, scores)), 0, rows.weights)
    predictions = keras.ops.convert_to_numpy(objective.link(scores))
    return _REGRESSION_LOSSES[name](rows.y, predictions, sample_weight=rows.weights)
