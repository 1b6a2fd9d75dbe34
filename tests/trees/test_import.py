"""Imported trees predict what their source does, or are refused by name."""

import json

import keras
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble, linear_model, tree
from sklearn.base import clone, is_classifier

import keras_boostres as kb
from keras_boostres.trees import softening

RNG = np.random.default_rng(0)
CLEAN = np.c_[
    RNG.normal(size=600),
    RNG.integers(0, 2, 600),
    RNG.integers(-3, 4, 600),
    RNG.normal(1e6, 1, 600),
    RNG.integers(0, 9, 600),
].astype("float32")
SIGNAL = CLEAN[:, :3].sum(1) + (CLEAN[:, 3] - 1e6) + 3 * np.isin(CLEAN[:, 4], [1, 4, 6])
HOLES = np.where(RNG.random(CLEAN.shape) < [0.1, 0, 0, 0.1, 0.1], np.nan, CLEAN)
TARGETS = {"real": SIGNAL, "count": np.abs(SIGNAL), "two": SIGNAL > 1}
TARGETS |= {"three": np.digitize(SIGNAL, [0, 2]), "pair": np.c_[SIGNAL, CLEAN[:, 0]]}

LGB = {"n_estimators": 6, "verbose": -1, "min_data_per_group": 5, "n_jobs": 1}
XGB = {"n_estimators": 6, "max_depth": 4, "n_jobs": 1}
XGB_CATEGORIES = {"enable_categorical": True, "feature_types": ["q"] * 4 + ["c"], **XGB}
SOURCES = [
    (tree.DecisionTreeClassifier(), "three"),
    (tree.DecisionTreeRegressor(min_samples_split=10_000), "real"),
    (ensemble.RandomForestClassifier(5), "two"),
    (ensemble.ExtraTreesRegressor(5), "pair"),
    (ensemble.GradientBoostingClassifier(n_estimators=5), "three"),
    (ensemble.GradientBoostingClassifier(n_estimators=5, loss="exponential"), "two"),
    (ensemble.GradientBoostingRegressor(n_estimators=5, loss="huber"), "real"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5, categorical_features=[4]), "three"),
    (ensemble.HistGradientBoostingRegressor(max_iter=5, loss="poisson"), "count"),
    (lgb.LGBMClassifier(**LGB, sigmoid=2.0), "two"),
    (lgb.LGBMClassifier(**LGB, cat_column="4"), "three"),
    (lgb.LGBMRegressor(**LGB, objective="tweedie"), "count"),
    (lgb.LGBMRegressor(**LGB, boosting_type="rf", subsample=0.5, subsample_freq=1), "real"),
    (lgb.LGBMClassifier(**LGB, objective="cross_entropy"), "two"),
    (xgb.XGBClassifier(**XGB, objective="reg:logistic"), "two"),
    (xgb.XGBRegressor(**XGB, objective="binary:logistic"), "two"),
    (xgb.XGBClassifier(**XGB), "two"),
    (xgb.XGBClassifier(**XGB_CATEGORIES, num_parallel_tree=2), "three"),
    (xgb.XGBRegressor(**XGB), "pair"),
    (xgb.XGBRegressor(**XGB, objective="count:poisson"), "count"),
]


def predictions(fitted, x):
    return (fitted.predict_proba if is_classifier(fitted) else fitted.predict)(x).reshape(
        len(x), -1
    )


def assert_matches(model, x, expected):
    actual = keras.ops.convert_to_numpy(model(x))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)


def awkward_rows(model, takes_nan):
    """Rows on each threshold and one float to either side, with zeros and odd categories."""
    edges = model.layers[1].thresholds.numpy()
    edges = np.r_[edges[np.abs(edges) < 1e30], 0, -1e-35, -0.5, 4.5, 99].astype("float32")
    edges = np.r_[
        edges, np.nextafter(edges, np.float32(9e9)), np.nextafter(edges, np.float32(-9e9))
    ]
    edges = edges[(edges == 0) | (np.abs(edges) > 1e-37)]  # no subnormals
    rows = np.tile(CLEAN, (8, 1))
    rows = np.where(RNG.random(rows.shape) < 0.4, RNG.choice(edges, rows.shape), rows)
    return np.where(RNG.random(rows.shape) < 0.1 * takes_nan, np.nan, rows)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("source", "target"), SOURCES, ids=lambda v: str(v).split("(")[0])
def test_import_matches_its_source(source, target):
    takes_nan = not type(source).__name__.startswith("GradientBoosting")
    x = HOLES if takes_nan else CLEAN
    fitted = clone(source).fit(x, TARGETS[target])
    model = kb.from_trees(fitted)
    rows = np.r_[x, awkward_rows(model, takes_nan)]
    assert_matches(model, rows, predictions(fitted, rows))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (tree.DecisionTreeRegressor(min_samples_split=10_000), "real"),
        (ensemble.ExtraTreesRegressor(2, max_leaf_nodes=9), "pair"),
        (xgb.XGBClassifier(**XGB_CATEGORIES), "three"),
    ],
    ids=["one leaf", "wide leaves", "categories"],
)
def test_trees_that_are_barely_softened_match_their_source(source, target):
    fitted = clone(source).fit(HOLES, TARGETS[target])
    soft = kb.trees.soften(kb.from_trees(fitted), HOLES)
    soft.layers[1].widths.assign(soft.layers[1].widths * 1e-6)
    assert_matches(soft, HOLES, predictions(fitted, HOLES))


@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_early_stopped_boosters_keep_their_best_iteration():
    noise = {"eval_set": [(CLEAN, -SIGNAL)]}
    for fitted in (
        xgb.XGBRegressor(early_stopping_rounds=3, n_jobs=1).fit(
            CLEAN, SIGNAL, verbose=False, **noise
        ),
        lgb.LGBMRegressor(early_stopping_rounds=3, verbose=-1, n_jobs=1).fit(
            CLEAN, SIGNAL, **noise
        ),
    ):
        assert_matches(kb.from_trees(fitted), CLEAN, predictions(fitted, CLEAN))
    linear = xgb.XGBRegressor(
        booster="gblinear", early_stopping_rounds=1, **XGB | {"max_depth": None}
    )
    with pytest.raises(ValueError, match="booster='gblinear'"):
        kb.from_trees(linear.fit(CLEAN, SIGNAL, verbose=False, **noise))


@pytest.mark.parametrize(
    ("source", "target", "name"),
    [
        (lgb.LGBMRegressor(**LGB, linear_tree=True), "real", "linear_tree"),
        (lgb.LGBMRegressor(**LGB, zero_as_missing=True), "real", "zero_as_missing"),
        (lgb.LGBMRegressor(**LGB, reg_sqrt=True), "real", "sqrt"),
        (lgb.LGBMClassifier(**LGB, objective="multiclassova"), "three", "multiclassova"),
        (lgb.LGBMClassifier(**LGB, objective="l2"), "two", "gives no probabilities"),
        (xgb.XGBRegressor(**XGB, missing=0), "real", "missing=0"),
        (xgb.XGBRegressor(**XGB, multi_strategy="multi_output_tree"), "pair", "multi_output_tree"),
        (ensemble.GradientBoostingRegressor(init=linear_model.Ridge()), "real", "init=Ridge"),
        (ensemble.AdaBoostRegressor(n_estimators=2), "real", "AdaBoostRegressor"),
    ],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_what_cannot_be_reproduced_is_refused_by_name(source, target, name):
    with pytest.raises(ValueError, match=name):
        kb.from_trees(source.fit(CLEAN, TARGETS[target]))


@pytest.mark.backends
def test_softened_block_trains_thresholds_and_leaves_under_mixed_precision(policy):
    fitted = lgb.LGBMClassifier(**LGB, cat_column="4", max_depth=2).fit(HOLES, TARGETS["three"])
    policy("mixed_bfloat16")
    hard = kb.from_trees(fitted)
    assert_matches(hard, HOLES, predictions(fitted, HOLES))
    soft = kb.trees.soften(hard, HOLES)
    model = keras.Sequential([soft, keras.layers.Identity(dtype="float32")])
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    losses = model.fit(HOLES, TARGETS["three"], batch_size=200, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert np.abs(soft.layers[1].shifts.numpy()).max() > 0.1


def test_softening_too_many_nodes_is_refused(monkeypatch):
    monkeypatch.setattr(softening, "MAX_NODES", 100)
    model = kb.from_trees(tree.DecisionTreeRegressor().fit(CLEAN, SIGNAL))
    with pytest.raises(ValueError, match="every row through every node"):
        kb.trees.soften(model, CLEAN)


@pytest.mark.parametrize(
    "source",
    [
        lgb.LGBMRegressor(**LGB),
        xgb.XGBRegressor(**XGB),
        ensemble.HistGradientBoostingRegressor(max_iter=9),
    ],
    ids=lambda v: type(v).__name__,
)
def test_a_float64_table_in_any_order_predicts_as_the_source_does(source):
    table = pd.DataFrame(RNG.normal(size=(900, 2)).round(2), columns=["unit price", "age"])
    fitted = source.fit(table, np.sin(40 * table["unit price"]) + table["age"] / 9)
    model, reordered = kb.from_trees(fitted), table.iloc[:, ::-1].assign(extra="x")
    for x in (reordered, kb.trees.encode(model, reordered), table.to_numpy()):
        assert_matches(model, x, predictions(fitted, table))
    with pytest.raises(ValueError, match="no column 'age'"):
        kb.trees.encode(model, table.rename(columns={"age": "years"}))


def test_thresholds_that_float32_cannot_separate_are_named():
    table = pd.DataFrame({"time": 1.7e9 + np.arange(600)})
    fitted = lgb.LGBMRegressor(**LGB).fit(table, np.sin(np.arange(600) / 9))
    with pytest.warns(UserWarning, match="thresholds of column 'time'"):
        model = kb.from_trees(fitted)
    with pytest.raises(ValueError, match="float32 cannot separate"):
        model(table)


def test_a_source_that_predicts_otherwise_than_its_trees_is_refused():
    class Clipped(ensemble.RandomForestRegressor):
        def predict(self, X):
            return np.maximum(super().predict(X), 0)

    with pytest.raises(ValueError, match="predictions that differ"):
        kb.from_trees(Clipped(3).fit(CLEAN, SIGNAL))


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "dart"), ({"objective": "reg:quantileerror", "quantile_alpha": [0.4, 0.6]}, "quantiles")],
)
def test_what_xgboost_3_3_stores_otherwise_is_refused_by_name(options, name, monkeypatch):
    fitted = xgb.XGBRegressor(**XGB, **options).fit(CLEAN, SIGNAL)
    document = json.loads(fitted.get_booster().save_raw("json")) | {"version": [3, 3, 0]}
    if name == "dart":
        document["learner"]["gradient_booster"]["model"]["weight_drop"] = [0.5] * 6
    monkeypatch.setattr(xgb.Booster, "save_raw", lambda *_: json.dumps(document))
    with pytest.raises(ValueError, match=name):
        kb.from_trees(fitted)
