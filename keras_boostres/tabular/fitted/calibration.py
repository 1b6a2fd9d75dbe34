"""A fitted table's quantiles and probabilities, and how recent rows renew them."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize
from scipy.special import log_softmax

from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import QuantileConfig
from keras_boostres.tabular.fitted.quantiles import ErrorDistribution, Outcomes, target_bounds
from keras_boostres.tabular.fitted.table import FittedTable, Labelled
from keras_boostres.tabular.folds import MIN_ROWS
from keras_boostres.tabular.task.monotone import feature_signs

_CLEARLY_WORSE = 1.2  # the ratio of two losses


def predict_quantiles(fitted: FittedTable, x: Any, levels: Sequence[float]) -> np.ndarray:
    """Return `(rows, levels)` quantiles, or `(rows, targets, levels)` for several targets."""
    rows = fitted.with_target_encoding(fitted.encode(x))
    predicted = fitted.targets.totals(fitted.model_outputs(rows.x), rows.exposure)
    quantiles = [
        distribution.quantiles(rows.x, rows.exposure, column, levels)
        for distribution, column in zip(error_distributions(fitted), predicted.T, strict=True)
    ]
    return quantiles[0] if len(quantiles) == 1 else np.stack(quantiles, axis=1)


def error_distributions(fitted: FittedTable) -> list[ErrorDistribution]:
    """Return each target's distribution, or raise ValueError if the model has none."""
    if fitted.error_distributions is None:
        raise ValueError(
            "This model knows none of its errors, from which quantiles and intervals come: it was "
            "fitted on too few rows, truncated, or saved by an early release. Fit it again, or "
            f"`calibrate` it, on {MIN_ROWS} rows or more."
        )
    return fitted.error_distributions


def outcomes_of(fitted: FittedTable, rows: Rows, outputs: np.ndarray) -> list[Outcomes]:
    """Pair each target with the model's `outputs` for it. The rows are target-encoded."""
    y, predicted = (fitted.targets.totals(each, rows.exposure) for each in (rows.y, outputs))
    return [Outcomes(rows, *pair) for pair in zip(y.T, predicted.T, strict=True)]


def fit_error_distributions(
    fitted: FittedTable,
    held_out: list[Outcomes],
    known_targets: np.ndarray,
    config: QuantileConfig,
    rng: np.random.Generator,
) -> list[ErrorDistribution]:
    """Fit a distribution for each target, within the bounds that the `known_targets` suggest."""
    signs = feature_signs(fitted.encoder, fitted.monotonic, held_out[0].rows.x.shape[1])
    constrained, distributions = np.flatnonzero(signs).tolist(), []
    for outcomes, y in zip(held_out, known_targets.T, strict=True):
        bounds = target_bounds(y, are_totals=fitted.encoder.exposure is not None)
        distributions.append(ErrorDistribution.fit(outcomes, bounds, constrained, config, rng))
    return distributions


def calibrate(fitted: FittedTable, data: Labelled, config: QuantileConfig) -> FittedTable:
    """Return the table with the quantiles or the probabilities that suit these recent rows."""
    rows = fitted.reader.read(data)
    rows = rows[rows.weights > 0]
    fitted.model.objective.check_labels(rows.y)
    if len(rows) < MIN_ROWS:
        raise ValueError(f"`calibrate` needs {MIN_ROWS} rows. Received: {len(rows)}.")
    is_seen = fitted.were_seen(rows)
    if were_learnt(fitted, rows[is_seen]):
        rows = rows[~is_seen]
    if len(rows) < MIN_ROWS:
        warnings.warn(
            "The model has learnt these rows, so they cannot calibrate it, and it is unchanged. "
            "Call `calibrate` with new rows, before any `partial_fit` on them.",
            stacklevel=3,
        )
        return fitted

    rows = fitted.with_target_encoding(rows)
    outputs = fitted.model_outputs(rows.x)
    if fitted.targets.classes is not None:
        weights = rows.weights / fitted.targets.weights_of(rows.y)
        temperature, offsets = _fit_platt_scaling(outputs, rows.y[:, 0].astype(int), weights)
        return dataclasses.replace(fitted, model=fitted.model.recalibrated(temperature, offsets))
    recent = outcomes_of(fitted, rows, outputs)
    if fitted.error_distributions is None:
        y, rng = fitted.targets.totals(rows.y, rows.exposure), np.random.default_rng(0)
        renewed = fit_error_distributions(fitted, recent, y, config, rng)
    else:
        pairs = zip(fitted.error_distributions, recent, strict=True)
        renewed = [distribution.renewed(outcomes, config) for distribution, outcomes in pairs]
    return dataclasses.replace(fitted, error_distributions=renewed)


def were_learnt(fitted: FittedTable, seen: Rows) -> bool:
    """Return whether the model has learnt these seen rows with the targets that they have now.

    Their targets have changed if it does clearly worse on them than it did on held-out rows.
    """
    if not len(seen):
        return False
    metric = "rmse" if fitted.targets.classes is None else "log_loss"
    held_out = (fitted.validation_scores or {}).get("model", {}).get(metric)
    if held_out is None:  # without a score to compare with, no change can be seen
        return True
    outputs = fitted.model_outputs(fitted.with_target_encoding(seen).x)
    is_worse = fitted.score(seen, outputs)["model"][metric] > _CLEARLY_WORSE * held_out
    return not is_worse


def _fit_platt_scaling(
    probabilities: np.ndarray, classes: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the temperature, and the offset of each class's logit, of the least log loss."""
    logits = np.log(probabilities + 1e-12)
    weights, is_true = weights / weights.mean(), classes[:, None] == np.arange(logits.shape[1])

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits * np.exp(-parameters[0])
        log_probabilities = log_softmax(scaled + parameters[1:], axis=1)
        residuals = weights[:, None] * (np.exp(log_probabilities) - is_true)
        gradient = np.r_[-np.sum(residuals * scaled), residuals.sum(axis=0)]
        # A standard normal prior keeps few rows, or an absent class, from moving much.
        loss = parameters @ parameters / 2 - weights @ log_probabilities[is_true]
        return loss, gradient + parameters

    start = np.zeros(1 + logits.shape[1])
    best = scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    return float(np.exp(best[0])), best[1:]
