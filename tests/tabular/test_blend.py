"""How `auto` weighs its members."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from families import TINY, configured, trees_alone
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score
from sklearn.tree import DecisionTreeClassifier

import keras_boostres as kb
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import (
    BlendConfig,
    EnsembleConfig,
    ExtraTreesConfig,
)
from keras_boostres.tabular.members import ensemble
from keras_boostres.tabular.training.blend_weights import selection_loss, weigh

X = np.random.default_rng(0).normal(size=(1400, 12))
TRAIN, TEST = slice(1000), slice(1000, None)


def weights_by_member(estimator):
    return dict(estimator.summary().tables["Members"].to_numpy())


def with_networks(estimator):
    return configured(estimator, ensemble=EnsembleConfig(num_trees=(1, 1), learning_rate=0.05))


def test_trees_get_the_weight_on_narrow_stripes():
    x = np.c_[np.floor(X[:, 0] * 4) / 2, X[:, 1:3]]  # whole numbers would be read as codes
    y = x[:, 0] % 1 == 0
    fitted = with_networks(kb.BoostResClassifier(max_steps=12)).fit(x[TRAIN], y[TRAIN])
    assert weights_by_member(fitted)["boosted_trees"] >= 0.8
    assert fitted.score(x[TEST], y[TEST]) > 0.9


def test_networks_get_the_weight_on_an_oblique_plane():
    y = X.sum(axis=1)
    fitted = with_networks(kb.BoostResRegressor(max_steps=16)).fit(X[TRAIN], y[TRAIN])
    assert weights_by_member(fitted)["resnet_dts"] >= 0.9
    assert fitted.score(X[TEST], y[TEST]) > 0.8


@pytest.mark.parametrize(
    ("metric", "expected"), [("mae", [1, 0]), ("rmse", [0, 1]), (None, [0, 1])]
)
def test_eval_metric_decides_between_the_median_and_the_mean(metric, expected):
    y, objective = (
        np.where(np.arange(400) % 5 == 0, 10.0, 0.0)[:, None],
        kb.objectives.get("squared_error"),
    )
    scores = np.broadcast_to([[np.median(y)], [y.mean() - 1]], (400, 2, 1))
    rows = Rows(y, y, np.ones(400), y, np.ones(400))
    weighting = weigh(objective, scores, rows, selection_loss(metric, objective), BlendConfig())
    np.testing.assert_allclose(weighting.weights, expected, atol=0.1)


@pytest.mark.parametrize("metric", ["log_loss", "brier", "error", "auc"])
def test_an_overconfident_predictor_is_cooled_and_a_useless_one_dropped(metric):
    rng, objective = np.random.default_rng(0), kb.objectives.Multiclass(2)
    logits = rng.normal(0, 3, 1500)
    y = (rng.random(1500) < expit(logits)).astype(float)[:, None]
    scores = np.stack([2 * logits, rng.normal(size=1500)], axis=1)[..., None] * [0, 1]
    rows, config = (
        Rows(y, y, np.ones(1500), y, np.ones(1500)),
        BlendConfig(bags=4, picks=2, min_weight=0.4),
    )
    weighting = weigh(objective, scores, rows, selection_loss(metric, objective), config)
    assert weighting.weights.tolist() == [1, 0]
    np.testing.assert_allclose(weighting.predictions[:, 1], expit(logits), atol=0.03)


def test_extra_trees_learn_from_gaps_and_keep_no_leaf_of_one_row():
    x = np.where(X[:500, :3] > 0.3, np.nan, X[:500, 3:6])
    y = np.isnan(x).sum(axis=1) + 0.01 * X[:500, 6]
    estimator = configured(kb.BoostResRegressor(max_steps=8), extra_trees=ExtraTreesConfig())
    forest = estimator.fit(x[:300], y[:300]).model_.members[-1]
    assert forest.name == "extra_trees"
    assert np.bincount(np.ravel(forest.descend(estimator.encode(x[:300])))).min() >= 2
    assert estimator.score(x[300:], y[300:]) > 0.9


def test_small_tables_keep_the_best_networks_of_several_folds():
    kept = ensemble._choose_networks(np.array([0.1, 0.0, 0.6]), num_folds=4, most=4)
    assert [network % 3 for network in kept] == [0, 2, 2, 2]
    assert len(set(kept)) == 4


def test_categorical_features_let_a_few_trees_learn_scattered_codes():
    rng = np.random.default_rng(0)
    table, is_good = pd.DataFrame({"shop": rng.integers(90, size=1200)}), rng.random(90) < 0.5
    y = is_good[table["shop"]]

    def accuracy(**options):
        estimator = trees_alone(kb.BoostResClassifier(max_steps=6, class_weight="balanced"))
        return estimator.set_params(**options).fit(table, y).score(table, y)

    assert accuracy(categorical_features=["shop"]) > 0.98
    assert accuracy() < 0.93


def test_an_init_models_classes_must_be_the_labels(tiny_networks):
    x, is_up = X[:60, :1], X[:60, 0] > 0
    numbered = xgb.XGBClassifier(n_estimators=2, n_jobs=1).fit(x, is_up)
    named = DecisionTreeClassifier().fit(x, np.where(is_up, "up", "down"))

    def fit(source, up, down):
        estimator = kb.BoostResClassifier(init_model=source, max_steps=1)
        return estimator.set_params(class_weight="balanced").fit(x, np.where(is_up, up, down))

    for source, up, down in [
        (numbered, "gain", "loss"),
        (numbered.get_booster(), 0, 1),
        (named, 1, 0),
    ]:
        with pytest.raises(ValueError, match="`init_model` has the classes"):
            fit(source, up, down)
    notes = " ".join(fit(numbered, "up", "down").summary().tables["About these scores"]["note"])
    assert "leave out init_model" in notes
    assert "weighted by class_weight" in notes


@pytest.mark.parametrize(
    "objective", ["squared_error", pytest.param("huber", marks=pytest.mark.slow)]
)
def test_a_small_target_is_learnt_beside_a_large_one(objective):
    x, y = X[:300, :2], X[:300, :2] * [1e5, 0.01]
    options = {"num_trees": 4, "depth": 2, "feature_fraction": 1, "learning_rate": 0.3}
    estimator = kb.BoostResRegressor(**TINY | {"max_steps": 20, "model_options": options})
    fitted = pickle.loads(pickle.dumps(estimator.set_params(objective=objective).fit(x, y)))
    assert r2_score(y, fitted.predict(x), multioutput="raw_values").min() > 0.7
    assert fitted.feature_importances_.min() > 0.3


class OwnCounts(kb.objectives.Objective):
    def value(self, y, score):
        return keras.ops.sum(keras.ops.exp(score) - y * score, -1)

    def link(self, score):
        return keras.ops.exp(score)


def test_an_objective_of_ones_own_takes_trees_with_its_link_and_no_others(tiny_networks):
    x, y = X[:19, :2].astype("float32"), np.arange(19.0)
    estimator = kb.BoostResRegressor(objective=OwnCounts(), max_steps=1)
    source = HistGradientBoostingRegressor(loss="poisson", max_iter=2, min_samples_leaf=2).fit(x, y)
    estimator.set_params(init_model=source).fit(x, y)
    score = estimator.model_.member_scores(estimator.encode(x))[:, -1, 0]
    np.testing.assert_allclose(np.exp(score), source.predict(x), rtol=1e-4)
    with pytest.raises(ValueError, match="linear link"):
        estimator.set_params(init_model=source.set_params(loss="squared_error").fit(x, y)).fit(x, y)
