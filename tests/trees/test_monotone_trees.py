"""The monotone constraints of a source hold however its imported trees are trained."""

import keras
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble

import keras_boostres as kb

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.uniform(0, 1, (300, 3)).astype("float32"), columns=["up", "down", "free"])
Y = X["up"] - X["down"] + np.sin(9 * X["free"]) + 0.2 * RNG.normal(size=300)
SIGNS = [1, -1, 0]
LGB = {"n_estimators": 6, "min_child_samples": 5, "monotone_constraints": SIGNS, "verbose": -1}
SOURCES = {
    "lightgbm": lgb.LGBMRegressor(**LGB),
    "lightgbm advanced": lgb.LGBMRegressor(
        **LGB, num_leaves=12, monotone_constraints_method="advanced"
    ),
    "xgboost": xgb.XGBRegressor(n_estimators=6, monotone_constraints={"up": 1, "down": -1}),
    "histogram": ensemble.HistGradientBoostingRegressor(
        max_iter=6, monotonic_cst={"up": 1, "down": -1}
    ),
    "forest": ensemble.RandomForestClassifier(3, max_depth=4, monotonic_cst=SIGNS, random_state=0),
}


def steps_against_the_signs(model):
    """Return the largest move of the last output in a forbidden direction."""
    worst = 0
    for feature in (0, 1):
        rows = np.repeat(X.to_numpy()[:40], 30, axis=0)
        rows[:, feature] = np.tile(np.linspace(0, 1, 30), 40)
        outputs = np.asarray(model(rows))[:, -1].reshape(40, 30)
        worst = max(worst, -(SIGNS[feature] * np.diff(outputs)).min())
    return worst


@pytest.mark.parametrize("name", SOURCES)
def test_no_change_of_the_leaves_breaks_a_constraint(name):
    fitted = SOURCES[name].fit(X, Y > 0 if name == "forest" else Y)
    model = kb.from_trees(fitted)
    before = np.asarray(model(X))
    leaves = model.layers[1].leaf_values
    leaves.assign_add(0.3 * np.random.default_rng(0).normal(size=leaves.shape).astype("float32"))
    assert np.abs(model(X) - before).max() > 0.01
    assert steps_against_the_signs(model) < 1e-6
    assert steps_against_the_signs(kb.truncate(model, 2)) < 1e-6


@pytest.mark.parametrize("is_soft", [False, True])
def test_an_xgboost_file_stays_monotone_in_an_outer_model_that_learns_the_opposite(
    is_soft, tmp_path
):
    SOURCES["xgboost"].fit(X, Y).save_model(tmp_path / "model.json")
    model = kb.from_trees(tmp_path / "model.json")
    assert list(model.layers[1].monotone) == SIGNS
    (kb.trees.soften(model, X) if is_soft else model).save(tmp_path / "model.keras")
    outer = keras.Sequential([keras.Input((3,)), kb.load(tmp_path / "model.keras")])
    outer.compile(keras.optimizers.Adam(0.05), "mse")
    losses = outer.fit(X.to_numpy(), -Y.to_numpy(), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < 0.95 * losses[0]
    assert steps_against_the_signs(outer) < 1e-6


def test_trees_that_soft_splits_could_not_keep_monotone_are_not_softened():
    model = kb.from_trees(SOURCES["lightgbm advanced"].fit(X, Y))
    with pytest.raises(ValueError, match="would break the monotone constraints"):
        kb.trees.soften(model, X)
