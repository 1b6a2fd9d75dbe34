"""Awkward tables, failures halfway, and state that two objects must not share."""

import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import FIXTURES, SHIFTS, TINY, trees_alone
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

import keras_boostres as kb
from keras_boostres.layers.batched_ensemble import ResNetDTBank
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.columns.targets import Targets
from keras_boostres.tabular.config import BinsConfig
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.folds import roles_in
from keras_boostres.tabular.members.training import feature_weights
from keras_boostres.tabular.task.task import make_task
from keras_boostres.tabular.training.blend_weights import selection_loss

X = np.random.default_rng(0).normal(size=(60, 2))
ONE_STEP = TINY | {"max_steps": 1}


def test_counts_may_all_be_zero_in_a_fold_or_in_what_it_holds_out():
    y = np.arange(60) < 2
    for split in [(np.arange(30), np.arange(30, 60)), (np.arange(30, 60), np.arange(30))]:
        estimator = kb.BoostResRegressor(objective="poisson", cv=[split], max_steps=2)
        predicted = trees_alone(estimator).fit(X, y).predict(X)
        assert predicted.mean() == pytest.approx(y.mean(), rel=0.3)


@pytest.mark.parametrize("flags", [0, 30])
def test_flags_take_no_bins_from_the_other_numbers(flags):
    rng = np.random.default_rng(0)
    numbers = np.c_[rng.normal(size=(400, 2)), rng.integers(2, size=(400, flags))]
    table = pd.DataFrame(numbers).rename(columns=str)
    encoder = ColumnEncoder.fit(table, {}, False)
    rows = Rows(*vars(encoder.encode(table)).values(), numbers[:, :1], np.ones(400))
    config = BinsConfig(max_bins=99, max_bins_in_all=16, rows_a_bin=1)
    task = make_task(kb.objectives.SquaredError(), encoder, None, rows, [], {}, config, rng)
    expansion = task.expansion
    assert len(expansion.numeric) == 2 + flags
    assert np.bincount(expansion.sources[expansion.kinds == "bin"]).tolist() == [8, 8]


def test_networks_can_learn_a_new_category_though_the_first_column_is_useless():
    expansion = FeatureExpansion.fit(np.ones((4, 2)), {}, {1: 1}, spare=1)
    importances = np.array([1e-9, 1])[expansion.sources]
    weights = feature_weights(types.SimpleNamespace(expansion=expansion), importances, 0.5, 1)
    assert weights[0] < 0.01
    assert weights[-1] > 0.5


def test_a_class_that_the_first_rows_lack_keeps_its_weight():
    targets = Targets.of_classes(["a", "b"], ["a", "b", "c"], {"c": 5})
    assert targets.class_weights.tolist() == [1, 1, 5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [[0, 0, 1], [1, 1, 1]])
def test_auc_prefers_the_better_predictor_when_the_held_out_rows_lack_a_class(y):
    right = 0.1 + 0.7 * np.eye(3)[y]
    loss = selection_loss("auc", kb.objectives.Multiclass(3))
    rows = Rows(right, right, np.ones(3), np.c_[y], np.ones(3))
    assert loss(rows, np.stack([(1 - right) / 2, right])).argmin() == 1


def test_a_class_that_a_fold_lacks_does_not_flatten_the_probabilities():
    y, split = np.where(np.arange(60) < 5, 2, X[:, 0] > 0), (np.arange(20, 60), np.arange(20))
    fitted = trees_alone(kb.BoostResClassifier(cv=[split], max_steps=10)).fit(X, y)
    assert fitted.predict_proba(X)[np.arange(5, 60), y[5:]].mean() > 0.75


def test_any_whole_number_of_folds_keeps_groups_together():
    groups = np.arange(60) % 6
    roles = roles_in(np.int64(3), X, X[:, 0], groups, False)
    assert (pd.DataFrame(roles).groupby(groups).nunique() == 1).all(axis=None)


def test_an_eval_sets_labels_are_checked():
    estimator = kb.BoostResRegressor(**ONE_STEP, objective="gamma")
    with pytest.raises(ValueError, match="must be positive"):
        estimator.fit(X[:30], np.exp(X[:30, 0]), eval_set=(X[30:], X[30:, 0]))


def test_later_rows_need_every_target():
    new = kb.BoostResRegressor(**ONE_STEP).fit(X[:19], X[:19] * [1, 100])
    for fitted, x in [(new, X), (kb.load(FIXTURES / "regressor_4.keras"), SHIFTS)]:
        for method in (fitted.partial_fit, fitted.calibrate):
            with pytest.raises(ValueError, match="2 targets"):
                method(x, np.arange(len(x)))


def test_an_init_model_needs_as_many_targets_as_the_table():
    one = HistGradientBoostingRegressor(max_iter=2).fit(X, X[:, 0])
    two = RandomForestRegressor(2, max_depth=1).fit(X, X)
    for source, y in [(one, X), (two, X[:, 0])]:
        with pytest.raises(ValueError, match="`init_model` predicts"):
            kb.BoostResRegressor(init_model=source, max_steps=1).fit(X, y)


def test_constraints_in_a_series_keep_their_names_in_a_file(tmp_path):
    x, signs = pd.DataFrame(X, columns=["a", "b"]), pd.Series({"b": -1, "a": 1})
    estimator = trees_alone(kb.BoostResRegressor(monotonic_cst=signs, max_steps=1))
    estimator.fit(x, x["a"]).save(tmp_path / "model.keras")
    assert kb.load(tmp_path / "model.keras").monotonic_cst == {"b": -1, "a": 1}


def test_the_inner_model_is_saved_without_a_record_that_may_be_out_of_date(tmp_path):
    loaded = kb.load(FIXTURES / "regressor.keras")
    for _ in range(2):
        loaded.model_.save(tmp_path / "inner.keras")
        assert isinstance(kb.load(tmp_path / "inner.keras"), keras.Model)
        loaded.save(tmp_path / "whole.keras")


def test_an_update_that_fails_halfway_changes_nothing(monkeypatch, eager_updates):
    def state():
        model = fitted.model_
        variables = [*model.weights, *model.optimizer.variables]
        return [model.rows_in_last_update, *(np.array(each.numpy()) for each in variables)]

    def fail(*_):
        raise KeyboardInterrupt

    fitted = trees_alone(kb.BoostResRegressor(max_steps=1)).fit(X[:30], X[:30, 0])
    fitted.partial_fit(X[30:31], [9.0])
    before = state()
    monkeypatch.setattr(type(fitted.table_.seen_rows), "after", fail)
    with pytest.raises(KeyboardInterrupt):
        fitted.partial_fit(X[31:], X[31:, 0])
    np.testing.assert_equal(state(), before)


def test_a_member_without_stages_stays_whole_in_a_truncated_blend():
    fitted = trees_alone(kb.BoostResRegressor(max_steps=4)).fit(X[:19], X[:19, 0])
    model, linear = fitted.model_, keras.layers.Dense(1, dtype="mixed_float16")
    linear.build((None, model.expansion.width))
    blend = TableModel(model.objective, model.expansion, [*model.members, linear])
    blend.build((None, 2))
    shorter, x = kb.truncate(blend, 1), fitted.encode(X)
    assert (blend.count_stages(), shorter.count_stages()) == (4, 1)
    np.testing.assert_array_equal(shorter.member_scores(x)[:, 1], blend.member_scores(x)[:, 1])


def test_a_model_made_under_a_strategy_keeps_learning_after_calibrate():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with strategy.scope():
        fitted = trees_alone(kb.BoostResClassifier(max_steps=1)).fit(X[:19], X[:19, 0] > 0)
    before = fitted.calibrate(X[19:], X[19:, 0] > 0).predict_proba(X)
    assert fitted.model_.distribute_strategy is strategy
    assert (fitted.partial_fit(X, X[:, 0] > 0).predict_proba(X) != before).any()


@pytest.mark.parametrize(
    ("saved", "loaded"), [("mixed_float16", "float32"), ("float32", "mixed_float16")]
)
def test_a_batched_ensemble_keeps_its_precision_under_another_policy(saved, loaded, policy):
    policy(saved)
    networks = ResNetDTBank(2, 1, num_trees=1, depth=2, width=4)
    networks.build((None, 2))
    networks.head.assign(np.ones(networks.head.shape))
    expected = networks(X)
    policy(loaded)
    other = networks.selected([0, 1])
    assert other.trees.dtype_policy.name == saved
    np.testing.assert_array_equal(other(X), expected)
