"""Monotone constraints hold for every input, on data that pulls the other way."""

import pickle

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import trees_alone
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingRegressor

import keras_boostres as kb
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.tabular.task.monotone import make_monotone

RNG = np.random.default_rng(0)
SIGNS = {"debt": 1, "age": -1}


def applicants(count):
    """`age` is whole numbers that repeat, which would otherwise be target-encoded as codes."""
    return pd.DataFrame(
        {
            "debt": np.where(RNG.random(count) < 0.05, np.nan, RNG.normal(size=count)),
            "age": RNG.integers(20, 60, count),
            "town": RNG.choice([f"t{n}" for n in range(35)], count),
            "free": RNG.normal(size=count),
        }
    )


def risk(x):
    debt = x["debt"].fillna(0)
    return (debt + 2 * np.sin(4 * debt) + x["age"] % 2 - x["age"] / 20 + x["free"]).to_numpy()


X = applicants(900)
SWEEPS = {"debt": np.r_[-1e6, np.linspace(-3, 3, 40), 1e6], "age": np.r_[-50, 18:62, 500]}


def assert_monotone(predict):
    for name, values in SWEEPS.items():
        rows = X[:12].loc[np.repeat(range(12), len(values))].assign(**{name: np.tile(values, 12)})
        steps = SIGNS[name] * np.diff(predict(rows).reshape(12, len(values), -1), axis=1)
        assert steps.min() > -1e-5
    assert np.ptp(predict(X[:12])) > 0


def test_a_classifier_keeps_to_them_through_updates_calibration_and_export(tmp_path, eager_updates):
    y = risk(X) > -1.5
    fitted = kb.BoostResClassifier(monotonic_cst=SIGNS, max_steps=3)
    fitted.fit(X[:19], y[:19])  # so few rows keep every member
    assert [layer.name for layer in fitted.model_.members] == ["boosted_trees", "monotone_networks"]
    for weight in fitted.model_.trainable_weights:  # whatever training may do to them
        weight.assign(weight + RNG.normal(0, 0.3, weight.shape))
    fitted.partial_fit(X[19:500], ~y[19:500]).calibrate(X[500:], ~y[500:])
    loaded = pickle.loads(pickle.dumps(fitted))
    assert loaded.monotonic_cst == SIGNS
    assert "as it rises, P(True) never rises" in str(loaded.summary())
    assert_monotone(lambda rows: loaded.predict_proba(rows)[:, 1])
    assert [len(kb.truncate(loaded, 1).model_.members), loaded.model_.count_stages()] == [2, 3]

    serve = tf.saved_model.load(loaded.export(tmp_path)).signatures["serving_default"]

    def served(rows):
        cells = rows.astype({"age": float})
        request = {name: tf.constant(np.array(cells[name].tolist())) for name in cells}
        return serve(**request)["probabilities"].numpy()[:, 1]

    assert_monotone(served)


@pytest.mark.filterwarnings("ignore:.*column .debt. is missing")  # a sweep repeats a few rows
@pytest.mark.parametrize("objective", ["squared_error", "quantile"])
def test_a_regression_and_its_quantiles_keep_to_them(objective):
    x = applicants(2400)
    y = risk(x) + RNG.normal(size=2400) * np.exp(-x["debt"].fillna(0))
    estimator = kb.BoostResRegressor(objective=objective, monotonic_cst=[1, -1, 0, 0], max_steps=30)
    fitted = trees_alone(estimator).fit(x, y)
    assert fitted.table_.target_encoder.columns == ["town"]
    assert fitted.score(x, y) > 0.15
    assert_monotone(fitted.predict)
    assert_monotone(lambda rows: fitted.predict_quantiles(rows, [0.02, 0.5, 0.98]))


def test_a_boolean_can_be_constrained_and_free_columns_still_set_the_spread():
    x = pd.DataFrame({"late": RNG.random(2400) < 0.5, "free": RNG.normal(size=2400)})
    y = np.sign(x["free"]) * x["late"] + RNG.normal(size=2400) * np.where(x["free"] > 0, 4, 1)
    fitted = trees_alone(kb.BoostResRegressor(monotonic_cst={"late": 1}, max_steps=30)).fit(x, y)
    late, punctual = (fitted.predict_quantiles(x.assign(late=each)) for each in (True, "FALSE"))
    assert (late - punctual).min() > -1e-5
    assert (late - punctual).max() > 0.2
    widths = late[:, -1] - late[:, 0]
    assert widths[x["free"] > 0].mean() > 2 * widths[x["free"] < 0].mean()


@given(st.integers(0, 999), st.sampled_from([1, -1]))
def test_any_leaves_are_made_monotone_and_monotone_ones_stay(free_trees, seed, sign):
    rng = np.random.default_rng(seed)
    free_trees.leaf_values.assign(rng.normal(size=free_trees.leaf_values.shape))
    make_monotone(free_trees, np.array([sign, 0]))
    once = free_trees.leaf_values.numpy().copy()
    grid = np.stack(np.meshgrid(np.linspace(-3, 3, 30), rng.normal(size=9)), -1).astype("float32")
    predictions = in_chunks(free_trees, grid.reshape(-1, 2)).reshape(9, 30)
    assert (sign * np.diff(predictions)).min() >= -1e-6
    assert np.ptp(predictions) > 0
    make_monotone(free_trees, np.array([sign, 0]))
    np.testing.assert_array_equal(free_trees.leaf_values.numpy(), once)


@pytest.fixture(scope="module")
def free_trees():
    x = RNG.normal(size=(400, 2))
    source = HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=5)
    return kb.from_trees(source.fit(x, np.sin(3 * x).sum(axis=1))).layers[1]


@pytest.mark.parametrize(
    ("options", "classes", "message"),
    [
        ({"monotonic_cst": {"town": 1}}, 2, "cannot constrain 'town': it is read as category"),
        ({"monotonic_cst": {"debt": 1}}, 3, r"\['debt'\] needs a regression or two classes"),
        ({"monotonic_cst": {"dept": 1}}, 2, "no column 'dept'"),
        ({"monotonic_cst": {"debt": 2}}, 2, "must give 1, -1 or 0"),
        ({"monotonic_cst": [1, 0]}, 2, "each of the 4 columns"),
        ({"monotonic_cst": SIGNS, "model": "grownet"}, 2, "needs model='auto'"),
    ],
)
def test_what_cannot_be_constrained_is_refused_by_name(options, classes, message):
    with pytest.raises(ValueError, match=message):
        kb.BoostResClassifier(**options).fit(X, np.arange(len(X)) % classes)
