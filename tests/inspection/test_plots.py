"""The plots and the report."""

import html.parser

import families
import keras
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from families import FIXTURES, X, Y, trees_alone
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.tree import DecisionTreeClassifier

import keras_boostres as kb
from keras_boostres import inspection
from keras_boostres.diagnostics.losses import LabelledRows, raw_scores
from keras_boostres.tabular.inspection.columns import loss_rises, partial_dependence


@pytest.fixture
def ax():
    return Figure().subplots()


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_stage_plot_shows_the_log_loss(ax):
    model = kb.load(FIXTURES / "grownet.keras")
    expected = [metrics.log_loss(Y, stage) for stage in kb.staged_predict(model, X)]
    shown = inspection.plot_stages(model, X, Y, ax=ax).lines[0].get_ydata()
    np.testing.assert_allclose(shown, expected, 1e-5)


@pytest.mark.parametrize("units", [1, 2])
@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_a_sigmoids_report_has_its_log_loss(units, activation, tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(units, activation)])
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=activation is None))
    y = (X[:, :units] > 0).astype(int)
    rows = LabelledRows(model, X, y)
    loss = rows.losses(raw_scores(model, rows.x)).mean()
    assert loss == pytest.approx(units * model.evaluate(X, y, verbose=0), 1e-4)
    inspection.write_report(model, X, y, tmp_path / "page.html")
    assert f"{loss:.4g}" in (tmp_path / "page.html").read_text("utf-8")


def test_importances_are_the_rises_in_the_sources_log_loss(ax):
    source = lgb.LGBMClassifier(n_estimators=2, min_child_samples=5, verbose=-1).fit(X, Y)
    donors = X[np.random.default_rng(0).permutation(len(X))]
    tables = [X, *(np.where(is_given, donors, X) for is_given in np.eye(4, dtype=bool))]
    before, *after = (metrics.log_loss(Y, source.booster_.predict(each)) for each in tables)
    inspection.plot_importances(kb.from_trees(source), X, Y, feature_names="abcd", repeats=1, ax=ax)
    widths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(widths, np.sort(after) - before, atol=1e-5)
    assert ax.get_yticklabels()[-1].get_text() == "abcd"[np.argmax(after)]


def test_an_imported_tree_shows_its_split_and_leaves(ax):
    model = kb.from_trees(DecisionTreeClassifier().fit([[0, 1], [0, 2]], [1, 0]))
    inspection.plot_tree(model, feature_names="ab", class_names=["no", "yes"], ax=ax)
    assert texts(ax) == ["b\n≤ 1.5", "yes\n100%", "no\n100%"]
    with pytest.raises(ValueError, match="has 1 trees"):
        inspection.plot_tree(model, 1)


def test_a_neural_tree_sends_rows_that_pass_its_test_left(ax):
    model = kb.zoo.dndf(2, None, 1, 1, feature_fraction=1, hard=True, scale_inputs=False)
    values = {"kernel": [[[0.0], [2.0]]], "bias": [[-3.0]], "leaf_values": [[[7.0], [9.0]]]}
    for weight in model.trainable_weights:
        weight.assign(np.array(values[weight.name]))
    assert texts(inspection.plot_tree(model, ax=ax)) == ["+2 x1\n≥ 3", "+7", "+9"]
    assert np.ravel(model(np.array([[0, 2.0], [0, 1.0]]))).tolist() == [7, 9]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.links = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.text.append(text.strip())

    def after(self, text):
        return self.text[self.text.index(text) + 1 :]


PRICE, KIND = r"$\x$ <b>価格", "--><script>"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Return a weighted report on a classifier with awkward names, and what it should show."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("report") / "page.html"
    table = pd.DataFrame({PRICE: np.tile([100.0, 300.0], 100), KIND: np.tile(list("uuvv"), 50)})
    is_second = rng.random(200) < 0.1 + 0.6 * (table[PRICE] > 200) + 0.2 * (table[KIND] == "u")
    labels, weights = np.where(is_second, "<img src=x>", "& a"), rng.random(200)
    estimator = kb.BoostResClassifier(max_steps=3, monotonic_cst={PRICE: 1})
    families.trees_alone(estimator).fit(table, labels)
    inspection.write_report(estimator, table, labels, path, title="<i>", sample_weight=weights)
    return Page(path.read_text("utf-8")), is_second, estimator.predict_proba(table)[:, 1], weights


def test_a_report_stands_alone_in_raw_units_and_names_stay_text(report):
    page, *_ = report
    assert {PRICE, KIND, "<img src=x>", "& a", "<i>", "≤ 200"} <= set(page.text)
    assert not page.tags & {"script", "img", "b", "i", "link"}
    assert all(link.startswith("#") for link in page.links)
    assert {"constant", "false positive rate", "observed frequency", "actual"} <= set(page.text)
    assert f"The effect of {PRICE}: as if every row had each value." in page.text


def test_a_classifiers_report_has_the_brier_score_thresholds_and_constraints(report):
    page, y, probabilities, weights = report
    brier = metrics.brier_score_loss(y, probabilities, sample_weight=weights)
    assert float(page.after("brier")[0]) == pytest.approx(brier, 1e-3)
    is_flagged = probabilities >= 0.5
    expected = [
        np.average(is_flagged, weights=weights),
        metrics.precision_score(y, is_flagged, sample_weight=weights),
        metrics.recall_score(y, is_flagged, sample_weight=weights),
        1 - metrics.recall_score(~y, ~is_flagged, sample_weight=weights),
    ]
    thresholds = page.after("threshold")
    shown = thresholds[thresholds.index("0.5") + 1 :][:4]
    assert list(map(float, shown)) == pytest.approx(expected, 1e-3)
    assert page.after("as this column rises")[1:3] == [PRICE, "never falls"]
    assert "Inside the boosting" in page.after("Permutation importance.")


def test_an_estimators_importances_are_the_rises_from_shuffling_its_raw_columns():
    estimator, y = kb.load(FIXTURES / "regressor.keras"), X[:, 1]
    names, rises = loss_rises(estimator, families.TABLE, y, None, repeats=1)
    shuffled = families.TABLE.iloc[np.random.default_rng(0).permutation(48)].reset_index()
    tables = [families.TABLE.assign(**{name: shuffled[name]}) for name in names]
    before, *after = (
        np.mean((estimator.predict(t) - y) ** 2) / 2 for t in [families.TABLE, *tables]
    )
    np.testing.assert_allclose(rises[:, 0], after - before, atol=1e-6)


@pytest.mark.filterwarnings("ignore:100% of column")
def test_partial_dependence_is_the_mean_prediction_at_each_value():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"size": rng.integers(4, size=400), "kind": rng.choice(["A", "b", None], 400)}
    )
    y = table["size"] * (table["kind"] == "A")
    fitted = trees_alone(kb.BoostResRegressor(max_steps=20)).fit(table, y)
    table = table[:200]  # the means are over no more rows
    for name, values in [
        ("size", {str(n): n for n in range(4)}),
        ("kind", {"A": "A", "b": "b", "(missing)": None}),
    ]:
        expected = {
            label: fitted.predict(table.assign(**{name: v})).mean() for label, v in values.items()
        }
        assert partial_dependence(fitted.table_, table, name)[0].to_dict() == pytest.approx(
            expected, abs=1e-5
        )


def test_a_rankers_report_needs_and_uses_queries(tmp_path):
    ranker, qid = kb.load(families.FIXTURES / "ranker.keras"), np.arange(48) // 8
    with pytest.raises(ValueError, match="qid"):
        inspection.write_report(ranker, families.TABLE, families.Y, tmp_path / "page.html")
    inspection.write_report(ranker, families.TABLE, families.Y, tmp_path / "page.html", qid=qid)
    score = ranker.score(families.TABLE, families.Y, qid=qid)
    assert f"{score:.4g}" in Page((tmp_path / "page.html").read_text("utf-8")).text
