"""Table lookups find the leaves that the descent finds."""

import keras
import lightgbm as lgb
import numpy as np
import pytest
import tensorflow as tf
import xgboost as xgb
from sklearn.ensemble import ExtraTreesRegressor

import keras_boostres as kb
from keras_boostres.layers import leaf_lookup, leaf_masks
from keras_boostres.layers.tree_ensemble import TreeEnsemble

RNG = np.random.default_rng(0)
X = np.c_[RNG.normal(size=(3000, 2)), RNG.integers(0, [2, 2, 3, 40], (3000, 4))].astype("float32")
Y = np.sin(3 * X[:, 0]) * X[:, 1] + X[:, 2:5].sum(1) + X[:, 5] % 3
X[RNG.random(X.shape) < 0.05] = np.nan
QUIET = {"verbose": -1, "n_jobs": 1}
ODD = [np.nan, np.inf, -np.inf, 0, -0.0, -0.5, -1, 0.5, 2.9, 39, 40, 3e38, -3e38]
ROWS = np.where(RNG.random(X.shape) < 0.3, RNG.choice(ODD, X.shape), X).astype("float32")


def lightgbm(leaves, y=Y):
    options = {"min_child_samples": 3, "min_data_per_group": 3, "cat_column": "4,5"}
    return lgb.LGBMRegressor(n_estimators=7, num_leaves=leaves, **options, **QUIET).fit(X, y)


def never(*_):
    raise AssertionError("It took the other way.")


@pytest.mark.parametrize("leaves", [2, 9, 32, 33])
def test_every_size_of_word_finds_lightgbms_leaves(leaves, monkeypatch):
    fitted = lightgbm(leaves)
    monkeypatch.setattr(TreeEnsemble, "descend", never)
    np.testing.assert_allclose(kb.from_trees(fitted)(ROWS)[:, 0], fitted.predict(ROWS), atol=1e-5)


@pytest.mark.parametrize(("leaves", "steps"), [(6, 1), (220, 0), (900, 0), (900, 5)])
def test_deep_trees_are_masked_at_the_top_and_descended_below(leaves, steps, monkeypatch):
    fitted = ExtraTreesRegressor(3, max_leaf_nodes=leaves, random_state=0).fit(X, Y)
    monkeypatch.setattr(leaf_masks, "_costs_by_steps", lambda *_: {steps: 1})
    monkeypatch.setattr(TreeEnsemble, "descend", never)
    rows = ROWS.clip(-1e30, 1e30)
    np.testing.assert_allclose(kb.from_trees(fitted)(rows)[:, 0], fitted.predict(rows), atol=1e-5)


def test_leaves_may_be_stored_in_any_order():
    fitted = lightgbm(9)
    trees = kb.from_trees(fitted).layers[1]
    splits = trees.num_nodes - trees.num_leaves
    shuffled = trees.with_nodes(np.r_[:splits, splits + RNG.permutation(trees.num_leaves)])
    np.testing.assert_allclose(shuffled(ROWS)[:, 0], fitted.predict(ROWS), atol=1e-5)


def test_rounding_to_tf32_cannot_move_a_leaf(monkeypatch):
    def in_tf32(*factors, matmul=tf.matmul):
        bits = [np.asarray(factor).view("int32") & -(2**13) for factor in factors]
        return matmul(*(each.view("float32") for each in bits))

    fitted = lightgbm(150)
    monkeypatch.setattr(tf, "matmul", in_tf32)
    np.testing.assert_allclose(kb.from_trees(fitted)(ROWS)[:, 0], fitted.predict(ROWS), atol=1e-5)


def test_a_trace_takes_any_number_of_rows_in_pieces(monkeypatch):
    monkeypatch.setattr(leaf_lookup, "_BYTES_AT_ONCE", 1)
    types = {"enable_categorical": True, "feature_types": ["q"] * 4 + ["c"] * 2}
    trees = kb.from_trees(xgb.XGBRegressor(n_estimators=5, **types).fit(X, Y)).layers[1]
    values = trees.leaf_values.numpy()[trees.descend(tf.constant(ROWS))].sum(axis=1)
    traced = tf.function(trees.scores, input_signature=[tf.TensorSpec([None, 6])])
    for count in (0, 1, 64, 65, 3000):
        np.testing.assert_allclose(traced(ROWS[:count]), values[:count], atol=1e-6)


def test_tables_that_would_be_too_large_leave_it_to_the_descent(monkeypatch):
    monkeypatch.setattr(leaf_masks, "_MOST_TABLE_BYTES", 10)
    monkeypatch.setattr(leaf_lookup._Tables, "leaves", never)
    fitted = lightgbm(31)
    np.testing.assert_allclose(kb.from_trees(fitted)(ROWS)[:, 0], fitted.predict(ROWS), atol=1e-5)


def test_other_trees_of_the_same_shape_replace_the_tables_even_in_a_trace():
    first, second = (
        lgb.LGBMRegressor(n_estimators=3, num_leaves=2, **QUIET).fit(X, y) for y in (Y, X[:, 1] > 1)
    )
    model = kb.from_trees(first)
    model.predict(ROWS, verbose=0)
    model.set_weights(kb.from_trees(second).get_weights())
    for actual in (model.predict(ROWS, verbose=0), model(ROWS)):
        np.testing.assert_allclose(actual[:, 0], second.predict(ROWS), atol=1e-5)


def test_a_leaf_gets_the_gradient_of_the_rows_that_reach_it():
    fitted = lightgbm(40)
    model = kb.from_trees(fitted)
    model.compile(keras.optimizers.SGD(1.0), lambda _, scores: len(X) * scores[:, 0])
    before = model.layers[1].leaf_values.numpy()
    model.train_on_batch(X, Y)
    moved = (before - model.layers[1].leaf_values.numpy()).round().ravel()
    counts = np.concatenate([np.bincount(tree) for tree in fitted.predict(X, pred_leaf=True).T])
    np.testing.assert_array_equal(np.sort(moved), np.sort(counts))


def test_keras_own_converter_gets_the_descent(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # the oldest libraries come without it
    fitted = lgb.LGBMRegressor(n_estimators=3, **QUIET).fit(X, Y)
    model = kb.from_trees(fitted)
    model(X)
    model.export(tmp_path / "trees.onnx", format="onnx", verbose=False)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "trees.onnx").run(None, {"features": X})
    np.testing.assert_allclose(actual[:, 0], fitted.predict(X), atol=1e-5)
