"""How much `auto` spends on each member."""

import numpy as np
import pytest

import keras_boostres as kb
from keras_boostres.tabular.blend import fitting
from keras_boostres.tabular.members import BankMember, BoostedTreesMember, GrowNetMember, bank
from keras_boostres.tabular.members.boosted_trees import effort_for

RNG = np.random.default_rng(0)


def leave_out(monkeypatch, *kinds):
    for kind in kinds:
        monkeypatch.setattr(kind, "for_auto", lambda *_: None)


def give_weights(monkeypatch, weights):
    def weigh(task, trials, rows, loss):
        return np.c_[weights, np.ones(len(weights))], 1.0, np.zeros((len(rows), 1))

    monkeypatch.setattr(fitting, "_weigh_trials", weigh)


@pytest.fixture
def bank_runs(monkeypatch):
    """Each run's steps, and whether it starts untrained. A run only marks the bank as trained."""
    runs = []

    def run_steps(trainer, batches, budget, rate):
        runs.append((len(batches), not trainer.bank.head.numpy().any()))
        trainer.bank.head.assign(np.ones(trainer.bank.head.shape))

    monkeypatch.setattr(bank, "run_steps", run_steps)
    leave_out(monkeypatch, GrowNetMember)
    return runs


@pytest.mark.parametrize(("weight", "further"), [(0.1, 40), (0.6, 90), (1, 120)])
def test_the_bank_goes_on_longer_the_more_weight_it_earns(weight, further, bank_runs, monkeypatch):
    give_weights(monkeypatch, [1 - weight, 0, weight, 0, 0, 0])
    x = RNG.normal(size=(2100, 3))
    kb.BoostResRegressor(max_steps=120).fit(x, RNG.normal(size=2100))
    assert bank_runs == [(120, True), (further, False)]


def test_a_long_run_starts_anew_even_if_every_setting_is_kept(bank_runs, monkeypatch):
    give_weights(monkeypatch, [0.25] * 4)
    monkeypatch.setattr(bank, "_EFFORT_FOR_A_LONG_RUN", 0)
    x = RNG.normal(size=(2100, 3))
    kb.BoostResRegressor(boosted_trees=False, max_steps=120).fit(x, x[:, 0])
    assert bank_runs == [(120, True), (120, True)]


@pytest.mark.parametrize(("classes", "expected"), [(2, 0), (6, 5 * 700 / 35_000)])
def test_effort_counts_the_trees_of_every_class(classes, expected, monkeypatch):
    efforts = []

    def for_auto(task, budget, others):
        booster = BoostedTreesMember(task)
        booster.best_rounds = [90]
        efforts.append(effort_for(task, [booster]))

    leave_out(monkeypatch, GrowNetMember)
    monkeypatch.setattr(BankMember, "for_auto", for_auto)
    kb.BoostResClassifier().fit(RNG.normal(size=(700, 2)), np.arange(700) % classes)
    assert efforts == [pytest.approx(expected)]


@pytest.mark.parametrize(("rows", "trees"), [(300, 100), (3000, 50)])
def test_extra_trees_learn_from_gaps_within_a_bounded_size(rows, trees, monkeypatch):
    leave_out(monkeypatch, BankMember, GrowNetMember)
    give_weights(monkeypatch, [0, 1])
    x = RNG.normal(size=(rows + 200, 3))
    x[RNG.random(len(x)) < 0.4, 0] = np.nan
    y = np.isnan(x[:, 0]) + 0.01 * RNG.normal(size=len(x))
    fitted = kb.BoostResRegressor().fit(x[:rows], y[:rows])
    (forest,) = fitted.model_.members
    assert (forest.name, forest.num_trees) == ("extra_trees", trees)
    assert forest.num_leaves <= min(150_000, trees * rows // 2)  # no leaf is one row's
    assert fitted.score(x[rows:], y[rows:]) > 0.9


def test_a_long_run_gives_the_best_settings_several_different_networks(monkeypatch):
    give_weights(monkeypatch, [0.6, 0, 0.2, 0, 0.2])  # the bank's four, and GrowNet
    monkeypatch.setattr(bank, "_EFFORT_FOR_A_LONG_RUN", 0)
    x = RNG.normal(size=(2100, 3))
    fitted = kb.BoostResRegressor(boosted_trees=False, max_steps=3).fit(x, x[:, 0])
    np.testing.assert_allclose(fitted.model_.blend_weights, [0.2] * 5, rtol=1e-6)
    scores = fitted.model_.member_scores(fitted.encode(x[:1]))
    assert len(np.unique(scores)) == 5


@pytest.mark.parametrize(("noise", "second"), [(0, "deep"), (30, "shallow")])
def test_the_second_booster_suits_the_tables_noise(noise, second, monkeypatch):
    leave_out(monkeypatch, BankMember, GrowNetMember)
    names, tried = [], fitting.tried

    def noting(splits, member, budget):
        trial = tried(splits, member, budget)
        names.append(member.name)
        return trial

    monkeypatch.setattr(fitting, "tried", noting)
    x = RNG.normal(size=(3100, 3))
    kb.BoostResRegressor(max_steps=50).fit(x, x.sum(1) + noise * RNG.normal(size=3100))
    assert names == ["boosted_trees", f"{second}_boosted_trees"]
