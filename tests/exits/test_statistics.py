"""The fits and the bound behind early exit, against scikit-learn, SciPy and repeated draws."""

import keras
import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from keras_boostres._outputs import OutputMeaning
from keras_boostres.exits import calibration, classes, fitting
from keras_boostres.exits.planning import Costs, Planner
from keras_boostres.exits.sampling import UserRows
from keras_boostres.exits.scheduler import Scheduler

LOGITS = OutputMeaning("softmax", "linear")


@pytest.mark.parametrize("width", [5, 200])
def test_ridge_and_its_leave_one_out_predictions(monkeypatch, width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, width))
    x, y = (x - x.mean(0)) / x.std(0), x[:, :2] + rng.normal(size=(80, 2))
    monkeypatch.setattr(fitting, "_PENALTIES", np.array([10.0]))
    kernel, bias, held_out, _ = fitting.ridge(x, y)
    reference = Ridge(10 * max(80, width))
    np.testing.assert_allclose(x @ kernel + bias, reference.fit(x, y).predict(x), atol=1e-4)
    np.testing.assert_allclose(held_out[:1], reference.fit(x[1:], y[1:]).predict(x[:1]), atol=1e-4)


@pytest.mark.parametrize("units", [2, 10, 600])
def test_an_exit_neither_spans_its_rows_nor_fits_them_much_better_than_others(units):
    """There are more features than rows, so an exit that was free to could learn each by heart."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 500)).astype("float32")
    y = (x @ rng.normal(size=(500, units)) / 20).astype("float32")
    is_member = np.arange(800) < 400
    exit, _ = fitting.fit_exit(x[:400], y[:400], LOGITS)
    errors = np.linalg.norm(fitting.logits_at(exit, x) - y, axis=1) / np.linalg.norm(y, axis=1)
    assert np.linalg.matrix_rank(exit.kernel.numpy()) <= 400 / 16
    assert np.median(errors[is_member]) > 0.8 * np.median(errors[~is_member])
    assert roc_auc_score(is_member, -np.linalg.norm(fitting.logits_at(exit, x) - y, axis=1)) < 0.65


def test_an_extreme_row_leaves_no_trace():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(201, 4)).astype("float32"), rng.normal(size=(201, 2)).astype("float32")
    y += x[:, :2]
    x[-1, 3] = 1e4
    with_it, without = (fitting.fit_exit(x[:n], y[:n], LOGITS)[0] for n in (201, 200))
    for ours, expected in zip(with_it.get_weights(), without.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (1, "sigmoid")])
def test_a_known_temperature_is_recovered(units, activation):
    logits = np.random.default_rng(0).normal(size=(100, units)).astype("float32")
    exit, _ = fitting.fit_exit(logits, logits, OutputMeaning(activation, "linear"))
    fitting.fit_temperature(exit, logits, 2.5 * logits)
    assert float(exit.sharpness) == pytest.approx(2.5, 0.01)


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


def test_totals_by_threshold_are_those_of_a_loop():
    rng = np.random.default_rng(0)
    scores, values = rng.integers(0, 9, (50, 3)).astype(float), rng.random((50, 3))
    scores[0, 0], grid = np.nan, np.arange(9.0, -2, -1)
    expected = [
        sum(
            row[passed.argmax()]
            for row, passed in zip(values, scores > t, strict=True)
            if passed.any()
        )
        for t in grid
    ]
    np.testing.assert_allclose(calibration.totals_by_threshold(scores, values, grid), expected)


@pytest.mark.parametrize("rare_share", [0.004, 0.3])
def test_the_bound_holds_and_a_rare_class_survives_over_repeated_draws_with_copies(rare_share):
    """The exit sees 40 features, and the model also a hidden one and a curve."""
    rng = np.random.default_rng(0)

    def score_of(x):
        return x[:, :4].sum(axis=1) + 0.1 * x[:, 0] ** 2 + 0.5 * x[:, 40]

    new = rng.normal(size=(50_000, 41)).astype("float32")
    cut = np.quantile(score_of(new), 1 - rare_share)

    def logits_of(x):
        return np.column_stack([0 * x[:, 0], score_of(x) - cut])

    stages = [
        lambda state: ([], state),
        lambda state: ([state["0"][:, :40]], state),
        lambda state: ([logits_of(state["0"])], {}),
    ]
    model, own = (
        keras.Sequential([keras.Input((41,)), keras.layers.Identity()]),
        logits_of(new).argmax(1),
    )
    risks, kept, stopped = [], [], []
    for _ in range(40):
        x = rng.permutation(np.repeat(rng.normal(size=(900, 41)), rng.integers(1, 4, 900), axis=0))
        rows = UserRows(model, x, None, 4096, calibration.Limit(0.02, False), verbose=0)
        planner = Planner(rows, model.inputs, LOGITS, {"float32": Scheduler(stages, ())})
        (exit,), plan, _ = planner.plan_fitted_exits("float32")
        answers, scores = map(np.asarray, exit(new[:, :40]))
        is_changed = (scores > plan.threshold) & (answers.argmax(1) != own)
        assert plan.guarantee.rows == 360
        risks.append(is_changed.mean())
        kept.append(1 - is_changed[own == 1].mean())
        stopped.append(np.mean(scores > plan.threshold))
    assert np.sum(np.array(risks) > 0.02) <= stats.binom.ppf(0.95, 40, 0.05)
    assert np.sum(np.array(kept) < 0.9) <= 1
    assert min(stopped) > 0.5  # None of this is kept by never stopping.


def test_an_exit_that_costs_more_than_it_saves_is_dropped():
    scores = np.array([[1, 1, 1]] + 49 * [[0, 1, 1]] + 50 * [[0, 0, 1]])
    costs = Costs(np.ones(4), np.array([0.1, 0.1, 0.1]), 1)
    assert costs.paying_exits(scores, 0.5) == [1, 2]
    assert costs.mean_time(scores, 0.5, [1, 2]) == pytest.approx((2.1 + 3.2) / 2)
    assert Costs(np.ones(4), np.full(3, 3.5), 1).paying_exits(scores, 0.5) == []


@pytest.mark.parametrize(
    ("meaning", "function"),
    [
        (("softmax", "softmax"), lambda z: special.softmax(z, -1)),
        (("softmax", "log_softmax"), lambda z: special.log_softmax(z, -1)),
        (("sigmoid", "sigmoid"), special.expit),
        (("softmax", "linear"), lambda z: z),
    ],
)
def test_an_activation_is_undone(meaning, function):
    logits = np.random.default_rng(0).normal(size=(20, 3))
    logits -= logits.mean(axis=1, keepdims=True)
    found = classes.logits_of(function(logits), OutputMeaning(*meaning))
    np.testing.assert_allclose(found, logits, atol=1e-5)


OWN = np.arange(300) % 3


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (OWN + 1, "from 0 to 2"),
        (OWN - 1, "from 0 to 2"),
        (OWN / 2, "from 0 to 2"),
        (np.array(["a", "b", "c"])[OWN], "from 0 to 2"),
        (np.eye(4)[OWN], "from 0 to 2"),
        (2 - OWN, "numbered otherwise"),
        (None, "needs labels"),
    ],
)
def test_labels_that_are_not_the_models_classes_are_refused(labels, message):
    choices = np.eye(3)[OWN][:, None]
    for right in (OWN, np.eye(3)[OWN], OWN[:, None].astype(float)):
        np.testing.assert_array_equal(classes.checked_labels(right, choices), OWN[:, None])
    with pytest.raises(ValueError, match=message):
        classes.checked_labels(labels, choices)
