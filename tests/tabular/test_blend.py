"""How `auto` weighs its members."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from families import TINY
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import keras_boostres as kb
from keras_boostres.tabular.members import GrowNetMember

X = np.random.default_rng(0).normal(size=(6000, 12))
TRAIN, TEST = slice(5000), slice(5000, None)


def weight_of_trees(estimator):
    """Boosted trees come first, and a member without weight is left out."""
    model = estimator.model_
    return float(model.blend_weights[0]) if hasattr(model.members[0], "num_rounds") else 0.0


def test_trees_get_the_weight_on_narrow_stripes(monkeypatch):
    monkeypatch.setattr(GrowNetMember, "for_auto", lambda *_: None)
    x = np.c_[np.floor(X[:, 0] * 8) / 2, X[:, 1:3]]  # whole numbers would be read as codes
    y = x[:, 0] % 1 == 0
    fitted = kb.BoostResClassifier(max_steps=12).fit(x[TRAIN], y[TRAIN])
    assert weight_of_trees(fitted) >= 0.8
    assert fitted.score(x[TEST], y[TEST]) > 0.9


def test_networks_get_the_weight_on_an_oblique_plane():
    y = X.sum(axis=1)
    fitted = kb.BoostResRegressor(max_steps=16).fit(X[TRAIN], y[TRAIN])
    assert weight_of_trees(fitted) <= 0.1
    assert fitted.score(X[TEST], y[TEST]) > 0.5


def test_eval_metric_decides_between_the_median_and_the_mean(monkeypatch):
    """Every member but the user's, which gives the median, is close to the mean."""
    monkeypatch.setattr(GrowNetMember, "for_auto", lambda *_: None)
    x, y = X[:400, :1], np.where(np.arange(400) % 5 == 0, 10.0, 0.0)
    median = DecisionTreeRegressor().fit(x, np.zeros(400))
    predictions = {
        metric: kb.BoostResRegressor(eval_metric=metric, init_model=median, max_steps=1)
        .fit(x, y, eval_set=(x, y))
        .predict(x)
        for metric in ("mae", "rmse")
    }
    assert mean_absolute_error(y, predictions["mae"]) == pytest.approx(2, abs=0.01)
    assert root_mean_squared_error(y, predictions["rmse"]) == pytest.approx(4, abs=0.01)


def test_categorical_features_let_a_few_trees_learn_scattered_codes():
    rng = np.random.default_rng(0)
    table, is_good = pd.DataFrame({"shop": rng.integers(90, size=1200)}), rng.random(90) < 0.5
    y = is_good[table["shop"]]

    def accuracy(**options):
        estimator = kb.BoostResClassifier(time_limit=40, max_steps=6, class_weight="balanced")
        return estimator.set_params(**options).fit(table, y).score(table, y)

    assert accuracy(categorical_features=["shop"]) > 0.98
    assert accuracy() < 0.93


def test_the_rankers_auto_is_the_mean_of_five_different_grownets():
    x, grades = X[:400, :3], np.digitize(X[:400, 0], [0, 1])
    options = {"num_stages": 1, "hidden_units": 8, "learning_rate": 0.05}
    ranker = kb.BoostResRanker(model_options=options, max_steps=8).fit(x, grades, group=[8] * 50)
    each = np.asarray(ranker.model_.member_scores(ranker.encode(x)))[..., 0]
    assert np.linalg.matrix_rank(each) == each.shape[1] == 5
    np.testing.assert_allclose(ranker.predict(x), each.mean(axis=1), atol=1e-5)
    assert ranker.score(x, grades, group=[8] * 50) > 0.95


def test_an_init_models_classes_must_be_the_labels():
    x, is_up = X[:60, :1], X[:60, 0] > 0
    numbered = xgb.XGBClassifier(n_estimators=2, n_jobs=1).fit(x, is_up)
    named = DecisionTreeClassifier().fit(x, np.where(is_up, "up", "down"))

    def fit(source, up, down):
        estimator = kb.BoostResClassifier(init_model=source, time_limit=40, max_steps=1)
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


@pytest.mark.parametrize("objective", ["squared_error", "huber"])
def test_a_small_target_is_learnt_beside_a_large_one(objective):
    x, y = X[:300, :2], X[:300, :2] * [1e5, 0.01]
    options = {"num_trees": 4, "depth": 2, "feature_fraction": 1, "learning_rate": 0.3}
    estimator = kb.BoostResRegressor(**TINY | {"max_steps": 30, "model_options": options})
    fitted = pickle.loads(pickle.dumps(estimator.set_params(objective=objective).fit(x, y)))
    assert r2_score(y, fitted.predict(x), multioutput="raw_values").min() > 0.7
    assert fitted.feature_importances_.min() > 0.3


class OwnCounts(kb.objectives.Objective):
    def value(self, y, score):
        return keras.ops.sum(keras.ops.exp(score) - y * score, -1)

    def link(self, score):
        return keras.ops.exp(score)


def test_an_objective_of_ones_own_takes_trees_with_its_link_and_no_others():
    x, y = X[:19, :2].astype("float32"), np.arange(19.0)
    estimator = kb.BoostResRegressor(objective=OwnCounts(), time_limit=40, max_steps=1)
    source = HistGradientBoostingRegressor(loss="poisson", max_iter=2, min_samples_leaf=2).fit(x, y)
    estimator.set_params(init_model=source).fit(x, y)
    score = estimator.model_.member_scores(estimator.encode(x))[:, -1, 0]
    np.testing.assert_allclose(np.exp(score), source.predict(x), rtol=1e-4)
    with pytest.raises(ValueError, match="linear link"):
        estimator.set_params(init_model=source.set_params(loss="squared_error").fit(x, y)).fit(x, y)
