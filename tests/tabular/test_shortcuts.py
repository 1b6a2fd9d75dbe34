"""What makes `fit` and `predict` quick changes no answer."""

import dataclasses
import threading
import types

import keras
import numpy as np
import pandas as pd
import pytest
from families import trees_alone

import keras_boostres as kb
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.layers.batched_ensemble import MonotoneEnsemble, ResNetDTBank
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.members import trees
from keras_boostres.tabular.task import budget
from keras_boostres.tabular.training import blend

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
    encoder.learn_categories(pd.concat([new] * 2), np.ones(2 * len(new), bool))
    assert np.nansum(encoder.encode(new, []).x - unseen) > 0


def test_predictions_follow_new_weights_in_the_same_trace_and_new_trees_in_another(monkeypatch):
    x, y = TABLE[["years"]], TABLE["years"]
    fitted = trees_alone(kb.BoostResRegressor(max_steps=5)).fit(x, y)
    with monkeypatch.context() as patch:
        patch.setattr(type(fitted.model_), "call", None)
        before = [fitted.predict(x[:count]) for count in (1, 7, 400)][-1]
        fitted.model_.baseline.assign_add([1.0])
        np.testing.assert_allclose(fitted.predict(x), before + 1, atol=1e-5)
    (layer,) = fitted.model_.members
    layer.thresholds.assign(-layer.thresholds.numpy())
    expected = in_chunks(fitted.model_, fitted.encode(x))[:, 0]
    assert np.abs(expected - (before + 1)).max() > 0.01
    np.testing.assert_allclose(fitted.predict(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ResNetDTBank(4, 2, num_trees=3, depth=2, width=4),
        lambda: MonotoneEnsemble(4, 2, monotonic_cst=[1, 0, -1], width=4, is_binary=True),
    ],
    ids=["resnet_dts", "monotone"],
)
def test_a_batched_ensembles_networks_are_independent(make):
    networks, x = make(), RNG.normal(size=(5, 2, 3)).astype("float32")
    networks.build((None, 3))
    for weight in networks.trainable_weights:
        weight.assign(RNG.normal(size=weight.shape))
    first, second = (keras.ops.convert_to_numpy(networks(x[:, group])) for group in range(2))
    np.testing.assert_allclose(networks.selected([3, 1])(x[:, 0]), first[:, [3, 1]], atol=1e-5)
    by_group = np.concatenate([first[:, :2], second[:, 2:]], axis=1)
    np.testing.assert_allclose(networks(x, training=True), by_group, atol=1e-5)


def test_weighted_rows_are_split_where_their_raw_values_are():
    x = RNG.lognormal(size=(4000, 1)).astype("float32")
    y, weights = x[:, 0] > 1, RNG.random(4000)
    fitted = trees_alone(kb.BoostResClassifier(max_steps=10)).fit(x, y, weights)
    assert fitted.score(x, y) > 0.995


def test_members_give_the_same_model_side_by_side_as_in_turn(monkeypatch, tiny_networks):
    x, predictions = RNG.normal(size=(200, 3)), []
    for cores in (1, 2):
        monkeypatch.setattr(blend, "_usable_cores", lambda answer=cores: answer)
        estimator = kb.BoostResRegressor(max_steps=2).fit(x[:19], x[:19, 0])
        assert len(estimator.model_.members) == 3
        predictions.append(estimator.predict(x))
    np.testing.assert_array_equal(*predictions)


def test_an_error_in_the_trees_stops_the_networks_beside_them(monkeypatch):
    monkeypatch.setattr(blend, "_usable_cores", lambda: 2)
    started, left = threading.Event(), []

    def grow(part):
        started.wait(60)
        raise FloatingPointError

    def train(part):
        started.set()
        part.cancelled.wait(60)
        left.append(part.seconds_left)

    jobs = [(types.SimpleNamespace(is_network=job is train), job) for job in (grow, train)]
    with pytest.raises(FloatingPointError):
        blend._run(jobs, budget.Budget())
    assert left == [0]


def test_a_time_limit_cuts_a_network_short(monkeypatch):
    clock = iter(range(10**6))  # a tenth of a second passes whenever anything looks
    monkeypatch.setattr(budget.time, "monotonic", lambda: next(clock) / 10)
    options = {"num_trees": 1, "depth": 1}
    estimator = kb.BoostResRegressor("dndf", model_options=options, max_steps=20, time_limit=2.5)
    estimator.fit(TABLE[["years"]], TABLE["years"])
    assert next(clock) < 20  # each step looks once


@pytest.mark.parametrize(("limit", "has_networks"), [(5, False), (15, True)])
def test_networks_join_if_there_is_time_to_trace_them(
    limit, has_networks, monkeypatch, tiny_networks
):
    monkeypatch.setattr(budget.time, "monotonic", lambda: 0.0)
    x = RNG.normal(size=(19, 3))
    fitted = kb.BoostResRegressor(time_limit=limit, max_steps=1).fit(x, x[:, 0])
    assert ("resnet_dts" in fitted.table_.plan) == has_networks


def test_trees_fill_a_short_time_limit_without_passing_it(monkeypatch):
    kind, clock = trees.ensemble.HistGradientBoostingRegressor, [0.0]
    fit = kind.fit

    def slow_fit(self, *arguments, **options):
        grown = getattr(self, "n_iter_", 0)
        fit(self, *arguments, **options)
        if self.warm_start:  # and so not the quantiles' few trees
            clock[0] += 0.3 + 0.05 * (self.n_iter_ - grown)  # binning, then growing
        return self

    monkeypatch.setattr(kind, "fit", slow_fit)
    monkeypatch.setattr(budget.time, "monotonic", lambda: clock[0])
    x = RNG.normal(size=(2400, 3))
    fitted = kb.BoostResRegressor(time_limit=10).fit(x, np.sin(3 * x).sum(1))
    assert fitted.model_.members[0].num_trees > 70  # of the 200 that ten seconds could hold
    assert clock[0] <= 10
