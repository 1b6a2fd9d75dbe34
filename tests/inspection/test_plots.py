import html.parser

import families
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from families import FIXTURES, X, Y, trees_alone
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from sklearn.tree import DecisionTreeClassifier

import keras_boostres as kb
from keras_boostres import inspection
from keras_boostres.inspection.columns import partial_dependence


@pytest.fixture
def ax():
    return Figure().subplots()


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_stage_plot_shows_the_log_loss(ax):
    model = kb.load(FIXTURES / "grownet.keras")
    expected = [log_loss(Y, stage) for stage in kb.staged_predict(model, X)]
    shown = inspection.plot_stages(model, X, Y, ax=ax).lines[0].get_ydata()
    np.testing.assert_allclose(shown, expected, 1e-5)


def test_importances_are_those_of_scikit_learn_on_the_source(ax):
    source = lgb.LGBMClassifier(n_estimators=5, min_child_samples=5, verbose=-1).fit(X, Y)
    result = permutation_importance(
        source, X, Y, scoring="neg_log_loss", n_repeats=3, random_state=0
    )
    inspection.plot_importances(kb.from_trees(source), X, Y, feature_names="abcd", ax=ax)
    widths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(widths, np.sort(result.importances_mean), atol=1e-5)
    assert ax.get_yticklabels()[-1].get_text() == "abcd"[result.importances_mean.argmax()]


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


def test_report_stands_alone_in_raw_units_and_names_stay_text(tmp_path):
    price, kind = r"$\x$ <b>価格", "--><script>"
    table = pd.DataFrame({price: np.tile([100.0, 300.0], 40), kind: np.tile(list("uuvv"), 20)})
    labels = np.where((table[price] > 200) & (table[kind] == "u"), "<img src=x>", "a & b")
    table = table.astype({kind: "category"})
    trees = HistGradientBoostingClassifier(max_iter=2, min_samples_leaf=5).fit(table, labels)
    estimator = kb.BoostResClassifier(init_model=trees, max_steps=4)
    estimator.fit(table, labels)
    inspection.write_report(estimator, table, labels, tmp_path / "page.html", title="<i>")
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert {price, kind, "<img src=x>", "a & b", "<i>", "≤ 200"} <= set(page.text)
    assert not page.tags & {"script", "img", "b", "i", "link"}
    assert all(link.startswith("#") for link in page.links)
    assert {"constant", "false positive rate", "observed frequency", "actual"} <= set(page.text)
    assert f"The effect of {price}: as if every row had each value." in page.text


def test_a_columns_effect_is_its_partial_dependence():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"size": rng.integers(4, size=200), "kind": rng.choice(["A", "b", None], 200)}
    )
    y = table["size"] * (table["kind"] == "A")
    fitted = trees_alone(kb.BoostResRegressor(max_steps=20)).fit(table, y)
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
