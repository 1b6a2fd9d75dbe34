"""Blend weights and temperatures, chosen on the members' scores for held-out rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import scipy.optimize
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from keras_boostres._checks import check_choice
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import BlendConfig

# A loss takes the targets, `(candidates, rows, outputs)` probabilities or raw scores, and the rows'
# weights. It returns a number for each candidate.
Loss = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Weighting(NamedTuple):
    """How predictors are blended. A regression's temperatures are all 1.

    Attributes:
        weights: One for each predictor. They sum to 1.
        temperatures: The divisor of each predictor's logits.
        temperature: The divisor of the blend's logits.
        predictions: What the blend predicts for the held-out rows.
    """

    weights: np.ndarray
    temperatures: np.ndarray
    temperature: float
    predictions: np.ndarray


def selection_loss(eval_metric: str | None, objective: Objective) -> Loss:
    """Return the loss by which the weights are chosen."""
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
    for draw in np.random.default_rng(0).gamma(config.bag_shape, size=(config.bags, len(rows))):
        total = np.zeros_like(each[0])
        for picked in range(1, config.picks + 1):
            best = np.argmin(loss(rows.y, (total + each) / picked, rows.weights * draw))
            total += each[best]
            counts[best] += 1
    return counts / counts.sum()


def _choose_temperature(logits: np.ndarray, rows: Rows) -> float:
    """Return the divisor of the logits that gives the rows the least log loss."""

    def loss(log_temperature: float) -> float:
        probabilities = softmax(logits / np.exp(log_temperature), axis=1)
        # A prior that weighs as much as a few rows draws the temperature towards 1.
        prior = 2 * log_temperature**2 / len(rows)
        return _log_loss(rows.y, probabilities[None], rows.weights)[0] + prior

    best = scipy.optimize.minimize_scalar(loss, bounds=(-1, 2), options={"xatol": 0.005})
    return float(np.exp(best.x))


def _log_loss(y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    of_true_class = probabilities[:, np.arange(len(y)), y[:, 0].astype(int)]
    return -np.log(of_true_class + 1e-12) @ weights / weights.sum()


def _negative_auc(y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average over the classes that the rows have. With only one, the log loss stands in."""
    if len(classes := np.unique(y[weights > 0]).astype(int)) == 1:
        return _log_loss(y, probabilities, weights)
    auc = functools.partial(roc_auc_score, y == classes, average="weighted", sample_weight=weights)
    return -np.array([auc(each[:, classes]) for each in probabilities])


_CLASS_LOSSES: dict[str, Loss] = {
    "log_loss": _log_loss,
    "brier": lambda y, p, weights: np.sum((p - (y == np.arange(p.shape[-1]))) ** 2, -1) @ weights,
    "error": lambda y, p, weights: (p.argmax(axis=-1) != y[:, 0]) @ weights,
    "auc": _negative_auc,
}
_REGRESSION_LOSSES = {"rmse": np.square, "mae": np.abs}


def _regression_loss(
    objective: Objective, metric: str | None, y: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the `Loss` of a metric or, if that is None, of the objective."""
    y, flat = np.tile(y, (len(scores), 1)), np.concatenate(scores)
    if metric is None:
        losses = _through(objective.value, y, flat)
    else:
        losses = _REGRESSION_LOSSES[metric](_through(objective.link, flat) - y).sum(axis=1)
    return losses.reshape(len(scores), -1) @ weights


def _through(function: Callable[..., object], *arrays: np.ndarray) -> np.ndarray:
    """Apply a function of float32 tensors to arrays."""
    tensors = (keras.ops.convert_to_tensor(array.astype("float32")) for array in arrays)
    return keras.ops.convert_to_numpy(function(*tensors))
