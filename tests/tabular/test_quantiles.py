"""Quantiles, intervals and `calibrate`, against distributions that are known."""

import copy

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.stats
from families import TINY, trees_alone
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import mean_pinball_loss

import keras_boostres as kb
from keras_boostres.tabular.fitted.quantiles import target_bounds

RNG = np.random.default_rng(0)
LEVELS = [0.05, 0.5, 0.95]


def sales(count, growth=1.0):
    """Return rows, skewed targets, and their true distributions. Wild shops vary more."""
    x = pd.DataFrame({"size": RNG.uniform(0, 2, count), "wild": RNG.integers(2, size=count)})
    truth = scipy.stats.lognorm(0.15 + 0.5 * x["wild"], scale=growth * np.exp(x["size"]))
    return x, truth.rvs(random_state=RNG), truth


@pytest.fixture(scope="module")
def regressor():
    return trees_alone(kb.BoostResRegressor(max_steps=60)).fit(*sales(8000)[:2])


def test_quantiles_are_close_to_the_true_ones_for_calm_and_wild_rows(regressor):
    x, y, truth = sales(4000)
    quantiles = regressor.predict_quantiles(x, LEVELS)
    for level, each in zip(LEVELS, quantiles.T, strict=True):
        assert np.mean(y <= each) == pytest.approx(level, abs=0.1 * (level * (1 - level)) ** 0.5)
        best = mean_pinball_loss(y, truth.ppf(level), alpha=level)
        assert mean_pinball_loss(y, each, alpha=level) < 1.12 * best
    low, middle, high = quantiles[x["wild"] == 1].T
    assert np.median((high - middle) / (middle - low)) > 1.5
    np.testing.assert_allclose(regressor.predict_interval(x, 0.9), quantiles[:, [0, 2]])


@given(st.lists(st.floats(0.005, 0.995), min_size=2, max_size=9), st.floats(-1e3, 1e3))
def test_quantiles_never_cross_or_leave_the_targets_range(regressor, levels, size):
    quantiles = regressor.predict_quantiles({"size": [size, 1.0], "wild": [1, 0]}, levels)
    assert np.diff(quantiles[:, np.argsort(levels)]).min() >= 0
    assert quantiles.min() >= 0


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (RNG.normal(size=99), [-np.inf, np.inf]),
        (RNG.lognormal(5, size=99), [0, np.inf]),
        (-RNG.lognormal(size=99), [-np.inf, 0]),
        (RNG.random(99), [0, 1]),
        (RNG.normal(70, 8, 999), [0, np.inf]),
        (100 * RNG.beta(3, 1, 999), [0, 100]),
        (RNG.integers(1, 6, 99), [1, 5]),
        (np.minimum(RNG.uniform(200, 600, 99), 500), [0, 500]),
    ],
    ids=["signed", "prices", "losses", "fractions", "pulses", "percentages", "ratings", "capped"],
)
def test_a_targets_bounds(y, expected):
    assert target_bounds(y, are_totals=False) == expected


@pytest.mark.parametrize("rows", [300, 1200])
def test_calibrate_follows_a_drift_and_leaves_the_predictions(regressor, rows):
    x, y, _ = sales(3000, growth=1.6)

    def coverage(estimator):
        low, high = estimator.predict_interval(x, 0.9).T
        return np.mean((low <= y) & (y <= high))

    renewed = copy.deepcopy(regressor).calibrate(*sales(rows, growth=1.6)[:2])
    assert coverage(regressor) < 0.65
    assert coverage(renewed) == pytest.approx(0.9, abs=0.04)
    np.testing.assert_array_equal(renewed.predict(x), regressor.predict(x))


def test_calibrate_follows_a_change_in_the_rate_of_a_class_but_not_rows_that_were_learnt():
    x = RNG.normal(size=(5000, 1))
    chance = expit(2 * x[:, 0] - np.where(np.arange(5000) < 2000, 0, 1.5))
    y = RNG.random(5000) < chance
    fitted = trees_alone(kb.BoostResClassifier(max_steps=40)).fit(x[:2000], y[:2000])
    before = fitted.predict_proba(x[2000:])[:, 1]
    with pytest.warns(UserWarning, match="has learnt these rows"):
        fitted.calibrate(x[:2000], y[:2000])
    for part in (slice(2000, 2200), slice(2200, None)):
        fitted.calibrate(x[part], y[part])
    after = copy.deepcopy(fitted).predict_proba(x[2000:])[:, 1]
    assert np.abs(before - chance[2000:]).mean() > 0.15
    assert np.abs(after - chance[2000:]).mean() < 0.07


def test_quantiles_follow_sample_weights():
    x, is_high = RNG.normal(size=(2000, 1)), RNG.random(2000) < 0.5
    y, weights = RNG.normal(size=2000) + 10 * is_high, np.where(is_high, 0.02, 1)
    fitted = trees_alone(kb.BoostResRegressor(max_steps=3)).fit(x, y, weights)
    shares = np.average(y[:, None] <= fitted.predict_quantiles(x), 0, weights)
    np.testing.assert_allclose(shares, [0.1, 0.5, 0.9], atol=0.07)


def test_a_level_that_the_held_out_rows_cannot_support_is_refused(regressor, tmp_path):
    x = sales(5)[0]
    for request in (
        lambda: regressor.predict_interval(x, 0.998),
        lambda: regressor.predict_quantiles(x, [0.5, 0.999]),
        lambda: regressor.export(tmp_path, quantiles=[0.001]),
    ):
        with pytest.raises(ValueError, match="2,000 held-out rows support levels from"):
            request()


def test_a_few_heavy_rows_support_no_interval(regressor):
    weights = np.r_[np.full(5, 1e4), np.ones(295)]
    renewed = copy.deepcopy(regressor).calibrate(*sales(300)[:2], weights)
    with pytest.raises(ValueError, match="The 5 held-out rows"):
        renewed.predict_interval(sales(5)[0], 0.9)


def test_bad_requests_are_named(regressor):
    x, y, _ = sales(5)
    for levels in ([10, 50, 90], [], ["0.5"], [0.0], [np.nan]):
        with pytest.raises(ValueError, match="between 0 and 1"):
            regressor.predict_quantiles(x, levels)
    with pytest.raises(ValueError, match="needs 20 rows"):
        regressor.calibrate(x, y)
    with pytest.raises(ValueError, match="knows none of its errors"):
        kb.truncate(regressor, 1).predict_quantiles(x)


def test_each_of_several_targets_has_quantiles_explanations_and_an_export(tmp_path):
    x = pd.DataFrame({"a": RNG.normal(size=2600), "b": RNG.normal(size=2600)})
    y = np.c_[1e4 * RNG.normal(size=2600), RNG.random(2600)]
    named = pd.DataFrame(y, columns=["units", "margin"])
    fitted = kb.BoostResRegressor(**TINY).fit(x[:1600], named[:1600])
    fitted.calibrate(x[1600:2000], named[1600:2000][["margin", "units"]])
    quantiles = fitted.predict_quantiles(x[2000:], [0.2, 0.8])
    shares = np.mean(y[2000:, :, None] <= quantiles, axis=0)
    np.testing.assert_allclose(shares, [[0.2, 0.8]] * 2, atol=0.07)

    explained = fitted.explain(x[:3])
    assert list(explained["margin"]) == ["baseline", "a", "b"]
    sums = np.transpose([explained[target].sum(axis=1) for target in named])
    np.testing.assert_allclose(sums, fitted.predict(x[:3]), rtol=1e-4)

    file = fitted.export(tmp_path / "model.onnx", "onnx", quantiles=[0.2, 0.8])
    request = {name: x[name][2000:].to_numpy() for name in x}
    (served,) = onnxruntime.InferenceSession(file).run(["quantiles"], request)
    np.testing.assert_allclose(served, quantiles, rtol=1e-4, atol=1e-4)
