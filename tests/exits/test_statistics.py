"""The fits and the bound behind early exit, against scikit-learn, SciPy and repeated draws."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import Ridge

from keras_boostres.exits import calibration, fitting
from keras_boostres.exits.calibration import LOG_ODDS


def test_ridge_and_its_leave_one_out_predictions(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 5))
    x, y = 3 + (x - x.mean(0)) / x.std(0), x[:, :2] + rng.normal(size=(30, 2))
    monkeypatch.setattr(fitting, "_PENALTIES", np.array([0.1]))
    kernel, bias, held_out = fitting.ridge(x, y)
    reference = Ridge(0.1 * 30)
    np.testing.assert_allclose(x @ kernel + bias, reference.fit(x, y).predict(x), atol=1e-4)
    np.testing.assert_allclose(held_out[:1], reference.fit(x[1:], y[1:]).predict(x[:1]), atol=1e-4)


def test_an_exit_learns_a_curved_boundary_and_predicts_as_its_layer_does():
    x = np.random.default_rng(0).normal(100, [1, 50], (400, 2)).astype("float32")
    targets = ((x[:, :1] - 100) * (x[:, 1:] - 100) / 50).astype(float)
    exit = fitting.FittedExit.fit(x, targets, "sigmoid")
    assert np.mean((exit.held_out > 0) == (targets > 0)) > 0.9
    answers, scores = exit.as_layer(x[:0], targets[:0], "exit")(x)
    np.testing.assert_allclose(answers, special.expit(exit.logits(x)), atol=1e-4)
    np.testing.assert_allclose(scores, exit.scores(exit.logits(x)), atol=1e-2)


@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (1, "sigmoid")])
def test_temperature_scale_recovers_a_known_one(units, activation):
    logits = np.random.default_rng(0).normal(size=(50, units))
    assert fitting.temperature_scale(logits, 2.5 * logits, activation) == pytest.approx(2.5, 0.01)


@pytest.mark.parametrize(("rows", "limit"), [(298, 0.01), (299, 0.01), (1200, 0.02), (5000, 0.005)])
def test_the_mistakes_allowed_are_the_most_whose_bound_holds(rows, limit):
    def bound(mistakes):
        return stats.binomtest(mistakes, rows, alternative="less").proportion_ci(0.95).high

    allowed = calibration.mistakes_allowed(rows, limit)
    assert (allowed >= 0) == (rows >= calibration.rows_needed(limit)) == (rows != 298)
    assert bound(allowed + 1) > limit
    if allowed >= 0:
        assert calibration.Guarantee(limit, rows, allowed, False).bound == pytest.approx(
            bound(allowed)
        )
        assert bound(allowed) <= limit


def test_the_guarantee_holds_over_repeated_draws():
    """The scores are too sure of themselves, and the bound holds all the same."""
    rng, grid = np.random.default_rng(0), LOG_ODDS[::10]
    scores = rng.normal([0, 1, 2], 2, (100_000, 3))
    is_mistake = rng.random(scores.shape) < special.expit(-0.8 * scores)
    risks = {t: calibration.count_mistakes(scores, is_mistake, t) / len(scores) for t in grid}
    allowed = calibration.mistakes_allowed(600, 0.02)
    draws = rng.integers(len(scores), size=(300, 600))
    chosen = [calibration.lowest_threshold(scores[d], is_mistake[d], grid, allowed) for d in draws]
    realised = np.array([risks[threshold] for threshold in chosen])
    assert np.mean(realised > 0.02) <= 0.05
    assert np.median(realised) > 0.008  # and it is not kept by never stopping


def test_an_exit_that_costs_more_than_it_saves_is_dropped():
    scores = np.array([[1, 1, 1]] + 49 * [[0, 1, 1]] + 50 * [[0, 0, 1]])
    costs = fitting.Costs(np.ones(4), np.array([0.1, 0.1, 0.1]))
    assert costs.paying_exits(scores, 0.5) == [1, 2]
    assert costs.mean_time(scores, 0.5, [1, 2]) == pytest.approx((2.1 + 3.2) / 2)
    assert fitting.Costs(np.ones(4), np.array([np.inf, 1.5, 1.5])).paying_exits(scores, 0.5) == []


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("softmax", lambda z: special.softmax(z, -1)),
        ("log_softmax", lambda z: special.log_softmax(z, -1)),
        ("sigmoid", special.expit),
        ("linear", lambda z: z),
    ],
)
def test_the_activation_is_read_from_the_outputs_and_undone(activation, function):
    logits = np.random.default_rng(0).normal(size=(20, 3))
    logits -= logits.mean(axis=1, keepdims=True)
    assert calibration.activation_of(function(logits)) == activation
    np.testing.assert_allclose(
        calibration.logits_of(function(logits), activation), logits, atol=1e-9
    )
