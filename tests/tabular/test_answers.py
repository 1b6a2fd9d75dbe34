"""Explanations, the summary, and predictions with an exposure."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import FIXTURES, TABLE, trees_alone

import keras_boostres as kb
from keras_boostres.tabular.fitted import explanations
from keras_boostres.tabular.fitted.table import FittedTable

RNG = np.random.default_rng(0)
TREES = {"max_steps": 60}
X = pd.DataFrame(
    {
        "id": [f"c{n}" for n in range(8000)],
        "a": RNG.normal(size=8000),
        "b": RNG.normal(size=8000),
        "<kind>": RNG.choice(["calm", "wild"], 8000),
    }
)
IS_WILD = (X["<kind>"] == "wild").to_numpy()
Y = (
    X["a"] + X["a"] * (X["b"] > 0) + IS_WILD + RNG.normal(size=8000) * np.where(IS_WILD, 1, 0.2)
).to_numpy()

pytestmark = pytest.mark.filterwarnings("ignore:Left out")


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    file = tmp_path_factory.mktemp("answers") / "model.keras"
    trees_alone(kb.BoostResRegressor(**TREES)).fit(X[:5000], Y[:5000]).save(file)
    return kb.load(file)


def test_an_old_model_says_that_it_has_no_intervals_or_explanations():
    old = kb.load(FIXTURES / "regressor.keras")
    for method in (old.predict_interval, old.explain):
        with pytest.raises(ValueError, match="Fit it again"):
            method(TABLE)
    assert list(old.summary().tables) == ["Columns", "Members"]


def test_explanations_are_close_to_exact_shapley_values(regressor):
    names, rows, background = ["a", "b", "<kind>"], X[5000:5004], X[:2000]

    def worth(known):
        mixed = pd.concat([background.assign(**row[list(known)]) for _, row in rows.iterrows()])
        return regressor.predict(mixed).reshape(len(rows), -1).mean(axis=1)

    worths = {frozenset(s): worth(s) for k in range(4) for s in itertools.combinations(names, k)}
    exact = pd.DataFrame(0.0, rows.index, names)
    for order in itertools.permutations(names):
        for k, name in enumerate(order):
            step = worths[frozenset(order[: k + 1])] - worths[frozenset(order[:k])]
            exact[name] += step / math.factorial(3)
    explained = regressor.explain(rows)
    assert list(explained) == ["baseline", *X]
    assert not explained["id"].any()
    pd.testing.assert_frame_equal(explained[names], exact, atol=0.1)
    np.testing.assert_allclose(explained.sum(axis=1), regressor.predict(rows), atol=1e-5)
    np.testing.assert_allclose(regressor.explain(rows[3:4]), explained[3:4], atol=1e-5)


def test_explanations_are_exact_for_pairs_of_columns_over_the_whole_background(monkeypatch):
    x = RNG.normal(size=(200, 40))
    fitted = trees_alone(kb.BoostResRegressor(max_steps=1)).fit(x, x[:, 0])
    monkeypatch.setattr(FittedTable, "predict", lambda _, rows: rows.x[:, :1] * rows.x[:, 1:2])
    monkeypatch.setattr(explanations, "_CELLS_AT_ONCE", 40 * 40 * 50)
    a, b = fitted.encode(x[:3])[:, :2].T
    donor_a, donor_b = fitted.table_.background.x[:, :2, None].swapaxes(0, 1)
    expected = np.mean((a - donor_a) * (b + donor_b) / 2, axis=0)
    np.testing.assert_allclose(fitted.explain(x[:3])["x0"], expected, atol=1e-5)


def test_a_classifiers_explanation_sums_to_a_probability():
    y = np.array(["low", "mid", "top"])[np.digitize(Y[:600], [0, 1])]
    fitted = trees_alone(kb.BoostResClassifier(**TREES | {"max_steps": 5})).fit(X[:600], y)
    probabilities = fitted.predict_proba(X[:9])
    for label, expected in [(None, probabilities.max(axis=1)), ("mid", probabilities[:, 1])]:
        np.testing.assert_allclose(
            fitted.explain(X[:9], target_class=label).sum(axis=1), expected, atol=1e-6
        )
    with pytest.raises(ValueError, match="'other' is not among"):
        fitted.explain(X[:1], target_class="other")


def test_summary(regressor, capsys):
    summary = regressor.summary()
    assert capsys.readouterr().out == f"{summary}\n"
    assert "category of 2 levels" in str(summary)
    assert "&lt;kind&gt;" in summary._repr_html_()
    *_, left_out, plan, members, scores = summary.tables.values()
    assert plan["settings"][0].startswith("up to 60 rounds")
    assert left_out.to_numpy().tolist() == [["id", "it identifies rows"]]
    assert members.to_numpy().tolist() == [["boosted_trees", 1]]
    rmse = scores.set_index("metric").loc["rmse"]
    assert rmse["model"] == pytest.approx(np.std(regressor.predict(X[5000:]) - Y[5000:]), rel=0.1)
    assert rmse["constant"] == pytest.approx(Y.std(), rel=0.1)


@pytest.mark.parametrize("objective", ["poisson", pytest.param("tweedie", marks=pytest.mark.slow)])
def test_predictions_are_proportional_to_the_exposure(objective, tmp_path):
    years = np.where(IS_WILD, RNG.uniform(0.1, 1, 8000), RNG.uniform(0, 4, 8000).round())
    x = pd.DataFrame({"years": years, "wild": IS_WILD * 1.0})
    claims = RNG.poisson(years * np.where(IS_WILD, 3, 0.5))
    fitted = trees_alone(kb.BoostResRegressor(objective=objective, exposure="years")).fit(x, claims)
    rows = {"years": [1.0, 10.0, 0.0, 2.0], "wild": [1.0, 1.0, 1.0, 0.0]}
    np.testing.assert_allclose(fitted.predict(rows), [3, 30, 0, 1], rtol=0.08)
    for same in (
        kb.staged_predict(fitted, rows, stages=[fitted.model_.count_stages()])[0, :, 0],
        fitted.explain(rows).sum(axis=1),
    ):
        np.testing.assert_allclose(same, fitted.predict(rows), atol=1e-4)
    assert fitted.predict_interval(x).min() == 0

    fitted.save(tmp_path / "model.keras")
    served = tf.saved_model.load(kb.load(tmp_path / "model.keras").export(tmp_path / "served"))
    tensors = {name: tf.constant(values, "float64") for name, values in rows.items()}
    call = served.signatures["serving_default"]
    np.testing.assert_allclose(call(**tensors)["prediction"], fitted.predict(rows), rtol=1e-5)
    quantiles = served.signatures["serving_quantiles"](**tensors)["quantiles"]
    assert not quantiles[2].numpy().any()  # no exposure, no claim
    np.testing.assert_allclose(quantiles, fitted.predict_quantiles(rows), rtol=1e-5, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="exposure"):
        call(**tensors | {"years": -tensors["years"]})
    with pytest.raises(ValueError, match="exposure"):
        fitted.predict({"years": [np.nan], "wild": [1.0]})
    with pytest.raises(ValueError, match="no exposure"):
        fitted.fit(x, claims + 1)


def test_a_blend_answers_alike_in_a_compiled_batch_and_after_its_weights_change():
    blend, many = kb.load(FIXTURES / "classifier.keras"), pd.concat([TABLE] * 43)
    for _ in range(2):
        np.testing.assert_allclose(
            blend.predict_proba(many)[-48:], blend.predict_proba(TABLE), atol=1e-5
        )
        blend.model_.temperature.assign(2 * blend.model_.temperature)
