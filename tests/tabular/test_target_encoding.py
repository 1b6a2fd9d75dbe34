"""Target encoding: its formulas, what it may see, and where its features go."""

import dataclasses

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from families import trees_alone
from sklearn import model_selection
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import keras_boostres as kb
from keras_boostres.tabular.columns import Category, Text
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.target_encoding.models import LevelMeans, SparseRidge
from keras_boostres.tabular.training import fitting

RNG = np.random.default_rng(0)
WORDS = np.array([f"word{letter}{other}" for letter in "abcdefgh" for other in "abcdefgh"])
TREES = {"max_steps": 30}


def sentences(count):
    return [" ".join(RNG.choice(WORDS, RNG.integers(1, 7))) for _ in range(count)]


def shops(rows, levels):
    return pd.Series(RNG.integers(levels, size=rows)).map("shop{}".format)


class Stop(Exception):
    pass


@pytest.fixture
def task_of(monkeypatch):
    """Return a function that starts a fit, and returns what the members would be given."""

    def stop(task, *rest):
        raise Stop(task)

    def task(x, y, groups=None, kind=kb.BoostResRegressor, **options):
        with pytest.raises(Stop) as stopped:
            kind(**options).fit(x, y, groups=groups)
        return stopped.value.args[0]

    monkeypatch.setattr(fitting, "_validate_members", stop)
    return task


def test_level_means_match_pandas_however_the_rows_arrive():
    keys, y, weights = (
        RNG.choice(RNG.integers(2**60, size=8), (200, 2)),
        RNG.normal(size=(200, 1)),
        RNG.random(200),
    )
    means = LevelMeans.empty([[0, 0], [0, 1]], 1, prior=6.0)
    for part in (slice(120), slice(120, None)):
        means = means.updated(keys[part], y[part], weights[part])
    table = pd.DataFrame(
        {"a": keys[:, 0], "b": keys[:, 1], "rows": 1, "w": weights, "sum": weights * y[:, 0]}
    )
    expected, is_later = [], pd.Series(np.arange(200) >= 120)
    for by, prior in zip((["a"], ["a", "b"]), means.priors, strict=True):
        # A level is counted from the first batch in which several rows have it.
        levels = [table[name] for name in by]
        is_shared = is_later.groupby([*levels, is_later]).transform("size") > 1
        is_counted = is_shared.groupby(levels).cummax()
        sums = table[["rows", "w", "sum"]].mul(is_counted, axis=0).groupby(levels).transform("sum")
        expected += [2 * sums["sum"] / (sums["w"] + prior), np.log1p(sums["rows"]) / 2 - 1]
    np.testing.assert_allclose(means.features(keys), np.transpose(expected), atol=1e-5)
    np.testing.assert_equal(means.features(np.array([[99, 1]])), [[0, -1, 0, -1]])


def test_the_ridge_matches_scikit_learns_on_tf_idf():
    texts, y, weights = pd.Series(sentences(300)), RNG.normal(size=(200, 1)), RNG.random(200) + 0.5
    column = Text.fit_as_text(texts)
    keys = column.keys(texts)
    ridge = dataclasses.replace(SparseRidge.empty([], [[1, column.num_keys]], 1), penalty=0.7)
    words = TfidfVectorizer(ngram_range=(1, 2), binary=True, min_df=2).fit(texts[:200])
    reference = Ridge(0.7, fit_intercept=False).fit(words.transform(texts[:200]), y[:, 0], weights)
    actual = ridge.updated(keys[:200], y, weights).features(keys)[:, 0]
    np.testing.assert_allclose(actual, reference.predict(words.transform(texts)), atol=3e-3)


def test_text_is_told_from_categories_and_identifiers():
    table = pd.DataFrame(
        {
            "review": sentences(200),
            "chinese": ["".join(RNG.choice(list("这个东西很好不太差"), 6)) for _ in range(200)],
            "shop": shops(200, 80),
            "plan": ["no internet", "fibre optic"] * 100,
            "customer": [f"{n:04}-{WORDS[n % 64]}" for n in range(200)],
            "order": [f"Order {n}" for n in range(200)],
        }
    )
    with pytest.warns(UserWarning, match="identifiers"):
        encoder = ColumnEncoder.fit(table, {}, True)
    assert [type(column) for column in encoder.columns] == [Text, Text, Category, Category]
    assert list(encoder.left_out) == ["customer", "order"]


def test_no_target_reaches_its_own_row_or_the_validation(task_of):
    x = pd.DataFrame(
        {
            "shop": shops(5000, 400),
            "till": shops(5000, 9),
            "note": sentences(5000),
            "row": RNG.random(5000),
        }
    )
    y = RNG.normal(size=(400, 9))[x["shop"].str[4:].astype(int), x["till"].str[4:].astype(int)]
    first = task_of(x, y)
    ((train, held_out),) = first.folds
    assert train.x.shape[1] == 4 + 3 * 2 + 1  # two columns and a pair, and the ridge
    is_held_out = np.isin(first.rows.x[:, 3], held_out.x[:, 3])
    ((other_train, other_held_out),) = task_of(x, np.where(is_held_out, -y, y)).folds
    np.testing.assert_equal([other_train.x, other_held_out.x], [train.x, held_out.x])

    y[0] += 5
    moved = np.abs(task_of(x, y).rows.x - first.rows.x).max(axis=1)
    assert moved[0] == 0
    assert moved.max() > 0.1


@pytest.mark.parametrize(
    "cv",
    [
        None,
        3,
        model_selection.LeaveOneGroupOut(),
        model_selection.GroupShuffleSplit(1, random_state=0),
    ],
)
def test_a_group_is_held_out_together_and_says_nothing_of_itself(cv, task_of):
    customers = RNG.integers(60, size=600)
    task = task_of(
        pd.DataFrame({"customer": [f"c{n}" for n in customers]}),
        customers,
        customers,
        cv=cv,
    )
    assert task.folds
    for train, held_out in task.folds:
        assert not set(train.y[:, 0]) & set(held_out.y[:, 0])
        for rows in (train, held_out, task.rows):
            np.testing.assert_equal(np.unique(rows.x[:, 1:], axis=0), [[0, -1, 0]])


def test_a_split_in_time_lets_no_row_see_a_later_one(task_of):
    x, y = pd.DataFrame({"shop": shops(600, 40)}), np.arange(600.0)
    task = task_of(x, y, cv=model_selection.TimeSeriesSplit(3))
    assert [(t.y.max(), h.y.min(), h.y.max()) for t, h in task.folds] == [
        (449, 450, 599),
        (299, 300, 449),
        (149, 150, 299),
    ]
    for rows in (task.rows, task.folds[0][0]):
        counts = np.expm1(2 * (rows.x[:, 2] + 1)).round()
        assert (counts <= x.groupby("shop").cumcount()[: len(rows)]).all()
        assert counts[100:].mean() > 2


def test_bad_splits_are_refused():
    x, y = RNG.normal(size=(40, 2)), RNG.normal(size=40)
    for options, groups, message in [
        ({}, np.zeros(40), "two groups"),
        ({}, np.zeros(39), "each of the 40 rows"),
        ({"cv": [(np.arange(30), np.arange(20, 40))]}, None, "trains on rows which it holds out"),
    ]:
        with pytest.raises(ValueError, match=message):
            kb.BoostResRegressor(**options).fit(x, y, groups=groups)


def test_numbers_that_are_codes_and_many_levels_are_learnt():
    product, shop, size = RNG.integers(300, size=(3, 9000))
    good = RNG.random(300) < 0.5
    x = pd.DataFrame({"product": product, "shop": [f"s{s}" for s in shop], "size": size})
    y = good[product].astype(int) + good[shop] + (size > 150) >= 2
    fitted = trees_alone(kb.BoostResClassifier(**TREES)).fit(x[:8000], y[:8000])
    assert fitted.table_.target_encoder.columns == ["product", "shop"]
    assert roc_auc_score(y[8000:], fitted.predict_proba(x[8000:])[:, 1]) > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_a_few_whole_numbers_are_codes_only_if_the_target_jumps_about(seed, task_of):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.integers(12, size=(4000, 4)), columns=["ward", "age", "hour", "visits"])
    x["sensor"] = rng.standard_t(1, 4000).round().clip(-60, 60)  # its extremes are rare
    y = x["ward"] * 5 % 3 + x["age"] / 4 + np.sin(x["hour"] / 2) + (x["visits"] == 0)
    y += 8 * (x["sensor"] > 30) + rng.normal(size=4000)
    task = task_of(x, y)
    mean, _ = task.rows.x[:, task.level_encodings].T
    assert np.corrcoef(mean, x["ward"] * 5 % 3)[0, 1] > 0.95


def test_classes_that_a_few_cuts_separate_get_no_codes(task_of):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"setting": rng.integers(12, size=3000)})
    y = x["setting"] % 2 == 0
    assert not task_of(x, y, kind=kb.BoostResClassifier).target_encodings
    assert task_of(x, y ^ (rng.random(3000) < 0.1), kind=kb.BoostResClassifier).target_encodings


def test_trees_cannot_tell_a_levels_folds_apart():
    rng = np.random.default_rng(0)
    shop = rng.integers(40, size=2000)
    x, y = pd.DataFrame({"shop": shop}).map("shop{}".format), shop + rng.normal(size=2000)
    fitted = trees_alone(kb.BoostResRegressor(max_steps=10)).fit(x, y)
    rows = np.tile(fitted.encode(x[:1]), (500, 1))
    rows[:, 1] = np.linspace(-3, 3, 500)  # the level's mean
    steps = fitted.auto_config.boosting.encoding_bins
    assert 2 < len(np.unique(fitted.model_(rows))) <= steps < 40


def test_target_encoding_is_saved_exported_and_goes_on_learning(tmp_path):
    x = pd.DataFrame(
        {
            "note": sentences(2000),
            "shop": shops(2000, 150),
            "code": RNG.integers(200, size=2000),
            "day": RNG.choice(["2024-01-31", "2024-02-29"], 2000),
        }
    )
    y = x["note"].str.contains("worda") + (x["shop"].str[-1] == "1") * 2.0 + x["code"] % 2
    cv = model_selection.ShuffleSplit(1, test_size=0.2, random_state=0)
    trees_alone(kb.BoostResRegressor(**TREES, cv=cv)).fit(x, y).save(tmp_path / "model.keras")
    fitted = kb.load(tmp_path / "model.keras")
    assert fitted.table_.target_encoder.columns == ["note", "shop", "code"]
    assert repr(fitted.cv) == repr(cv)
    assert fitted.score(x, y) > 0.8

    new = x[:40].assign(shop=["Ørsted", "shop1"] * 20, note=["Très BON!", "wordbb"] * 20)
    before = fitted.predict(new)
    after = fitted.partial_fit(new, [4, 2] * 20).predict(new)
    assert (after - before)[::2].mean() > 1

    sent = {
        "note": ["très  bon!", "", "WORDAA, wordab"],
        "shop": ["ørsted ", "N/A", "new"],
        "code": [3.0, np.nan, 1e20],
        "day": ["31 Jan 2024", "", "29/02/2024"],
    }
    served = tf.saved_model.load(fitted.export(tmp_path / "served"))
    tensors = {k: tf.constant(v, "float64" if k == "code" else "string") for k, v in sent.items()}
    answer = served.signatures["serving_default"](**tensors)["prediction"]
    np.testing.assert_allclose(answer, fitted.predict(sent), atol=1e-5)
    for name, cell in {"code": np.inf, "day": "2023-02-31"}.items():
        bad = {name: tf.constant([cell] * 3, tensors[name].dtype)}
        with pytest.raises(tf.errors.InvalidArgumentError, match=name):
            served.signatures["serving_default"](**tensors | bad)
    np.testing.assert_equal(
        fitted.encode(sent)[0], fitted.encode(new[:1].assign(code=3, day="2024-01-31"))[0]
    )


def test_a_class_that_a_split_never_trains_on():
    x, y = RNG.normal(size=(90, 2)), np.r_[np.arange(80) % 2, [2] * 10]
    fitted = trees_alone(kb.BoostResClassifier(**TREES, cv=model_selection.TimeSeriesSplit(2))).fit(
        x, y
    )
    assert fitted.predict_proba(x).shape == (90, 3)


def test_text_features_makes_words_count_in_a_short_column():
    x = pd.DataFrame(
        {"title": ["senior clerk", "junior clerk", "senior cook", "junior nurse"] * 10}
    )
    fitted = trees_alone(kb.BoostResRegressor(max_steps=1, text_features=["title"])).fit(
        x, [9, 1, 9, 1] * 10
    )
    senior, junior = fitted.encode({"title": ["Senior pilot", "junior pilot"]})[:, -1]
    assert senior > 0.1 > -0.1 > junior


@pytest.mark.slow
def test_numbers_that_are_codes_still_export_to_onnx(tmp_path):
    x = pd.DataFrame({"product": RNG.integers(-150, 150, 3000) * 10**9, "size": RNG.random(3000)})
    fitted = trees_alone(kb.BoostResRegressor(**TREES | {"max_steps": 3})).fit(x, x["product"] % 7)
    assert fitted.table_.target_encoder.columns == ["product"]
    rows = {"product": np.r_[x["product"][:20], np.nan, 0.5, 1e30], "size": np.ones(23)}
    session = onnxruntime.InferenceSession(fitted.export(tmp_path / "model.onnx", "onnx"))
    np.testing.assert_allclose(session.run(None, rows)[0], fitted.predict(rows), atol=1e-5)
