"""Every row counts in a fit. An update that repeats what the model has learnt does no harm."""

import copy

import numpy as np
import pandas as pd
import pytest
from families import TINY, trees_alone

import keras_boostres as kb
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.fitted import updating
from keras_boostres.tabular.fitted.seen_rows import SeenRows

RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("eager_updates")


def orders(count, noise=1.0, shift=0.0):
    """The user says nothing of the target."""
    x = pd.DataFrame({"a": RNG.normal(size=count), "user": RNG.integers(150, size=count)})
    return x.assign(user=x["user"].map("u{}".format)), shift + noise * RNG.normal(size=count)


def as_rows(x, y):
    encoder = ColumnEncoder.fit(x, {}, False)
    encoded, y = encoder.encode(x, list(x)), np.asarray(y, float)[:, None]
    return encoder, Rows(*vars(encoded).values(), y, np.ones(len(y)))


X, Y = orders(400)


@pytest.fixture(scope="module")
def original():
    return kb.BoostResRegressor(**TINY).fit(X, Y)


@pytest.fixture
def fitted(original):
    return copy.deepcopy(original)


def test_orders_from_a_catalogue_are_learnt_and_the_summary_counts_their_copies():
    catalogue = pd.DataFrame({"product": [f"p{n}" for n in range(100)], "price": RNG.random(100)})
    carriers, ordered = RNG.choice(["van", "post"], 100), RNG.integers(100, size=3000)
    estimator = trees_alone(kb.BoostResClassifier(max_steps=20))
    estimator.fit(catalogue.iloc[ordered], carriers[ordered])
    assert estimator.score(catalogue, carriers) == 1
    assert list(estimator.validation_scores_) == ["model", "constant"]
    assert "100.0% of the held-out rows have a copy" in str(estimator.summary())


def test_held_out_rows_are_also_scored_without_the_copies_of_training_rows(original):
    new_x, new_y = orders(100)
    estimator = kb.BoostResRegressor(**TINY)
    estimator.fit(X, Y, eval_set=(pd.concat([X, new_x]), np.r_[Y, new_y]))
    scores = estimator.validation_scores_
    assert (scores["model"]["rows"], scores["without copies"]["rows"]) == (500, 100)
    errors = estimator.predict(new_x) - new_y
    assert scores["without copies"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert "80.0% of the held-out rows have a copy" in str(estimator.summary())
    assert "cop" not in str(original.summary())


def test_a_table_of_copies_is_remembered_and_one_of_coarse_rows_is_not():
    encoder, rows = as_rows(pd.concat([X] * 3), np.tile(Y, 3))
    assert SeenRows.of(encoder, rows).recognise(encoder, rows).all()
    assert SeenRows.of(*as_rows(X[["user"]], Y)) is None


def test_seen_rows_are_recognised_together_and_never_alone():
    encoder, rows = as_rows(*orders(4000))
    seen = SeenRows.of(encoder, rows[:1000])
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
