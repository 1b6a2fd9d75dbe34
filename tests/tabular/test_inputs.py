"""Arguments, tables and targets as people pass them, and what a failure leaves behind."""

import keras
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from families import trees_alone
from sklearn.ensemble import HistGradientBoostingRegressor

import keras_boostres as kb
from keras_boostres.tabular.fitted import updating
from keras_boostres.trees.frames import as_table, selected_columns

RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=200), "shop": RNG.integers(3, size=200)})
BIG = X["size"] > 0
TREES = {"max_steps": 60}
TINY = {"model": "dndf", "max_steps": 1, "model_options": {"num_trees": 1, "depth": 1}}


def rough(kind=kb.BoostResClassifier, **options):
    """Return an estimator of one tree, for tests that are not about its predictions."""
    return trees_alone(kind(max_steps=1, **options))


def served(estimator, folder, **inputs):
    loaded = tf.saved_model.load(estimator.export(folder))
    return loaded.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})


def test_a_failed_refit_or_update_changes_nothing(monkeypatch):
    table = X.astype({"shop": "category"})
    fitted = kb.BoostResClassifier(**TINY).fit(table, np.where(BIG, "big", "small"))
    before, indicators = fitted.predict_proba(table), fitted.model_.expansion.get_weights()[1]
    with pytest.raises(ValueError, match="one entry a row"):
        fitted.fit(X.add_prefix("other_"), np.where(BIG, "x", "y")[:-1])
    monkeypatch.setattr(updating, "train_one_pass", None)
    with pytest.raises(TypeError):
        fitted.partial_fit(table.assign(shop="new"), fitted.predict(table))
    assert fitted.classes_.tolist() == ["big", "small"]
    assert fitted.table_.encoder.columns[1].categories == ["0", "1", "2"]
    np.testing.assert_array_equal(fitted.model_.expansion.get_weights()[1], indicators)
    np.testing.assert_array_equal(fitted.predict_proba(table), before)


def test_an_update_that_diverges_keeps_the_model_and_can_be_followed_by_another():
    fitted = kb.BoostResRegressor(**TINY).fit(X, X["size"])
    before = fitted.predict(X)
    with pytest.raises(FloatingPointError, match="diverged"):
        fitted.partial_fit(X, np.full(200, 1e38))
    np.testing.assert_array_equal(fitted.predict(X), before)
    assert np.isfinite(fitted.partial_fit(X, X["size"]).predict(X)).all()


@pytest.mark.parametrize("model", ["dndf", pytest.param("grownet", marks=pytest.mark.slow)])
def test_fit_neither_reads_nor_moves_the_callers_seeds(model):
    def draws():
        return float(tf.random.uniform(())), np.random.random()

    results, size = [], {"num_stages": 1} if model == "grownet" else TINY["model_options"]
    for seed in (1, 2):
        keras.utils.set_random_seed(seed)
        expected = [draws(), draws()]
        keras.utils.set_random_seed(seed)
        first = draws()
        estimator = kb.BoostResRegressor(model, max_steps=2, model_options=size)
        results.append(estimator.fit(X, X["size"]).predict(X))
        assert [first, draws()] == expected
    np.testing.assert_array_equal(*results)


def test_a_batch_of_one_class_keeps_its_weight(monkeypatch):
    seen = []
    monkeypatch.setattr(
        updating, "train_one_pass", lambda model, rows, rate: seen.append(rows.weights[0])
    )
    fitted = kb.BoostResClassifier(**TINY, class_weight={False: 1, True: 9}).fit(X, BIG)
    fitted.partial_fit(X[BIG], BIG[BIG]).partial_fit(X[~BIG], BIG[~BIG])
    fitted.partial_fit(X[~BIG], BIG[~BIG], sample_weight=np.full((~BIG).sum(), 0.5))
    assert np.divide(seen, seen[1]) == pytest.approx([9, 1, 0.5])


def test_updates_of_any_length_come_in_a_few_shapes(monkeypatch):
    fitted, batches = kb.BoostResClassifier(**TINY).fit(X, BIG), []
    monkeypatch.setattr(fitted.model_, "fit", lambda data, **_: batches.extend(data))
    for rows in (1, 5, 70, 99, 128):
        fitted.partial_fit(X[:rows], BIG[:rows])
    assert [len(x) for x, _, _ in batches] == [8, 8, 128, 128, 128]
    assert [float(np.sum(weights)) for _, _, weights in batches] == [1, 5, 70, 99, 128]


def test_columns_are_matched_by_labels_of_any_type():
    table = X.set_axis([10, 20], axis=1)
    fitted = rough().fit(table, BIG)
    for same in (table[[20, 10]], table.rename(columns=str).iloc[:, ::-1], X.to_numpy()):
        np.testing.assert_array_equal(fitted.encode(same), fitted.encode(table))
    with pytest.raises(ValueError, match="no column '20'"):
        fitted.encode(X.set_axis([30, 10], axis=1))
    cased = rough().fit(X.set_axis(["Age", "age"], axis=1), BIG)
    with pytest.raises(ValueError, match="no column 'Age'"):
        cased.encode(X.set_axis(["other", "age"], axis=1))


def test_ways_to_name_categorical_columns_survive_saving(tmp_path):
    fitted = rough(categorical_features="Shop").fit(X, BIG)
    assert [column.kind for column in fitted.table_.encoder.columns] == ["number", "category"]
    for selection in ([False, True], np.array([1]), X.columns[1:]):
        fitted.set_params(categorical_features=selection).save(tmp_path / "model.keras")
        saved = kb.load(tmp_path / "model.keras").categorical_features
        assert selected_columns("categorical_features", saved, as_table(X)) == ["shop"]


def test_sparse_matrices_empty_columns_and_missing_labels():
    fitted = trees_alone(kb.BoostResClassifier(**TREES)).fit(
        scipy.sparse.csr_array(X.to_numpy()), BIG
    )
    assert fitted.score(X.to_numpy(), BIG) > 0.95
    table = X.assign(fax=np.nan, rare=[1.0] + [np.nan] * 199)
    with pytest.warns(UserWarning, match="'fax' is empty"):
        assert fitted.fit(table, BIG).score(table.assign(fax="x1"), BIG) > 0.95
    with pytest.raises(ValueError, match="missing"):
        fitted.fit(X, [np.nan, *["a", "b"] * 99, "a"])


@pytest.mark.parametrize(
    ("offset", "spread"),
    [
        (1.7e9, 50),
        pytest.param(1e20, 1e19, marks=pytest.mark.slow),
        pytest.param(0, 1e-25, marks=pytest.mark.slow),
    ],
)
def test_targets_that_float32_cannot_hold(offset, spread, tmp_path):
    table, y = X.rename(columns={"size": "class"}), offset + spread * X["size"]
    trees_alone(kb.BoostResRegressor(**TREES)).fit(table, y).save(tmp_path / "model.keras")
    fitted = kb.load(tmp_path / "model.keras").partial_fit(table, y)
    predictions = fitted.predict(table)
    assert np.std(predictions - y) < 0.25 * spread > abs(np.mean(predictions - y))
    last = kb.staged_predict(fitted, table, stages=[kb.inspection.count_stages(fitted)])
    answer = served(fitted, tmp_path, column_class=X["size"], shop=X["shop"].astype(float))
    for same in (last.ravel(), answer["prediction"]):
        np.testing.assert_allclose(same, predictions, rtol=0, atol=1e-4 * spread)


@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        ("lightgbm", "category"),
        ("sklearn", "int64"),
        pytest.param("lightgbm", "int64", marks=pytest.mark.slow),
        pytest.param("sklearn", "category", marks=pytest.mark.slow),
    ],
)
def test_init_model_keeps_its_own_categories_and_finds_its_columns(library, dtype):
    shops = RNG.integers(200, size=1500)
    table = pd.DataFrame({"my shop": shops * 7, "price": RNG.normal(size=1500).round(2)})
    table, y = table.astype({"my shop": dtype}), np.sin(shops) + np.sin(40 * table["price"])
    if library == "lightgbm":
        source = lgb.LGBMRegressor(n_estimators=9, min_data_per_group=2, cat_smooth=1, verbose=-1)
        source.fit(table, y, categorical_feature=[0])
    else:
        source = HistGradientBoostingRegressor(max_iter=9, categorical_features=[0]).fit(table, y)
    estimator = trees_alone(kb.BoostResRegressor(init_model=source, max_steps=1))
    estimator.fit(table.iloc[100:, ::-1], y[100:], eval_set=(table[:100], y[:100]))
    imported = estimator.model_.member_scores(estimator.encode(table))[:, -1, 0]
    np.testing.assert_allclose(imported, source.predict(table), atol=1e-4)


class Doubled(kb.BoostResRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


def test_a_subclass_opens_as_itself(tmp_path):
    fitted = rough(Doubled).fit(X, X["size"])
    fitted.save(tmp_path / "model.keras")
    np.testing.assert_allclose(kb.load(tmp_path / "model.keras").predict(X), fitted.predict(X))
