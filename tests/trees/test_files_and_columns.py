"""A model file is imported, and its export reads raw columns as the source reads a table."""

import json

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import xgboost as xgb
from sklearn import ensemble

import keras_boostres as kb
from keras_boostres.trees import encoding
from keras_boostres.trees import serving_columns as tree_columns

RNG, ROWS = np.random.default_rng(0), 300
LGB = {"n_estimators": 4, "min_child_samples": 3, "min_data_per_group": 3, "verbose": -1}
XGB = {"n_estimators": 4, "max_depth": 4, "enable_categorical": True, "n_jobs": 1}


def category(labels, ordered=False):
    return pd.Categorical.from_codes(RNG.integers(-1, len(labels), ROWS), labels, ordered)


TABLE = pd.DataFrame(
    {
        "Unit Price (€)": np.where(RNG.random(ROWS) < 0.1, np.nan, RNG.normal(size=ROWS).round(1)),
        "class": category([" a", "a", "b"]),
        "senior": RNG.integers(2, size=ROWS),
        "member": category(["no", "yes"]),
        "weight": RNG.normal(size=ROWS),
        "shop": category([30, 10, 20]),
    }
)
KEYS = ["unit_price", "column_class", "senior", "member", "weight", "shop"]
CODES = TABLE.apply(lambda column: column.cat.codes if column.dtype == "category" else column)
SIGNAL = (CODES.fillna(1) % 2).sum(axis=1)


def request(table, keys):
    """Spell a table as a client does: categories as text, and "" for a missing one."""
    return {
        key: tf.constant(["" if pd.isna(cell) else str(cell) for cell in column.astype(object)])
        if not pd.api.types.is_numeric_dtype(column)
        else tf.constant(column.to_numpy(float))
        for key, (_, column) in zip(keys, table.items(), strict=True)
    }


def exported(model, folder):
    return tf.saved_model.load(kb.export(model, folder)).signatures["serving_columns"]


def eagerly(model, table):
    """Run the signature's function without the cost of an export."""
    signature, _ = tree_columns.TreeColumns(model.layers[1], None).signature()
    return signature.function(*request(table, range(table.shape[1])).values())


def saved(fitted, path):
    (fitted.booster_ if hasattr(fitted, "booster_") else fitted).save_model(path)
    return path


def test_a_lightgbm_file_is_saved_exported_and_sent_raw_columns(tmp_path):
    fitted = lgb.LGBMClassifier(**LGB).fit(TABLE, np.digitize(SIGNAL, [3.5, 4.5]))
    kb.from_trees(saved(fitted, tmp_path / "model.txt")).save(tmp_path / "model.keras")
    serve = exported(kb.load(tmp_path / "model.keras"), tmp_path / "1")

    rows = TABLE.assign(member=TABLE["member"].cat.rename_categories({"no": "No"}))  # unseen
    answer = serve(**request(rows, KEYS))
    np.testing.assert_allclose(answer["probabilities"], fitted.predict_proba(rows), atol=1e-6)
    np.testing.assert_array_equal(answer["label"], fitted.predict(rows))
    schema = json.loads((tmp_path / "1/assets.extra/columns.json").read_text())
    assert schema["inputs"][1] == {"key": "column_class", "column": "class", "kind": "category"}
    assert (
        b"serving_columns" in (tmp_path / "1/assets.extra/tf_serving_warmup_requests").read_bytes()
    )


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_an_xgboost_file_stops_where_its_saver_does_and_keeps_its_labels(name, tmp_path):
    fitted = xgb.XGBRegressor(**XGB, early_stopping_rounds=2)
    fitted.fit(TABLE, SIGNAL, eval_set=[(TABLE, -SIGNAL + 2 * SIGNAL.mean())], verbose=False)
    booster = fitted.get_booster()
    assert fitted.best_iteration + 1 < booster.num_boosted_rounds()
    for source, expected in [
        (fitted, fitted.predict(TABLE)),
        (saved(fitted, tmp_path / name), fitted.predict(TABLE)),
        (saved(booster, tmp_path / f"booster_{name}"), booster.inplace_predict(TABLE)),
    ]:
        actual = eagerly(kb.from_trees(source), TABLE)["prediction"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_scikit_learns_categories_of_any_type_are_sent_as_text():
    days = list(pd.date_range("2024-01-01", periods=3))
    x = TABLE.assign(day=category(days), flag=category([False, True]))
    y = np.where(SIGNAL + x["day"].cat.codes + x["flag"].cat.codes > 4, "high", "low")
    fitted = ensemble.HistGradientBoostingClassifier(max_iter=4, min_samples_leaf=3).fit(x, y)
    respelt = x.assign(
        day=x["day"].cat.rename_categories(lambda day: f"{day:%Y-%m-%d}"),
        flag=x["flag"].cat.rename_categories(["false", "true"]),
        shop=x["shop"].cat.rename_categories("{:06.2f}".format),
    )
    model = kb.from_trees(fitted)
    answer = eagerly(model, respelt)
    np.testing.assert_allclose(answer["probabilities"], fitted.predict_proba(x), atol=1e-6)
    assert answer["label"].numpy().astype(str).tolist() == fitted.predict(x).tolist()
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="'shop' only by its numbers"
    ) as raised:
        eagerly(model, x.assign(shop="north"))
    assert "north" not in str(raised.value)


def test_a_forest_takes_labels_for_its_codes_and_no_gaps_if_its_source_takes_none():
    x = pd.DataFrame({"size": RNG.normal(size=ROWS), "colour": RNG.integers(2, size=ROWS)})
    fitted = ensemble.GradientBoostingRegressor(n_estimators=3).fit(x, x.sum(axis=1))
    model = kb.from_trees(fitted, categories={"colour": ["red", "blue"]})
    named = x.assign(colour=np.array(["red", "blue"])[x["colour"]])
    np.testing.assert_allclose(eagerly(model, named)["prediction"], fitted.predict(x), atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)no missing values.*colour"):
        eagerly(model, named.assign(colour="green"))


@pytest.mark.filterwarnings("ignore:float32 cannot separate")
def test_thresholds_that_float32_cannot_separate_are_served_exactly(tmp_path):
    x = pd.DataFrame({"time": 1.7e9 + np.arange(ROWS), "share": RNG.normal(size=ROWS).round(1)})
    x.loc[::17, "time"] = np.nan
    fitted = lgb.LGBMRegressor(**LGB).fit(x, np.sin(np.arange(ROWS) / 9) + x["share"])
    model = kb.from_trees(fitted)
    actual = exported(model, tmp_path)(**request(x, x))["prediction"]
    np.testing.assert_allclose(actual, fitted.predict(x), atol=1e-6)
    shorter = kb.truncate(model, 2).predict(x, verbose=0)[:, 0]
    np.testing.assert_allclose(shorter, fitted.predict(x, num_iteration=2), atol=1e-6)


def test_the_check_notices_a_row_that_crosses_a_threshold(tmp_path, monkeypatch):
    fitted = lgb.LGBMRegressor(**LGB).fit(TABLE[["weight"]], SIGNAL)
    monkeypatch.setattr(tree_columns.TreeColumns, "_narrowed", lambda _, numbers: numbers)
    with pytest.raises(ValueError, match="'serving_columns' differs from its source"):
        kb.export(kb.from_trees(fitted), tmp_path)


def test_lightgbms_ordered_categories_and_plain_codes_find_their_columns():
    x = pd.DataFrame(
        {
            "flag": RNG.integers(2, size=ROWS),
            "grade": category(["low", "mid", "high"], ordered=True),
            "zone": 100 * RNG.integers(4, size=ROWS),
            "town": category(["a", "b"]),
        }
    )
    y = x["grade"].cat.codes + (x["zone"] == 100) + x["town"].cat.codes
    fitted = lgb.LGBMRegressor(**LGB).fit(x, y, categorical_feature=["zone", "town"])
    x.loc[::9, "zone"] = 7
    actual = eagerly(kb.from_trees(fitted), x.astype({"zone": str}))["prediction"]
    np.testing.assert_allclose(actual, fitted.predict(x), atol=1e-6)


@pytest.mark.parametrize("labels", [[1, 2, 3], ["low", "mid", "high"]])
def test_lightgbm_labels_with_two_readings_are_refused_until_they_are_named(labels, tmp_path):
    x = pd.DataFrame({"grade": category(labels, True), "zone": RNG.integers(3, size=ROWS)})
    y = 5.0 * (x["zone"] == 1) + x["grade"].cat.codes
    fitted = lgb.LGBMRegressor(**LGB).fit(x, y, categorical_feature=["zone"])
    file = saved(fitted, tmp_path / "model.txt")
    with pytest.raises(ValueError, match=r"among \['grade', 'zone'\].*categories="):
        kb.export(kb.from_trees(file), tmp_path / "export")
    with pytest.warns(UserWarning, match="no signature 'serving_columns'"):
        assert kb.from_trees(fitted).more_signatures(None) == ({}, {})
    for categories in (["grade"], {"grade": labels}):
        answer = eagerly(kb.from_trees(file, categories=categories), x.astype({"zone": str}))
        np.testing.assert_allclose(answer["prediction"], fitted.predict(x), atol=1e-6)
    with pytest.raises(ValueError, match="must list as many columns"):
        kb.from_trees(file, categories=["grade", "zone"])


def test_an_xgboost_file_without_its_labels_is_refused_until_they_are_given(tmp_path):
    towns = ["Évry", "Köln", "Ulm"]  # XGBoost stores these cut short.
    x = pd.DataFrame({"town": category(towns)})
    fitted = xgb.XGBRegressor(**XGB).fit(x, x["town"].cat.codes % 2)
    file = saved(fitted, tmp_path / "model.json")
    with pytest.raises(ValueError, match=r"categories of \['town'\].*categories="):
        encoding.settled_labels(kb.from_trees(file).layers[1])
    with pytest.raises(ValueError, match="other labels for 'town'"):
        kb.from_trees(file, categories={"town": towns[::-1]})
    answer = eagerly(kb.from_trees(file, categories={"town": towns}), x)
    np.testing.assert_allclose(answer["prediction"], fitted.predict(x), atol=1e-6)

    codes = RNG.integers(4, size=(ROWS, 1))
    options = {"feature_names": ["zone"], "feature_types": ["c"], "enable_categorical": True}
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(codes, codes % 2, **options), 2)
    with pytest.raises(ValueError, match="only 1 labels"):
        kb.from_trees(booster, categories={"zone": ["north"]})
    model, codes[0] = kb.from_trees(booster, categories={"zone": None}), 9
    answer = eagerly(model, pd.DataFrame(codes.astype(str)))
    np.testing.assert_allclose(answer["prediction"], booster.inplace_predict(codes), atol=1e-6)


def test_a_file_that_an_editor_saved_is_read_and_any_other_is_refused_by_name(tmp_path):
    light, boosted = lgb.LGBMRegressor(**LGB), xgb.XGBRegressor(**XGB)
    text = saved(light.fit(TABLE, SIGNAL), tmp_path / "a.txt").read_text()
    document = saved(boosted.fit(TABLE, SIGNAL), tmp_path / "a.json").read_text()
    file = tmp_path / "model"
    for fitted, content in [(light, text), (boosted, json.dumps(json.loads(document), indent=1))]:
        file.write_text(content + "\n\n", "utf-8-sig", newline="\r\n")
        np.testing.assert_allclose(kb.from_trees(file)(TABLE)[:, 0], fitted.predict(TABLE), 1e-5)
    for content, message in [
        (text[: len(text) // 3], "damaged LightGBM model"),
        (text[:-9], "damaged LightGBM model"),
        (text.replace("leaf_value", "leaf", 1), "damaged LightGBM model"),
        (document[:-99], "damaged XGBoost model"),
        ('{"learner": {}}', "damaged XGBoost model"),
        (json.dumps(light.booster_.dump_model()), "not a model file"),
        ("", "not a model file"),
        ('{"ctr_data": {}, "oblivious_trees": []}', "not supported.*CatBoost"),
        (text.replace("version=v4", "version=v5"), "format 5"),
    ]:
        file.write_text(content)
        with pytest.raises(ValueError, match=message):
            kb.from_trees(str(file))
    with pytest.raises(FileNotFoundError):
        kb.from_trees(tmp_path / "absent.txt")


def test_a_file_of_a_later_xgboost_is_refused(tmp_path):
    booster = xgb.XGBRegressor(**XGB).fit(TABLE, SIGNAL).get_booster()
    document = json.loads(booster.save_raw("json"))
    major, minor, patch = document["version"]
    as_json = json.dumps(document | {"version": [major, minor + 1, patch]}).encode()
    as_ubjson = booster.save_raw("ubj")
    as_ubjson[-4] += 1  # The file ends in "i", major, "i", minor, "i", patch and a brace.
    for content in (as_json, as_ubjson):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(ValueError, match=f"written by XGBoost {major}.{minor + 1}.{patch},"):
            kb.from_trees(tmp_path / "model")


def test_the_missing_value_that_an_old_xgboost_file_records_is_not_ignored(tmp_path):
    booster = xgb.XGBRegressor(**XGB).fit(TABLE, SIGNAL).get_booster()
    booster.set_attr(scikit_learn=json.dumps({"missing": np.nan}))
    actual = kb.from_trees(saved(booster, tmp_path / "model.json"))(TABLE)[:, 0]
    np.testing.assert_allclose(actual, booster.inplace_predict(TABLE), atol=1e-5)
    booster.set_attr(scikit_learn=json.dumps({"missing": -999}))
    with pytest.raises(ValueError, match="missing=-999"):
        kb.from_trees(saved(booster, tmp_path / "model.json"))
