"""The commands take a model file of LightGBM or XGBoost."""

import functools
import io
import json
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import xgboost as xgb
from sklearn import metrics

import keras_boostres as kb
from keras_boostres.tabular.config import AutoConfig, EnsembleConfig
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.files import updating
from keras_boostres.tabular.files.imported_model import ImportedModel
from keras_boostres.tabular.files.table_files import read_chunks
from keras_boostres.trees.importing import read_forest

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "unit price": np.where(RNG.random(120) < 0.1, np.nan, RNG.normal(size=120).round(3)),
        "town": pd.Categorical(RNG.choice(["Évry", "NA", "007", None], 120)),
        "member": RNG.random(120) < 0.5,
    }
)
SALES = (X["unit price"] > 0) + 1 * (X["town"] == "NA") + 2 * (X["town"] == "007") + X["member"]
TABLE = X.assign(id=range(120), sales=SALES, churn=np.where(SALES > 1, "yes", "no"))
LGB = {"n_estimators": 4, "min_child_samples": 3, "min_data_per_group": 3, "verbose": -1}


@pytest.fixture
def classifier(tmp_path):
    TABLE.to_csv(tmp_path / "rows.csv", index=False)
    fitted = lgb.LGBMClassifier(**LGB).fit(X, TABLE["churn"])
    fitted.booster_.save_model(tmp_path / "model.txt")
    return fitted


def test_predict_and_evaluate_give_lightgbms_own_results(boostres, classifier):
    expected = classifier.predict_proba(X)[:, 1]
    TABLE.iloc[:, ::-1].to_csv("german.csv", index=False, sep=";", decimal=",")
    kb.from_trees(classifier).save("model.keras")
    for arguments, name in [("model.txt rows.csv", 1), ("model.keras german.csv", "yes")]:
        printed = pd.read_csv(io.StringIO(boostres(f"predict {arguments} --keep id")))
        np.testing.assert_allclose(printed[f"probability_{name}"], expected, atol=1e-6)
        assert printed["id"].tolist() == TABLE["id"].tolist()

    lines = boostres("evaluate model.txt rows.csv --target churn").splitlines()
    auc = float(dict(line.split(": ") for line in lines)["auc"])
    assert auc == pytest.approx(metrics.roc_auc_score(TABLE["churn"], expected))


def test_another_letter_case_is_the_same_label_and_an_unseen_one_is_named(boostres, classifier):
    TABLE.assign(town=X["town"].str.upper().fillna("Ulm") + " ").to_csv("loud.csv", index=False)
    model = ImportedModel(kb.from_trees(classifier).layers[1])
    with pytest.warns(UserWarning, match=r"'town'.*\['Ulm '\]"):
        actual = model.predict(*read_chunks("loud.csv"))
    np.testing.assert_allclose(actual, classifier.predict_proba(X), atol=1e-6)


def predicted(boostres, arguments):
    return pd.read_csv(io.StringIO(boostres(f"predict {arguments}")))["prediction"]


def test_padded_labels_and_infinities_get_the_sources_answers(boostres):
    codes = RNG.choice(["01067", "04109", "50667"], 120)
    table = pd.DataFrame({"postcode": codes, "ratio": RNG.choice([-np.inf, 1, 2, np.inf], 120)})
    table.to_csv("rows.csv", index=False)
    x = pd.read_csv("rows.csv").astype({"postcode": "category"})
    fitted = lgb.LGBMRegressor(**LGB).fit(x, 3.0 * (codes == "01067") + x["ratio"].clip(-5, 5))
    fitted.booster_.save_model("model.txt")
    np.testing.assert_allclose(predicted(boostres, "model.txt rows.csv"), fitted.predict(x), 1e-5)
    x.assign(postcode=[f"{int(code):,}" for code in codes], y=1).to_csv("rows.csv", index=False)
    np.testing.assert_allclose(predicted(boostres, "model.txt rows.csv"), fitted.predict(x), 1e-5)
    refusal = boostres("update model.txt rows.csv --target y --out new.keras")
    assert "does not read as the trees' label" in refusal


def test_a_cell_that_has_two_readings_is_refused_unless_its_file_settles_it(boostres):
    x = pd.DataFrame({"visits": np.arange(120) * 30, "plan": pd.Categorical(["a", " a"] * 60)})
    fitted = lgb.LGBMRegressor(**LGB).fit(x[["visits"]], x["visits"])
    fitted.booster_.save_model("model.txt")
    pd.DataFrame({"visits": ["2.509"], "amount": ["644,23"]}).to_excel("rows.xlsx", index=False)
    Path("alone.csv").write_text("visits;shop\n2.509;a\n")
    for name in ("rows.xlsx", "alone.csv"):
        assert "'2.509', whose mark could be" in boostres(f"predict model.txt {name}")
    Path("rows.csv").write_text("visits;amount\n2.509;644,23\n")
    expected = fitted.predict(pd.DataFrame({"visits": [2509]}))
    np.testing.assert_allclose(predicted(boostres, "model.txt rows.csv"), expected, 1e-5)

    lgb.LGBMRegressor(**LGB).fit(x, x["visits"]).booster_.save_model("model.txt")
    x.to_csv("rows.csv", index=False)
    assert "with and without a blank" in boostres("predict model.txt rows.csv")


def test_a_file_without_a_header_does_not_lose_its_first_row(boostres):
    x = RNG.normal(size=(120, 2))
    fitted = lgb.LGBMRegressor(**LGB).fit(x, x[:, 0])
    fitted.booster_.save_model("model.txt")
    np.savetxt("rows.csv", x, delimiter=",")
    assert "--no-header" in boostres("predict model.txt rows.csv")
    actual = predicted(boostres, "model.txt rows.csv --no-header")
    np.testing.assert_allclose(actual, fitted.booster_.predict(x), atol=1e-6)


def test_a_ranking_file_is_scored_by_its_queries_and_is_not_updated(boostres):
    fitted = lgb.LGBMRanker(**LGB).fit(X[["unit price"]], SALES, group=[12] * 10)
    fitted.booster_.save_model("model.txt")
    TABLE.assign(query=np.arange(120) // 12).to_csv("rows.csv", index=False)
    order = np.argsort(-fitted.predict(X[["unit price"]]).reshape(10, 12), kind="stable")
    gains = np.take_along_axis(2.0 ** SALES.to_numpy().reshape(10, 12) - 1, order, 1)
    expected = metrics.ndcg_score(gains, np.tile(-np.arange(12), (10, 1)), k=10)
    printed = boostres("evaluate model.txt rows.csv --target sales --group query")
    assert float(printed.split("ndcg@10: ")[1]) == pytest.approx(expected, 1e-5)
    refusal = boostres("update model.txt rows.csv --target sales --group query --out new.keras")
    assert "'lambdarank', is not supported" in refusal


def test_mistakes_are_named(boostres, classifier, tmp_path):
    TABLE.replace({"yes": "gone"}).to_csv("renamed.csv", index=False)
    TABLE.astype({"member": str}).replace({"False": "n"}).to_csv("words.csv", index=False)
    (tmp_path / "notes.txt").write_text("tree")
    (tmp_path / "model.cbm").write_bytes(b"CBM1")
    (tmp_path / "ydf").mkdir()
    for command, message in {
        "evaluate model.txt renamed.csv --target churn": "do not follow the sorted labels",
        "evaluate model.txt rows.csv": "Pass --target",
        "update model.txt rows.csv --target churn": "Pass --out",
        "predict model.txt words.csv": "line",
        "predict model.cbm rows.csv": "is not supported",
        "evaluate ydf rows.csv": "is not supported",
        "export notes.txt out": "not a model file",
        "export model.txt out --categories notes.txt": "takes a JSON file",
    }.items():
        assert message in boostres(command)


def test_export_asks_for_the_labels_that_xgboost_cut_short(boostres, tmp_path):
    fitted = xgb.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1).fit(X, SALES)
    fitted.save_model("model.ubj")
    assert "--categories FILE" in boostres("export model.ubj sales")
    (tmp_path / "labels.json").write_text(json.dumps({"town": list(X["town"].cat.categories)}))
    served = tf.saved_model.load(
        boostres("export model.ubj sales --categories labels.json").strip()
    )
    answer = served.signatures["serving_columns"](
        unit_price=X["unit price"].to_numpy(),
        town=tf.constant(X["town"].astype(object).fillna("").tolist()),
        member=X["member"].to_numpy(float),
    )
    np.testing.assert_allclose(answer["prediction"], fitted.predict(X), atol=1e-5)


@pytest.fixture
def _brief_updates(monkeypatch):
    ensemble = EnsembleConfig(num_trees=(1, 1), depth=(1, 1), width=(8, 8))
    monkeypatch.setattr(TableEstimator, "auto_config", AutoConfig(ensemble=ensemble))
    briefly = functools.partial(updating.estimator_from, max_steps=5)
    monkeypatch.setattr(updating, "estimator_from", briefly)


def signature(boostres, model):
    """Export a model, and return it with its "serving_columns", which needs it alive."""
    served = tf.saved_model.load(boostres(f"export {model} served").strip())
    return served, served.signatures["serving_columns"]


@pytest.mark.usefixtures("_brief_updates")
def test_an_updated_model_answers_the_requests_of_its_source(boostres, classifier):
    TABLE.rename(columns={"unit price": "UnitPrice"}).to_csv("new.csv", index=False)
    printed = boostres("update model.txt new.csv --target churn --out new.keras")
    # These few rows are all held out in turn.
    loss = metrics.log_loss(TABLE["churn"], classifier.predict_proba(X))
    assert f"held-out rows: 120\nlog_loss: old {loss:.5g}, new " in printed

    (_, old), (_, new) = models = signature(boostres, "model.txt"), signature(boostres, "new.keras")
    assert new.structured_input_signature == old.structured_input_signature
    schema = json.loads(Path("served/2/assets.extra/columns.json").read_text())
    assert schema["serving_columns"] == ["unit_price", "town", "member"]
    request = {
        "unit_price": tf.constant(X["unit price"].fillna(np.inf).to_numpy()),
        "town": tf.constant(X["town"].astype(object).fillna("").tolist()),
        "member": tf.constant(X["member"].to_numpy(float)),
    }
    before, after = (serve(**request) for _, serve in models)
    assert {k: (v.dtype, v.shape) for k, v in after.items()} == {
        k: (v.dtype, v.shape) for k, v in before.items()
    }
    assert np.corrcoef(before["probabilities"][:, 1], after["probabilities"][:, 1])[0, 1] > 0.9


@pytest.mark.usefixtures("_brief_updates")
def test_updates_keep_the_constraints_of_a_file_that_does_not_record_them(boostres):
    x = pd.DataFrame({"debt": RNG.uniform(0, 10, 120), "age": RNG.normal(size=120)})
    source = xgb.XGBRegressor(n_estimators=5, monotone_constraints=(1, 0), n_jobs=1)
    source.fit(x, x["debt"] + np.sin(9 * x["age"])).save_model("model.json")
    x.assign(cost=-x["debt"]).to_csv("new.csv", index=False)
    for arguments in ("model.json new.csv --target cost --out new.keras", "new.keras new.csv"):
        assert "monotone in debt: increasing" in boostres(f"update {arguments}")
        rows = pd.DataFrame({"debt": np.linspace(-1, 11, 50), "age": 0.0})
        assert np.diff(kb.load("new.keras").predict(rows)).min() > -1e-5


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (lgb.LGBMRegressor(**LGB, objective="quantile", alpha=0.8), {"quantile": 0.8}),
        (lgb.LGBMRegressor(**LGB, objective="tweedie", tweedie_variance_power=1.2), {"power": 1.2}),
        (xgb.XGBRegressor(objective="reg:quantileerror", quantile_alpha=0.75), {"quantile": 0.75}),
        (xgb.XGBRegressor(objective="reg:tweedie", tweedie_variance_power=1.25), {"power": 1.25}),
    ],
    ids=["lightgbm quantile", "lightgbm tweedie", "xgboost quantile", "xgboost tweedie"],
)
def test_an_update_keeps_the_files_own_loss(source, expected, tmp_path):
    source.set_params(n_estimators=1).fit(X[["member"]], SALES)
    getattr(source, "booster_", source).save_model(tmp_path / "model.json")
    estimator = updating.estimator_from(read_forest(tmp_path / "model.json"))
    assert estimator.objective.get_config().items() >= expected.items()
