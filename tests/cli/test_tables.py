"""The commands, on models of tables."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import keras_boostres as kb
from boostres_cli import runtime
from keras_boostres.tabular.files import labelled, table_files, training
from keras_boostres.tabular.files.predicting import prediction_tables
from keras_boostres.trees.frames import as_table

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"size": RNG.normal(size=300).round(6), "kind": RNG.choice(["a", "b"], 300)})
TABLE["Sold"] = np.where(TABLE["size"] + (TABLE["kind"] == "a") > 0.5, "yes", "no")
TREES = "--max-steps 3"
pytestmark = pytest.mark.usefixtures("trees_alone")


@pytest.fixture(autouse=True)
def _sales_file(tmp_path):
    TABLE.to_csv(tmp_path / "sales.csv", index=False)


def test_train_predict_evaluate_update_export(boostres):
    assert "Sold (2 classes)" in boostres("train sales.csv --target sold --max-steps 40")
    predictions = pd.read_csv(io.StringIO(boostres("predict model.keras sales.csv")))
    assert list(predictions) == ["label", "probability_no", "probability_yes"]
    accuracy = (predictions["label"] == TABLE["Sold"]).mean()
    assert accuracy > 0.85

    TABLE.assign(Sold=TABLE["Sold"].str.upper() + ".").to_parquet("sales.parquet")
    assert f"accuracy: {accuracy:.7g}" in boostres("evaluate model.keras sales.parquet")
    old = kb.load("model.keras")
    printed = boostres("update model.keras sales.csv")
    assert "held-out rows: 60" in printed
    assert "learnt from 300 rows" in printed
    held = np.random.default_rng(0).permutation(300)[:60]
    loss = metrics.log_loss(TABLE["Sold"][held], old.predict_proba(TABLE.iloc[held]))
    assert f"log_loss: old {loss:.5g}, new " in printed
    boostres("predict model.keras sales.parquet --out after.parquet")
    assert not np.allclose(pd.read_parquet("after.parquet").iloc[:, 1], predictions.iloc[:, 1])
    assert boostres("export model.keras served") == "served/1\n"


def test_constraints_class_weights_and_the_metric_reach_the_estimator(boostres):
    TABLE.assign(age=RNG.random(300)).to_csv("ages.csv", index=False)
    flags = "--decreasing SIZE --increasing age --class-weight balanced --metric auc"
    boostres(f"train ages.csv --target Sold {flags} {TREES}")
    model = kb.load("model.keras")
    assert (model.class_weight, model.eval_metric) == ("balanced", "auc")
    assert model.table_.monotonic == {"size": -1, "age": 1}


def test_a_files_decimal_mark_reaches_training_and_prediction(boostres):
    """Only the column of rates shows that the point in 1.500 separates thousands."""
    table = pd.DataFrame({"km": np.resize([1500, 2250, 12], 60), "rate": RNG.random(60).round(2)})
    table.assign(y=table["km"] / 7, km=np.resize(["1.500", "2.250", "12"], 60)).to_csv(
        "german.csv", sep="\t", decimal=",", index=False
    )
    boostres(f"train german.csv --target y {TREES}")
    model = kb.load("model.keras")
    assert model.table_.encoder.format_cell(0, 0) == "1500"
    written = pd.read_csv(io.StringIO(boostres("predict model.keras german.csv")))
    np.testing.assert_allclose(written["prediction"], model.predict(table), 1e-6)


def test_refusals_are_one_line_and_leave_the_model_whole(boostres, tmp_path):
    boostres("train sales.csv --target Sold --max-steps 1")
    saved = (tmp_path / "model.keras").read_bytes()
    (tmp_path / "empty.csv").touch()
    TABLE.drop(columns="kind").to_csv("narrow.csv")
    TABLE.assign(Sold="no").to_csv("one.csv", index=False)
    TABLE.assign(Sold="maybe").to_csv("new.csv", index=False)
    TABLE.assign(size=np.inf).to_csv("infinite.csv", index=False)
    Path("garbled.csv").write_text("size,kind\n1,a\n\nmany,b\n")
    Path("summed.csv").write_text("size,kind\n1.5,a\n2,b\n3.5,Total\n")
    for command, cause in {
        "train sales.csv --target price": "no column 'price'",
        "train one.csv --target Sold": "1 class",
        "train empty.csv --target Sold": "is empty",
        "train sales.csv --target Sold --out model.h5": "end in .keras",
        "train sales.csv --target Sold --increasing kind": "'kind'",
        "train sales.csv --target Sold --increasing size --decreasing size": "cannot be both",
        "train sales.csv --target Sold --metric rmse": "rmse",
        "train sales.csv --target size --objective huber --class-weight balanced": "needs a class",
        "predict model.keras sales.csv --quantiles 0.5": "need a regression",
        "predict model.keras sales.csv --quantiles P10": "such as 0.1,0.5,0.9",
        "evaluate model.keras sales.csv --weight size": "non-negative",
        "update model.keras infinite.csv": "'size' holds an infinite value",
        "update model.keras new.csv": "'maybe' is not among",
        "predict model.keras garbled.csv": "In line 4: Column 'size' holds 'many'",
        "predict model.keras summed.csv": "In line 4, the numbers are totals",
        "predict model.keras narrow.csv": "no column 'kind'",
        "predict model.keras sales.csv --out sales.csv": "would replace",
        "predict sales.csv sales.csv": "is not supported",
    }.items():
        message = boostres(command)
        assert message.startswith("Error: ")
        assert cause in message
        assert "\n" not in message
    assert (tmp_path / "model.keras").read_bytes() == saved


def test_a_long_sorted_file_without_a_header_is_streamed(boostres, monkeypatch):
    monkeypatch.setattr(labelled, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 70)
    streamed = []
    monkeypatch.setattr(training, "learn_rows", lambda same, rows, _: streamed.append(rows) or same)
    table = TABLE.sort_values("Sold")
    table.iloc[-1, -1] = "rare"
    table.to_csv("bare.tsv", sep="\t", header=False, index=False)
    assert "3 classes" in boostres(f"train bare.tsv --no-header --target column_3 {TREES}")
    assert sum(map(len, streamed)) == 300
    assert all(len(np.unique(rows.y)) > 1 for rows in streamed)


def test_tune_holds_out_as_train_does_and_saves_its_best_settings(boostres):
    TABLE.assign(shop=np.arange(300) // 100).to_csv("shops.csv", index=False)
    flags = "--model grownet --trials 1 --max-steps 2 --group shop --drop Sold"
    printed = boostres(f"tune shops.csv --target size {flags}")
    model = kb.load("model.keras")
    assert f"hidden_units: {model.model_.members[0].hidden_units}" in printed
    assert list(model.feature_names_in_) == ["kind"]
    # The one trial held out the same shop as the final fit did.
    assert model.validation_scores_["model"]["rows"] == 100
    assert f"held-out rmse: {model.validation_scores_['model']['rmse']:.5g}" in printed


def test_a_ranker_is_scored_and_updated_by_its_queries(boostres, monkeypatch):
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 70)
    x, queries = TABLE[["size"]], np.arange(300) % 30
    grades = pd.Series(np.digitize(x["size"] + RNG.normal(size=300), [0, 1]), name="grade")
    ranker = kb.BoostResRanker("grownet", model_options={"num_stages": 1}, max_steps=1, eval_at=3)
    ranker.fit(x, grades, qid=queries).save("ranker.keras")
    x.assign(grade=grades, query=[f"q{n}" for n in queries]).to_csv("clicks.csv", index=False)
    scores = boostres("evaluate ranker.keras clicks.csv --group query").split()
    assert scores[:5] == ["rows:", "300", "queries:", "30", "ndcg@3:"]
    assert float(scores[5]) == pytest.approx(ranker.score(x, grades, qid=queries), 1e-5)
    for command in ("evaluate", "update"):
        assert "Pass --group" in boostres(f"{command} ranker.keras clicks.csv")
    printed = boostres("update ranker.keras clicks.csv --group query")
    assert "held-out rows: 60\nheld-out queries: 6\nndcg@3: old" in printed
    assert not np.allclose(kb.load("ranker.keras").predict(x), ranker.predict(x))


def test_empty_rows_neither_train_nor_get_a_prediction(boostres):
    table = TABLE.assign(Sold=[" YES", "NO ", *TABLE["Sold"][2:]])
    Path("gaps.csv").write_text(table.to_csv(index=False) + ",,\n\nNA,NA,NA\n---,---,---\n")
    boostres("train gaps.csv --target Sold --max-steps 1")
    assert kb.load("model.keras").classes_.tolist() == ["no", "yes"]
    predictions = pd.read_csv(io.StringIO(boostres("predict model.keras gaps.csv")))
    assert predictions["label"][299:].notna().tolist() == [True, False, True, False]
    assert "rows: 300" in boostres("evaluate model.keras gaps.csv")


def test_the_whole_target_decides_the_task_and_keeps_its_format(boostres, monkeypatch):
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 70)
    table = TABLE.assign(Sold=["0 €"] * 298 + ["1.200,50 €", "1.000 €"])
    table.to_csv("costs.csv", index=False, sep=";", encoding="cp1252")
    train = "train costs.csv --target Sold --max-steps 1"
    assert "--encoding" in boostres(train)
    assert "regression" in boostres(f"{train} --encoding cp1252")
    assert kb.load("model.keras").table_.targets.number_format.read(pd.Series(["2.000"])) == [2000]


def test_an_unwritable_out_is_found_before_the_fit(boostres, monkeypatch):
    monkeypatch.setattr(training, "fit_labelled", None)
    assert "Cannot write" in boostres("train sales.csv --target Sold --out sales.csv/model.keras")


CLAIMS = pd.DataFrame(
    {
        "policy": [f"{n:05}" for n in range(300)],
        "=note": ["=1+1", "-007", "late", "+47 22"] * 75,
        "day": pd.date_range("2024-01-01", periods=300)[::-1].strftime("%d/%m/%Y"),
        "customer": np.arange(300) // 10,
        "years": np.resize([0.5, 1, 2], 300),
        "count": np.resize(["1", "2,000"], 300),
        "claims": RNG.poisson(np.resize([1, 2, 4], 300)),
    }
)


def test_business_flags(boostres):
    CLAIMS.to_csv("claims.csv", index=False)
    flags = "--exposure years --objective poisson --drop POLICY --weight count --group customer"
    summary = boostres(f"train claims.csv --target claims {flags} --text =note {TREES}")
    lines = {" ".join(line.split()) for line in summary.splitlines()}
    assert {"policy it was dropped", "count it is the weight", "customer it is the group"} <= lines
    assert "text of 4 different values" in summary

    model, weights = kb.load("model.keras"), np.resize([1, 2000], 300) * CLAIMS["years"]
    rates = CLAIMS["claims"] / CLAIMS["years"], model.predict(CLAIMS) / CLAIMS["years"]
    deviance = metrics.mean_poisson_deviance(*rates, sample_weight=weights)
    name, value = boostres("evaluate model.keras claims.csv --weight count").split()[2:4]
    assert (name, float(value)) == ("poisson_deviance:", pytest.approx(deviance, 1e-5))
    assert summary.index("poisson_deviance") < summary.index("rmse")
    assert boostres("report model.keras claims.csv --weight count") == "report.html\n"
    assert f"poisson_deviance</th><td>{deviance:.4g}" in Path("report.html").read_text("utf-8")

    table = pd.read_csv(io.StringIO(boostres("predict model.keras claims.csv --quantiles .1,0.9")))
    expected = model.predict_quantiles(CLAIMS, [0.1, 0.9])
    np.testing.assert_allclose(table[["quantile_0.1", "quantile_0.9"]], expected, 1e-6)

    CLAIMS[:4].to_csv("new.csv", index=False)
    command = "predict model.keras new.csv --keep policy --keep =note --explain --interval 0.8"
    table = pd.read_csv(io.StringIO(boostres(command)), dtype={"policy": str})
    assert list(table)[:6] == ["policy", "'=note", "prediction", "lower", "upper", "baseline"]
    assert table["policy"].tolist() == ["00000", "00001", "00002", "00003"]
    assert table["'=note"].tolist() == ["'=1+1", "-007", "late", "'+47 22"]
    np.testing.assert_allclose(table.iloc[:, 5:].sum(axis=1), table["prediction"], rtol=1e-5)
    boostres(f"{command} --out new.parquet")
    assert pd.read_parquet("new.parquet")["=note"].tolist() == CLAIMS["=note"][:4].tolist()
    CLAIMS[:4].reindex(range(5)).to_csv("new.csv", index=False)
    boostres(f"{command} --out padded.csv")
    padded = pd.read_csv("padded.csv")
    np.testing.assert_allclose(padded["prediction"], [*table["prediction"], np.nan], rtol=1e-6)


def test_several_targets_get_numbered_columns(boostres):
    x, y = TABLE[["size"]], np.c_[TABLE["size"], -TABLE["size"]]
    options = {"num_trees": 1, "depth": 1}
    model = kb.BoostResRegressor("dndf", max_steps=1, model_options=options).fit(x, y)
    (table,) = prediction_tables(model, [as_table(x[:2])], explain=True, quantiles=[0.2, 0.8])
    np.testing.assert_allclose(
        table["quantile_0.2_2"], model.predict_quantiles(x[:2], [0.2])[:, 1, 0]
    )
    explained = table["baseline_2"] + table["contribution_size_2"]
    np.testing.assert_allclose(explained, table["prediction_2"], atol=1e-5)


def test_validation_by_time_or_on_a_second_table(boostres):
    table = CLAIMS[["day"]].assign(y=np.arange(300.0), w=1)
    table.to_csv("days.csv", index=False)
    table[:9].assign(w=np.arange(9) // 2).to_csv("held.csv", index=False)
    train = f"train days.csv --target y --weight w {TREES}"
    assert "on 60 held-out rows" in boostres(f"{train} --time-column day")
    # The latest fifth has the targets 0 to 59.
    assert kb.load("model.keras").validation_scores_["constant"]["mae"] == pytest.approx(15)
    assert "on 7 held-out rows" in boostres(f"{train} --validation held.csv")
    model = kb.load("model.keras")
    mae = np.average(abs(model.predict(table[:9]) - np.arange(9)), weights=np.arange(9) // 2)
    assert model.validation_scores_["model"]["mae"] == pytest.approx(mae, rel=1e-4)
    assert "in one way" in boostres(f"{train} --validation held.csv --time-column day")


def test_a_long_files_target_encoding_counts_each_row_once(boostres, monkeypatch):
    monkeypatch.setattr(labelled, "SAMPLE_ROWS", 200)
    TABLE.assign(kind=[f"k{n % 32}" for n in range(300)]).to_csv("long.csv", index=False)
    boostres(f"train long.csv --target Sold {TREES}")
    assert kb.load("model.keras").table_.target_encoder.means.table.values[:, 0].sum() == 300


@pytest.mark.filterwarnings("always")
def test_a_command_prints_each_warning_once(monkeypatch, capsys):
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    with runtime.library():
        for text in "aba":
            warnings.warn(text, stacklevel=1)
    assert capsys.readouterr().err == "Warning: a\nWarning: b\n"
