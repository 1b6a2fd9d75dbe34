"""Copies of rows are no new evidence, in a fit or in an update. Rows equal by chance are."""

import copy

import numpy as np
import pandas as pd
import pytest
from families import TINY

import keras_boostres as kb
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.fitted import updating
from keras_boostres.tabular.training import repeats

RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("eager_updates")


def orders(count, noise=1.0, shift=0.0):
    """The user says nothing of the target."""
    x = pd.DataFrame({"a": RNG.normal(size=count), "user": RNG.integers(150, size=count)})
    return x.assign(user=x["user"].map("u{}".format)), shift + noise * RNG.normal(size=count)


def as_rows(x, y, queries=None):
    encoder = ColumnEncoder.fit(x, {}, False)
    encoded, y = encoder.encode(x, list(x)), np.asarray(y, float)[:, None]
    return encoder, Rows(*vars(encoded).values(), y, np.ones(len(y)), queries, queries)


X, Y = orders(400)
SHOPS = pd.DataFrame({"shop": RNG.integers(300, size=2000)})
PRODUCTS = SHOPS.assign(size=SHOPS["shop"] / 7, weight=np.sin(SHOPS["shop"]))


@pytest.fixture(scope="module")
def original():
    return kb.BoostResRegressor(**TINY).fit(X, Y)


@pytest.fixture
def fitted(original):
    return copy.deepcopy(original)


@pytest.mark.parametrize(
    ("x", "y"), [(X, Y), (X, Y > 0), (X[["a"]], Y > 0), (X[["user"]], Y)], ids=range(4)
)
def test_copies_become_one_row_with_their_weight(x, y):
    times = 1 + np.arange(400) % 3
    copies = np.r_[np.arange(400), RNG.permutation(np.repeat(np.arange(400), times - 1))]
    encoder, rows = as_rows(x.iloc[copies], y[copies])
    merged = repeats.merge_copies(encoder, rows)
    np.testing.assert_array_equal(merged.x, rows.x[:400])
    np.testing.assert_array_equal(merged.weights, times)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (SHOPS, SHOPS["shop"] % 7),
        (PRODUCTS, RNG.random(2000) < 0.1),
        (SHOPS % 8 / 3, SHOPS["shop"] % 8),
        (pd.DataFrame(RNG.integers(2, size=(2000, 9))), RNG.integers(2, size=2000)),
    ],
    ids=["a lookup", "a product's attributes", "a few doses", "flags"],
)
def test_rows_that_are_equal_by_chance_stay_and_are_not_remembered(x, y):
    encoder, rows = as_rows(x.rename(columns=str), y)
    assert len(repeats.merge_copies(encoder, rows)) == 2000
    assert repeats.SeenRows.of(encoder, rows) is None


def test_copies_of_a_query_become_one():
    encoder, rows = as_rows(pd.concat([X, X]), np.r_[Y, Y], np.arange(800) // 8)
    merged = repeats.merge_copies(encoder, rows)
    np.testing.assert_array_equal(
        [merged.queries, merged.weights], [np.arange(400) // 8, [2] * 400]
    )


def test_an_eval_set_is_scored_without_training_rows_or_says_that_it_is_not():
    new_x, new_y = orders(30)
    estimator = kb.BoostResRegressor(**TINY)
    estimator.fit(pd.concat([X, X]), np.r_[Y, Y], eval_set=(pd.concat([X, new_x]), np.r_[Y, new_y]))
    assert estimator.validation_scores_["model"]["rows"] == 30
    assert estimator.table_.target_encoder.ridge.rows == 400
    assert "flatter" in str(estimator.fit(X, Y, eval_set=(X, Y)).summary())


def test_seen_rows_are_recognised_together_and_never_alone():
    encoder, rows = as_rows(*orders(4000))
    seen = repeats.SeenRows.of(encoder, rows[:1000])
    assert not seen.recognise(encoder, rows[1000:]).any()
    assert not seen.recognise(encoder, rows[:1]).any()
    matches = seen.recognise(encoder, rows)
    assert matches[:1000].all()
    assert matches[1000:].mean() == pytest.approx(1 / 8, abs=0.03)


def test_an_update_on_seen_rows_counts_nothing_and_shows_no_row_its_target(fitted, monkeypatch):
    passes, before = [], fitted.table_
    monkeypatch.setattr(
        updating, "train_one_pass", lambda _, rows, rate: passes.append((rows, rate))
    )
    fitted.partial_fit(X, Y).partial_fit(X, Y)
    assert fitted.table_.target_encoder is before.target_encoder
    assert fitted.table_.error_distributions[0].errors is before.error_distributions[0].errors
    (rows, first_rate), (_, second_rate) = passes
    assert np.corrcoef(fitted.encode(X)[:, 2], Y)[0, 1] > 0.4
    assert abs(np.corrcoef(rows.x[:, 2], Y)[0, 1]) < 0.15
    assert second_rate == first_rate / 4

    low, high = fitted.partial_fit(X, Y + 9).predict_interval(X).T
    assert passes[-1][1] == first_rate
    assert np.mean((low < Y + 9) & (high > Y + 9)) > 0.8


@pytest.mark.parametrize(
    ("batches", "rows", "noise", "shift"), [(1, 1000, 4, 0), (5, 100, 4, 0), (4, 150, 0.2, 3)]
)
def test_intervals_follow_the_rows_of_updates(fitted, batches, rows, noise, shift):
    for _ in range(batches):
        fitted.partial_fit(*orders(rows, noise, shift))
    x, y = orders(2000, noise, shift)
    low, high = fitted.predict_interval(x).T
    assert 0.86 < np.mean((low <= y) & (y <= high)) < 0.98


def test_no_bound_is_negative_until_a_target_has_been():
    fitted = kb.BoostResRegressor(**TINY).fit(X, np.exp(2 * Y) * (X["a"] > 0))
    assert copy.deepcopy(fitted).predict_interval(X, 0.95).min() == 0
    assert fitted.partial_fit(*orders(50, shift=-9)).predict_interval(X).min() < 0
