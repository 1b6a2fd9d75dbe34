import json
import re
import zipfile

import joblib
import keras
import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
import xgboost as xgb
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_boostres as kb
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.tabular import storage

TINY = {"model": "dndf", "max_steps": 16}
TINY["model_options"] = {"num_trees": 8, "depth": 1, "learning_rate": 0.35, "feature_fraction": 1}

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "größe (m²)": np.where(RNG.random(300) < 0.1, np.nan, RNG.normal(size=300)),
        "a/b": RNG.choice(["a", "b"], 300),
        "Age": RNG.integers(0, 50, 300) + 1.7e12,
        "age": RNG.random(300) < 0.5,
        "2nd visit": pd.Timestamp("2023-12-01") + pd.to_timedelta(RNG.integers(0, 9000, 300), "h"),
    }
)
SIGNAL = 2.0 * (TABLE["a/b"] == "a") + TABLE["größe (m²)"].fillna(0) - 1
LABELS = np.where(SIGNAL > 0, "yes", "no")


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "repeated rows draw other batches",
    "check_sample_weight_equivalence_on_sparse_data": "repeated rows draw other batches",
    "check_methods_sample_order_invariance": "it asks for 1e-7, and float32 rounds by place",
    "check_methods_subset_invariance": "it asks for 1e-7, and float32 rounds by batch size",
}


@parametrize_with_checks(
    [kb.BoostResClassifier(max_steps=2), kb.BoostResRegressor(max_steps=2)], legacy=False
)
def test_scikit_learns_api(estimator, check, trees_alone):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [kb.BoostResClassifier(max_steps=12), kb.BoostResRegressor(max_steps=12)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_all_of_scikit_learns_conventions(estimator, check, tiny_networks, eager_updates):
    check(estimator)


@pytest.fixture(scope="module")
def auto_file(tmp_path_factory):
    """Every kind of member: with so few rows, none is dropped on validation."""
    path = tmp_path_factory.mktemp("auto") / "model.keras"
    kb.BoostResClassifier(max_steps=3).fit(TABLE[:19], LABELS[:19]).save(path)
    return path


def request_for(table):
    return {
        "grosse_m2": table["größe (m²)"].tolist(),
        "a_b": table["a/b"].fillna("").tolist(),
        "age": table["Age"].tolist(),
        "age_2": table["age"].astype(str).tolist(),
        "column_2nd_visit": table["2nd visit"].fillna("").tolist(),
    }


def serve(folder, request):
    served = tf.saved_model.load(folder)
    signature = served.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    return signature(**{key: tf.constant(request[key], specs[key].dtype) for key in specs})


def test_export_answers_a_json_request_as_python_does(auto_file, tmp_path):
    estimator = kb.load(auto_file)
    dates = ["2024-02-29", "2024-03-01T07:30:15.5Z", "5 Jan 2024 11:00 pm", None, "1969-12-31"]
    rows = TABLE[:5].assign(**{"a/b": ["A ", "c", "", None, "b"], "2nd visit": dates})
    rows.loc[0, "größe (m²)"] = np.nan
    folder, request = estimator.export(tmp_path), json.loads(json.dumps(request_for(rows)))
    answer = serve(folder, request)
    np.testing.assert_allclose(answer["probabilities"], estimator.predict_proba(rows), atol=1e-5)
    assert answer["label"].numpy().astype(str).tolist() == estimator.predict(rows).tolist()
    schema = json.loads((folder / "assets.extra/columns.json").read_text())
    assert [(i["key"], i["column"]) for i in schema["inputs"]] == list(
        zip(request, rows, strict=True)
    )

    example = tf.train.Example()
    example.features.feature["a_b"].bytes_list.value.append(b"b")
    served = tf.saved_model.load(folder)
    answer = served.signatures["serving_examples"](tf.constant([example.SerializeToString()]))
    sparse = pd.DataFrame({name: ["b" if name == "a/b" else None] for name in TABLE})
    np.testing.assert_allclose(answer["probabilities"], estimator.predict_proba(sparse), atol=1e-5)

    # A server that batches requests shows one's error to all, so it must not hold the cell.
    signature = served.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    for cell in ["secret", "77/77/1977", "07/11/1977", "1977-07-07T07:07+07", "secret 7, 1977"]:
        cells = request | {"column_2nd_visit": [cell] * 5}
        with pytest.raises(tf.errors.InvalidArgumentError, match="2nd visit") as error:
            signature(**{key: tf.constant(cells[key], specs[key].dtype) for key in specs})
        assert not re.search("secret|1977", error.value.message.split("[[")[0])


def test_updates_learn_new_categories_and_survive_saving(auto_file, tmp_path, eager_updates):
    new = TABLE[:64].assign(**{"a/b": ["c", "d"] * 32})
    labels, unbroken = np.array(["yes", "no"] * 32), kb.load(auto_file)
    networks = unbroken.model_.members[2]
    for rate in (networks.tree_dropout, networks.input_noise):  # they draw afresh after loading
        rate.assign(np.zeros(rate.shape))
    unbroken.partial_fit(new, labels).save(tmp_path / "model.keras")
    resumed = kb.load(tmp_path / "model.keras")

    def contrast(estimator):
        c, d = (estimator.predict_proba(new.assign(**{"a/b": name}))[:, 1] for name in "cd")
        return (c - d).mean()

    before = contrast(resumed)
    for estimator in (unbroken, resumed):
        estimator.partial_fit(pd.concat([new] * 8), np.tile(labels, 8))
    assert contrast(resumed) > before + 0.001
    np.testing.assert_allclose(resumed.predict_proba(new), unbroken.predict_proba(new), atol=1e-5)
    assert resumed.model_.optimizer.iterations.numpy() == 3


def test_an_update_scales_a_float16_loss_and_its_xla_is_not_saved(policy, tmp_path):
    policy("mixed_float16")
    fitted = kb.BoostResClassifier(**TINY | {"max_steps": 1}).fit(TABLE, LABELS)
    before = fitted.predict_proba(TABLE)
    assert np.abs(fitted.partial_fit(TABLE, LABELS).predict_proba(TABLE) - before).max() > 0
    fitted.model_.jit_compile = True  # as on a GPU
    fitted.save(tmp_path / "model.keras")
    model = kb.load(tmp_path / "model.keras").model_
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert not model.jit_compile


def test_columns_are_matched_by_name_from_any_kind_of_table(auto_file):
    estimator = kb.load(auto_file)
    expected = estimator.predict_proba(TABLE)
    shuffled = TABLE.iloc[:, ::-1].rename(columns={"a/b": "A/B "}).assign(extra=1)
    for table in (shuffled, pl.from_pandas(TABLE), TABLE.to_numpy(), TABLE.astype(str)):
        np.testing.assert_allclose(estimator.predict_proba(table), expected, atol=1e-6)
    with pytest.raises(ValueError, match="no column 'a/b'"):
        estimator.predict(TABLE.drop(columns="a/b"))


@pytest.mark.slow
def test_auto_learns_is_reproducible_and_finds_the_columns_that_matter():
    state = np.random.get_state()[1].copy()
    options = {"max_steps": 10, "random_state": 3}
    fits = [
        kb.BoostResRegressor(**options).fit(TABLE, 1e4 * SIGNAL, eval_set=(TABLE, 1e4 * SIGNAL))
        for _ in range(2)
    ]
    np.testing.assert_array_equal(fits[0].predict(TABLE), fits[1].predict(TABLE))
    assert fits[0].score(TABLE, 1e4 * SIGNAL) > 0.5
    assert set(np.argsort(fits[0].feature_importances_)[-2:]) == {0, 1}
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.slow
def test_compiled_networks_alone_give_calibrated_probabilities():
    x = RNG.normal(size=(6000, 3))
    chance = 1 / (1 + np.exp(-2 * x[:, 0] * x[:, 1]))
    estimator = kb.BoostResClassifier(boosted_trees=False, max_steps=200)
    estimator.fit(x, RNG.random(6000) < chance)
    assert np.abs(estimator.predict_proba(x)[:, 1] - chance).mean() < 0.07


@pytest.mark.parametrize("model", ["resnet_dt", "resnet_dt_shared", "grownet", "adanet_dt"])
def test_named_models_fit_counts_and_pickle(model, tmp_path):
    size = {"num_stages": 2} if model == "grownet" else {"num_trees": 2, "depth": 2}
    estimator = kb.BoostResRegressor(model, objective="poisson", max_steps=30, model_options=size)
    counts = RNG.poisson(np.exp(SIGNAL / 2 + 2))
    joblib.dump(estimator.fit(TABLE, counts), tmp_path / "model.joblib")
    assert joblib.load(tmp_path / "model.joblib").score(TABLE, counts) > 0.15


@pytest.mark.parametrize(
    "source",
    [
        lgb.LGBMRegressor(n_estimators=5, verbose=-1),
        xgb.XGBRegressor(n_estimators=5, enable_categorical=True),
    ],
    ids=["lightgbm", "xgboost"],
)
def test_init_model_reads_encoded_columns_as_it_read_raw_ones(source, tiny_networks):
    table = TABLE.iloc[:, [0, 1, 3]].set_axis(["size", "kind", "flag"], axis=1)
    table = table.astype({"kind": "category", "size": "float32"}).assign(
        count=RNG.integers(9, size=300)
    )
    y = SIGNAL + table["flag"] + table["count"] / 2
    estimator = kb.BoostResRegressor(init_model=source.fit(table, y), max_steps=1)
    estimator.fit(table[:19], y[:19])
    imported = in_chunks(estimator.model_.member_scores, estimator.encode(table))[:, -1, 0]
    np.testing.assert_allclose(imported, source.predict(table), atol=1e-4)


def test_lightgbms_labels_of_an_ordered_category_are_not_given_to_a_column_of_codes(tiny_networks):
    size = pd.Categorical(["s"] * 18, ["s", "m", "l"], ordered=True)
    table, y = pd.DataFrame({"size": size, "shop": np.arange(18) % 3}), np.arange(18.0) % 3
    source = lgb.LGBMRegressor(n_estimators=2, min_child_samples=1, verbose=-1)
    source.fit(table, y, categorical_feature=["shop"])
    estimator = kb.BoostResRegressor(init_model=source, max_steps=1).fit(table, y)
    assert np.ptp(source.predict(table)) > 0
    imported = in_chunks(estimator.model_.member_scores, estimator.encode(table))[:, -1, 0]
    np.testing.assert_allclose(imported, source.predict(table), atol=1e-5)


def test_grid_search_over_a_pipeline(trees_alone):
    x = RNG.normal(size=(80, 2))
    pipeline = make_pipeline(StandardScaler(), kb.BoostResClassifier(max_steps=5))
    weights = [{False: 1, True: 1e4}, None]
    search = GridSearchCV(pipeline, {"boostresclassifier__class_weight": weights}, cv=2)
    assert search.fit(x, x[:, 0] > 0).best_index_ == 1


def test_damaged_and_future_files_are_named(auto_file, tmp_path, monkeypatch):
    content = bytearray(auto_file.read_bytes())
    (tmp_path / "cut.keras").write_bytes(content[:-500])
    content[zipfile.ZipFile(auto_file).getinfo("model.weights.h5").header_offset + 9000] ^= 1
    (tmp_path / "flipped.keras").write_bytes(content)
    for name in ("cut", "flipped"):
        with pytest.raises(ValueError, match="is damaged"):
            kb.load(tmp_path / f"{name}.keras")
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        kb.load(auto_file)
