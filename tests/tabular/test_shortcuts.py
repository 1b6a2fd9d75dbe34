"""What makes `fit` and `predict` quick changes no answer."""

import dataclasses
import functools
import threading
import types

import keras
import numpy as np
import pandas as pd
import pytest

import keras_boostres as kb
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.layers.resnet_dt_bank import ResNetDTBank
from keras_boostres.tabular import budget
from keras_boostres.tabular.blend import runs
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.members import boosted_trees

SECONDS_A_NETWORK = budget._SECONDS_A_NETWORK  # before conftest.py raises it
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "real": RNG.normal(size=400).astype("float32"),
        "code": RNG.integers(60, size=400),
        "digits": RNG.integers(-50, 50, 400).astype(str),
        "price": [f"${value:,.2f}" for value in RNG.lognormal(7, 1, 400)],
        "city": RNG.choice(["Oslo", "oslo ", "Lima", "NA", "1", "1.0"], 400),
        "dose": pd.Categorical(RNG.choice([0.1, 0.25], 400).astype("float32")),
        "size": pd.Categorical(RNG.choice(["s", "l"], 400), ["s", "l"], ordered=True),
        "flag": pd.array(RNG.random(400) < 0.5, "boolean"),
        "count": pd.array(RNG.integers(5, size=400), "Int64"),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(900, size=400), "D"),
        "note": [" ".join(RNG.choice(["red", "old", "big", "car", "van"], 4)) for _ in range(400)],
        "years": RNG.random(400),
    }
)
TABLE = TABLE.mask((RNG.random(TABLE.shape) < 0.15) & (TABLE.columns != "years"))


def test_one_row_is_encoded_as_it_is_in_a_table():
    encoder = ColumnEncoder.fit(TABLE, {}, True, exposure="years")
    keyed = ["code", "digits", "city", "note"]
    whole = encoder.encode(TABLE, keyed)
    for row in [*range(40), 0]:
        alone = encoder.encode(TABLE.iloc[[row], ::-1].rename(columns=str.upper), keyed)
        np.testing.assert_equal(dataclasses.asdict(alone), dataclasses.asdict(whole[[row]]))
    with pytest.raises(ValueError, match="infinite"):
        encoder.encode(TABLE[:1].assign(real=np.inf), keyed)

    new = TABLE[:1].assign(city="Quito")
    unseen = encoder.encode(new, []).x
    encoder.learn_categories(pd.concat([new] * 2))
    assert np.nansum(encoder.encode(new, []).x - unseen) > 0


def test_predictions_follow_new_weights_in_the_same_trace_and_new_trees_in_another(monkeypatch):
    x, y = TABLE[["years"]], TABLE["years"]
    fitted = kb.BoostResRegressor(max_steps=5, time_limit=40).fit(x, y)
    with monkeypatch.context() as patch:
        patch.setattr(type(fitted.model_), "call", None)
        before = [fitted.predict(x[:count]) for count in (1, 7, 400)][-1]
        fitted.model_.baseline.assign_add([1.0])
        np.testing.assert_allclose(fitted.predict(x), before + 1, atol=1e-5)
    (trees,) = fitted.model_.members
    trees.thresholds.assign(-trees.thresholds.numpy())
    expected = in_chunks(fitted.model_, fitted.encode(x))[:, 0]
    assert np.abs(expected - (before + 1)).max() > 0.01
    np.testing.assert_allclose(fitted.predict(x), expected, atol=1e-6)


def test_a_banks_selected_networks_predict_as_they_did():
    bank, x = ResNetDTBank(4, 2, num_trees=3, depth=2, width=4), RNG.normal(size=(5, 3))
    bank.build(x.shape)
    bank.set_weights([RNG.random(weight.shape) for weight in bank.weights])
    expected, actual = (
        keras.ops.convert_to_numpy(layer(x)) for layer in (bank, bank.selected([1, 3]))
    )
    np.testing.assert_allclose(actual, expected[:, [1, 3]], rtol=1e-5)


def test_weighted_rows_are_split_where_their_raw_values_are():
    x = RNG.lognormal(size=(4000, 1)).astype("float32")
    y, weights = x[:, 0] > 1, RNG.random(4000)
    assert len(np.unique(boosted_trees._on_quantiles(x))) == 255
    fitted = kb.BoostResClassifier(max_steps=10, time_limit=40).fit(x, y, weights)
    assert fitted.score(x, y) > 0.995


def test_networks_give_the_same_model_side_by_side_as_in_turn(monkeypatch):
    x, predictions = RNG.normal(size=(2000, 3)), []
    for has_cores in (False, True):
        monkeypatch.setattr(runs, "_has_spare_cores", lambda answer=has_cores: answer)
        estimator = kb.BoostResRegressor(boosted_trees=False, max_steps=4).fit(x[:19], x[:19, 0])
        assert len(estimator.model_.members) == 2
        predictions.append(estimator.predict(x))
    np.testing.assert_array_equal(*predictions)


def test_an_error_in_one_network_stops_the_one_beside_it(monkeypatch):
    monkeypatch.setattr(runs, "_has_spare_cores", lambda: True)
    members = [types.SimpleNamespace(cost=cost, reads_expansion=True) for cost in (1, 2)]
    started, left = threading.Event(), []

    def run(member, part):
        if member.cost == 2:
            started.wait(60)
            raise FloatingPointError
        started.set()
        part.cancelled.wait(60)
        left.append(part.seconds_left)

    with pytest.raises(FloatingPointError):
        runs.for_each(members, run, budget.Budget())
    assert left == [0]


def test_a_time_limit_of_15_seconds_has_room_for_a_network(monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS_A_NETWORK", SECONDS_A_NETWORK)
    monkeypatch.setattr(budget.time, "monotonic", lambda: 0.0)
    x = RNG.normal(size=(19, 3))
    fitted = kb.BoostResRegressor(time_limit=15, max_steps=2).fit(x, x[:, 0])
    assert "resnet_dt_bank" in [member.name for member in fitted.model_.members]


def test_trees_fill_a_short_time_limit_without_passing_it(monkeypatch):
    kind, clock = boosted_trees.HistGradientBoostingRegressor, [0.0]
    fit = kind.fit

    @functools.wraps(fit)
    def slow_fit(self, *arguments, **options):
        grown = getattr(self, "n_iter_", 0)
        fit(self, *arguments, **options)
        if self.warm_start:  # not the intervals' few trees
            clock[0] += 1 + 0.05 * (self.n_iter_ - grown)  # binning, then growing
        return self

    monkeypatch.setattr(kind, "fit", slow_fit)
    monkeypatch.setattr(budget.time, "monotonic", lambda: clock[0])
    x = RNG.normal(size=(2400, 3))
    fitted = kb.BoostResRegressor(time_limit=30).fit(x, np.sin(3 * x).sum(1))
    assert fitted.model_.members[0].num_trees > 200
    assert clock[0] <= 30
