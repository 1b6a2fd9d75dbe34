"""Blend weights and temperatures, chosen on the members' scores for held-out rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
import scipy.optimize
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from keras_boostres._checks import check_choice
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import BlendConfig
from keras_boostres.tabular.fitted.scores import ndcg_of_queries
from keras_boostres.tabular.members import Loss

_LEAST_SPREAD = 1e-4  # scores that vary less than this may differ by rounding alone


class Weighting(NamedTuple):
    """How predictors are blended. A regression's temperatures are all 1.

    Attributes:
        weights: One for each predictor. They sum to 1.
        temperatures: The divisor of each predictor's logits, or of its scores in a ranker.
        temperature: The divisor of the blend's logits.
        predictions: What the blend predicts for the held-out rows.
    """

    weights: np.ndarray
    temperatures: np.ndarray
    temperature: float
    predictions: np.ndarray


def selection_loss(
    eval_metric: str | None, objective: Objective, eval_at: int | None = None
) -> Loss:
    """Return the loss by which the weights are chosen. Only a ranker has `eval_at`."""
    if eval_at is not None:
        return functools.partial(_negative_ndcg, eval_at)
    losses = _CLASS_LOSSES if objective.num_classes else _REGRESSION_LOSSES
    check_choice("eval_metric", eval_metric, [None, *losses])
    if objective.num_classes:
        return _CLASS_LOSSES[eval_metric or "log_loss"]
    return functools.partial(_regression_loss, objective, eval_metric)


def weigh(
    objective: Objective, scores: np.ndarray, rows: Rows, loss: Loss, config: BlendConfig
) -> Weighting:
    """Blend `(rows, predictors, outputs)` raw scores. Without rows, the weights are equal."""
    count, each = scores.shape[1], scores.swapaxes(0, 1).astype(float)
    temperatures = np.ones(count)
    if not len(rows):
        return Weighting(temperatures / count, temperatures, 1.0, each[0])
    if objective.num_classes:
        temperatures = np.array([_choose_temperature(logits, rows) for logits in each])
        each = softmax(each / temperatures[:, None, None], axis=-1)
    elif objective.listwise:
        temperatures = _spreads_within_queries(scores[..., 0], rows)
        each = each / temperatures[:, None, None]

    weights = _choose_weights(each, rows, loss, config)
    is_kept = (weights >= config.min_weight) | (weights == weights.max())
    if weights[~is_kept].any():
        weights[is_kept], weights[~is_kept] = _choose_weights(each[is_kept], rows, loss, config), 0

    blended = np.tensordot(weights, each, 1)
    if not objective.num_classes:
        return Weighting(weights, temperatures, 1.0, _through(objective.link, blended))
    logits = np.log(blended + 1e-12)
    temperature = _choose_temperature(logits, rows)
    return Weighting(weights, temperatures, temperature, softmax(logits / temperature, axis=1))


def _choose_weights(each: np.ndarray, rows: Rows, loss: Loss, config: BlendConfig) -> np.ndarray:
    """Return the mean of bagged greedy selections (Caruana and others, 2004)."""
    if len(each) == 1:
        return np.ones(1)
    counts = np.zeros(len(each))
    units = np.arange(len(rows)) if rows.queries is None else pd.factorize(rows.queries)[0]
    for draw in np.random.default_rng(0).gamma(config.bag_shape, size=(config.bags, len(rows))):
        bag = dataclasses.replace(rows, weights=rows.weights * draw[units])  # of whole queries
        total = np.zeros_like(each[0])
        for picked in range(1, config.picks + 1):
            best = np.argmin(loss(bag, (total + each) / picked))
            total += each[best]
            counts[best] += 1
    return counts / counts.sum()


def _choose_temperature(logits: np.ndarray, rows: Rows) -> float:
    """Return the divisor of the logits that gives the rows the least log loss."""

    def loss(log_temperature: float) -> float:
        probabilities = softmax(logits / np.exp(log_temperature), axis=1)
        # A prior that weighs as much as a few rows draws the temperature towards 1.
        prior = 2 * log_temperature**2 / len(rows)
        return _log_loss(rows, probabilities[None])[0] + prior

    best = scipy.optimize.minimize_scalar(loss, bounds=(-1, 2), options={"xatol": 0.005})
    return float(np.exp(best.x))


def _spreads_within_queries(scores: np.ndarray, rows: Rows) -> np.ndarray:
    """Return the unit of each column of scores, since a ranking loss leaves that free."""
    centred = scores - pd.DataFrame(scores).groupby(rows.queries).transform("mean").to_numpy()
    spreads = centred.std(axis=0)
    return np.where(spreads > _LEAST_SPREAD, spreads, 1)


def _log_loss(rows: Rows, probabilities: np.ndarray) -> np.ndarray:
    of_true_class = probabilities[:, np.arange(len(rows)), rows.y[:, 0].astype(int)]
    return -np.log(of_true_class + 1e-12) @ rows.weights / rows.weights.sum()


def _brier_score(rows: Rows, probabilities: np.ndarray) -> np.ndarray:
    errors = probabilities - (rows.y == np.arange(probabilities.shape[-1]))
    return np.sum(errors**2, axis=-1) @ rows.weights


def _error(rows: Rows, probabilities: np.ndarray) -> np.ndarray:
    return (probabilities.argmax(axis=-1) != rows.y[:, 0]) @ rows.weights


def _negative_auc(rows: Rows, probabilities: np.ndarray) -> np.ndarray:
    """Average over the classes that the rows have. With only one, the log loss stands in."""
    if len(classes := np.unique(rows.y[rows.weights > 0]).astype(int)) == 1:
        return _log_loss(rows, probabilities)
    auc = functools.partial(roc_auc_score, average="weighted", sample_weight=rows.weights)
    return -np.array([auc(rows.y == classes, each[:, classes]) for each in probabilities])


def _negative_ndcg(at: int, rows: Rows, scores: np.ndarray) -> np.ndarray:
    queries = pd.factorize(rows.queries)[0]
    weights = np.bincount(queries, rows.weights) / np.bincount(queries)
    return -ndcg_of_queries(scores[..., 0], rows.y[:, 0], queries, at) @ weights


_CLASS_LOSSES = {
    "log_loss": _log_loss,
    "brier": _brier_score,
    "error": _error,
    "auc": _negative_auc,
}
_REGRESSION_LOSSES = {"rmse": np.square, "mae": np.abs}


def _regression_loss(
    objective: Objective, metric: str | None, rows: Rows, scores: np.ndarray
) -> np.ndarray:
    """Return the `Loss` of a metric or, if that is None, of the objective."""
    y = np.tile(rows.y, (len(scores), 1))
    flat = np.concatenate(scores)
    if metric is None:
        losses = _through(objective.value, y, flat)
    else:
        losses = _REGRESSION_LOSSES[metric](_through(objective.link, flat) - y).sum(axis=1)
    return losses.reshape(len(scores), -1) @ rows.weights


def _through(function: Callable[..., object], *arrays: np.ndarray) -> np.ndarray:
    """Apply a function of float32 tensors to arrays."""
    tensors = (keras.ops.convert_to_tensor(array.astype("float32")) for array in arrays)
    return keras.ops.convert_to_numpy(function(*tensors))
