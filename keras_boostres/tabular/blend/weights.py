"""Blend weights, and the losses that they are chosen by."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from sklearn import metrics

from keras_boostres._checks import check_choice
from keras_boostres.objectives import Objective
from keras_boostres.tabular.blend.calibration import log_loss
from keras_boostres.tabular.rows import Rows

_BAGS, _PICKS = 24, 8
_GAMMA_SHAPE = 0.15  # of a bag's row weights, which makes it worth about an eighth of the rows

Loss = Callable[[Rows, np.ndarray], Any]  # of blended probabilities, or scores


def selection_loss(name: str | None, objective: Objective) -> Loss:
    losses = _CLASS_LOSSES if objective.num_classes else _REGRESSION_LOSSES
    check_choice("eval_metric", name, [None, *losses])
    if objective.num_classes:
        return losses[name or "log_loss"]
    return functools.partial(_regression_loss, objective, name)


def choose_weights(predictions: np.ndarray, rows: Rows, loss: Loss) -> np.ndarray:
    """Of `(rows, members, outputs)` predictions.

    The mean of selections on randomly weighted rows, so that members which the rows cannot tell
    apart share the weight.
    """
    if predictions.shape[1] == 1:
        return np.ones(1)
    draws = np.random.default_rng(0).gamma(_GAMMA_SHAPE, size=(_BAGS, len(rows)))
    bags = (dataclasses.replace(rows, weights=rows.weights * draw) for draw in draws)
    return np.mean([_greedy_selection(predictions, bag, loss) for bag in bags], axis=0)


def _greedy_selection(predictions: np.ndarray, rows: Rows, loss: Loss) -> np.ndarray:
    picks = np.zeros(predictions.shape[1])
    for count in range(1, _PICKS + 1):
        chosen = np.einsum("rmo,m->ro", predictions, picks)
        losses = [loss(rows, (chosen + each) / count) for each in predictions.swapaxes(0, 1)]
        picks[np.argmin(losses)] += 1
    return picks / _PICKS


def _one_hot(rows: Rows, probabilities: np.ndarray) -> np.ndarray:
    return rows.y == np.arange(probabilities.shape[1])


_CLASS_LOSSES: dict[str, Loss] = {
    "log_loss": log_loss,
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
