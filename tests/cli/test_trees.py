"""The commands take a model file of LightGBM or XGBoost."""

import functools
import io
import json

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import xgboost as xgb
from sklearn import metrics

import keras_boostres as kb
from keras_boostres.tabular.files import imported_model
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
    assert boostres("predict model.txt loud.csv") == boostres("predict model.txt rows.csv")
    with pytest.warns(UserWarning, match=r"'town'.*\['Ulm '\]"):
        imported_model.ImportedModel(kb.from_trees(classifier)).predict(*read_chunks("loud.csv"))


def test_mistakes_are_named(boostres, classifier, tmp_path):
    TABLE.replace({"yes": "gone"}).to_csv("renamed.csv", index=False)
    TABLE.astype({"member": str}).replace({"False": "n"}).to_csv("words.csv", index=False)
    (tmp_path / "notes.txt").write_text("tree")
    for command, message in {
        "evaluate model.txt renamed.csv --target churn": "do not follow the sorted labels",
        "evaluate model.txt rows.csv": "Pass --target",
        "update model.txt rows.csv --target churn": "Pass --out",
        "predict model.txt words.csv": "line",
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


def test_update_makes_an_estimator_that_holds_the_trees(boostres, classifier, monkeypatch):
    briefly = functools.partial(imported_model.estimator_from, max_steps=1)
    monkeypatch.setattr(imported_model, "estimator_from", briefly)
    TABLE.drop(columns=["id", "sales"]).to_csv("new.csv", index=False)
    assert "new.keras" in boostres("update model.txt new.csv --target churn --out new.keras")
    # After one step the networks know next to nothing, so this is the trees' doing.
    updated = kb.load("new.keras").predict_proba(X)[:, 1]
    assert np.corrcoef(updated, classifier.predict_proba(X)[:, 1])[0, 1] > 0.9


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
    estimator = imported_model.estimator_from(read_forest(tmp_path / "model.json"))
    assert estimator.objective.get_config().items() >= expected.items()
