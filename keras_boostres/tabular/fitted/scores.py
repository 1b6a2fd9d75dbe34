"""The metrics that summaries, `boostres evaluate` and reports show, led by the model's own loss."""

from typing import Any

import keras
import numpy as np
import pandas as pd
import scipy.special
from numpy.typing import ArrayLike
from sklearn import metrics

from keras_boostres.objectives import (
    Gamma,
    Huber,
    Objective,
    Poisson,
    Quantile,
    SquaredError,
    Tweedie,
)

Scores = dict[str, float]

_INVERSE_LINKS = {"identity": np.asarray, "exponential": np.log, "sigmoid": scipy.special.logit}
_SMALLEST_MEAN = 1e-30  # a deviance is defined only for predictions above 0


def score_predictions(
    objective: Objective,
    y: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray | None = None,
    exposure: np.ndarray | None = None,
) -> Scores:
    """Return the number of "rows", then the objective's own loss, then the usual metrics.

    With an exposure, the objective's loss is the one that the model was trained on: that of the
    rates, weighted by their exposures. The other metrics are of the totals. A loss is NaN if it is
    not defined on these targets, as the gamma deviance is not on 0.

    Args:
        objective: The model's objective, in the units of `y`.
        y: The `(rows, targets)` targets, or a classifier's `(rows, 1)` class numbers.
        predicted: The predictions, of the shape of `y`, or a classifier's probabilities.
        weights: The rows' sample weights.
        exposure: The rows' exposures, to which `y` and `predicted` are proportional.
    """
    y, predicted = np.asarray(y, float), np.asarray(predicted, float)
    check_weights(weights, len(y))
    if objective.num_classes:
        return {"rows": len(y), **_score_classes(y[:, 0].astype(int), predicted, weights)}
    rates, rate_weights = _as_rates(y, weights, exposure)
    return {
        "rows": len(y),
        **_own_loss(objective, rates, _as_rates(predicted, weights, exposure)[0], rate_weights),
        "rmse": metrics.root_mean_squared_error(y, predicted, sample_weight=weights),
        "mae": metrics.mean_absolute_error(y, predicted, sample_weight=weights),
        "r2": metrics.r2_score(y, predicted, sample_weight=weights) if len(y) > 1 else np.nan,
    }


def compare_with_constant(
    objective: Objective,
    y: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray | None = None,
    exposure: np.ndarray | None = None,
) -> dict[str, Scores]:
    """Return `score_predictions` of the "model", and of the best "constant" for these rows.

    With an exposure, the constant is a rate.
    """
    constant = _best_constant(objective, *_as_rates(np.asarray(y, float), weights, exposure))
    constants = constant * (np.ones(len(y)) if exposure is None else exposure)[:, None]
    return {
        name: score_predictions(objective, y, each, weights, exposure)
        for name, each in [("model", predicted), ("constant", constants)]
    }


def compare_with_random_order(
    scores: np.ndarray, grades: np.ndarray, queries: np.ndarray, at: int, rng: np.random.Generator
) -> dict[str, Scores]:
    """Return what `compare_with_constant` does, for a ranker's scores."""
    # A constant ranks at random: ties would keep the table's order, perhaps that of the grades.
    return {
        name: {"rows": len(grades), f"ndcg@{at}": mean_ndcg(each, grades, queries, at)}
        for name, each in [("model", scores), ("constant", rng.random(len(grades)))]
    }


def mean_ndcg(scores: np.ndarray, grades: ArrayLike, queries: ArrayLike, at: int) -> float:
    """Return the NDCG of each query's `at` highest scores, averaged over the queries."""
    numbers = pd.factorize(np.ravel(np.asarray(queries)))[0]
    return float(ndcg_of_queries(scores[None], np.asarray(grades, float), numbers, at).mean())


def ndcg_of_queries(
    scores: np.ndarray, grades: np.ndarray, queries: np.ndarray, at: int
) -> np.ndarray:
    """Return what `kb.metrics.NDCG` does, for each set of scores and each query, without padding.

    Args:
        scores: A `(candidates, rows)` matrix.
        queries: Each row's query. They are numbered from 0, without gaps.
    """
    ordered = np.sort(queries)
    places = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    discounts = (places < at) / np.log2(2 + places)
    top = pd.Series(grades).groupby(queries).transform("max").to_numpy()
    gains = np.exp2(grades - top) - np.exp2(-top)  # in each query's own unit, so none overflows
    ideal, *found = (
        np.bincount(ordered, discounts * gains[np.lexsort([-each, queries])])
        for each in (grades, *scores)
    )
    return np.divide(found, ideal, out=np.ones_like(found), where=ideal > 0)


def check_weights(weights: Any, rows: int) -> np.ndarray:
    """Return a valid weight for each row, which is 1 if `weights` is None."""
    weights = np.ones(rows) if weights is None else np.asarray(weights, float)
    if weights.shape != (rows,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"The {rows} rows need a finite, non-negative weight each, and not all may be 0. "
            f"Received weights of shape {weights.shape}, from {weights.min()} to {weights.max()}."
        )
    return weights


def _score_classes(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> Scores:
    classes = predicted.shape[1]
    predicted = predicted / predicted.sum(axis=1, keepdims=True)  # float32 sums are not quite 1
    scores = {
        "log_loss": metrics.log_loss(y, predicted, labels=range(classes), sample_weight=weights),
        "accuracy": metrics.accuracy_score(y, predicted.argmax(axis=1), sample_weight=weights),
    }
    if classes == len(np.unique(y)) == 2:
        scores["auc"] = metrics.roc_auc_score(y, predicted[:, 1], sample_weight=weights)
    errors = np.sum((predicted - (y[:, None] == np.arange(classes))) ** 2, axis=1)
    # By convention, the Brier score of two classes counts only one of their equal errors.
    return scores | {"brier": float(np.average(errors, 0, weights)) / (2 if classes == 2 else 1)}


def _own_loss(
    objective: Objective, y: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> Scores:
    """Return the loss of a regression under its name. Squared error has the RMSE, and no entry."""
    if _has_loss_of(objective, SquaredError) or objective.listwise or not weights.any():
        return {}
    if isinstance(objective, Quantile) and _has_loss_of(objective, Quantile):
        level = objective.quantile
        loss = metrics.mean_pinball_loss(y, predicted, sample_weight=weights, alpha=level)
        below = np.average(np.mean(y <= predicted, axis=1), 0, weights)
        return {"pinball_loss": loss, "share_below": float(below)}
    if isinstance(objective, Huber) and _has_loss_of(objective, Huber):
        losses = scipy.special.huber(objective.delta, predicted - y).mean(axis=1)
        return {"huber_loss": float(np.average(losses, 0, weights))}
    powers = {Poisson: 1.0, Tweedie: getattr(objective, "power", np.nan), Gamma: 2.0}
    for kind, power in powers.items():
        if _has_loss_of(objective, kind):
            return {f"{kind.__name__.lower()}_deviance": _deviance(y, predicted, weights, power)}
    if objective.link_name not in _INVERSE_LINKS:  # then predictions do not tell the raw scores
        return {}
    raw_scores = _INVERSE_LINKS[objective.link_name](predicted)
    tensors = (keras.ops.convert_to_tensor(each, "float32") for each in (y, raw_scores))
    losses = keras.ops.convert_to_numpy(objective.value(*tensors))
    return {"loss": float(np.average(losses, 0, weights))}


def _deviance(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray, power: float) -> float:
    if y.min() < 0 or (power == 2 and y.min() == 0):
        return np.nan
    means = predicted[:, 0].clip(_SMALLEST_MEAN)
    return metrics.mean_tweedie_deviance(y[:, 0], means, sample_weight=weights, power=power)


def _best_constant(objective: Objective, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the one prediction that has the least loss."""
    if not weights.any():
        return np.zeros(objective.num_classes or y.shape[1])
    if objective.num_classes:
        return np.average(y == np.arange(objective.num_classes), 0, weights)
    is_least_at_mean = any(
        _has_loss_of(objective, k) for k in (SquaredError, Poisson, Tweedie, Gamma)
    )
    if is_least_at_mean or objective.listwise:
        return np.average(y, 0, weights)
    if objective.in_units_of(1.0):  # only residuals matter, so centring keeps float32 exact enough
        center = np.median(y, axis=0)
        return center + objective.baseline(y - center, weights)
    raw_scores = keras.ops.convert_to_tensor(objective.baseline(y, weights)[None], "float32")
    return keras.ops.convert_to_numpy(objective.link(raw_scores))[0]


def _as_rates(
    totals: np.ndarray, weights: np.ndarray | None, exposure: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rates of the rows that have any exposure, and their weights."""
    weights = np.ones(len(totals)) if weights is None else np.asarray(weights, float)
    if exposure is None:
        return totals, weights
    is_exposed = exposure > 0
    return totals[is_exposed] / exposure[is_exposed, None], (weights * exposure)[is_exposed]


def _has_loss_of(objective: Objective, kind: type[Objective]) -> bool:
    """Return whether the objective is a `kind` whose loss no subclass has replaced."""
    return type(objective).value is kind.value
