"""A model holds what many rows have in common, and no row."""

import copy
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import TINY
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingRegressor

import keras_boostres as kb
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rare_values import FEW_ROWS, blur_rare_values
from keras_boostres.tabular.inspection.columns import partial_dependence

RNG = np.random.default_rng(0)
SECRET = rb"secret\d+"
WORDS = ["red", "old", "big", "car", "van", "new", "tan", "bus"]


def people(first, count):
    """Each address has four rows, each tier six, each name one, and each city many."""
    rows = np.arange(first, first + count)
    tiers = pd.Categorical.from_codes(rows // 6 % 40, [f"secret{n}" for n in range(40)], True)
    return pd.DataFrame(
        {
            "email": [f"secret{row // 4}@example.org" for row in rows],
            "note": [f"{' '.join(RNG.choice(WORDS, 3))} secret{row}" for row in rows],
            "tier": tiers,
            "city": np.where(
                rows % 240 == 0, f"secret{first}", RNG.choice(["oslo", "lima"], count)
            ),
            "income": RNG.lognormal(size=count),
        }
    )


X, LATER = people(0, 240), people(240, 40)
Y = 10 + X["income"].to_numpy() + RNG.normal(size=240)


@pytest.fixture(scope="module")
def updated():
    fitted = kb.BoostResRegressor(**TINY, text_features=["note"]).fit(X, Y)
    return fitted.partial_fit(LATER, LATER["income"]).partial_fit(LATER, LATER["income"])


def test_no_rare_value_is_spelt_out_and_each_is_still_recognised(updated, tmp_path):
    content, folder = pickle.dumps(updated), updated.export(tmp_path)
    exported = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    for each in (content, exported):
        assert b"oslo" in each
        assert not re.search(SECRET, each)
    assert b"momentum" not in exported
    for name in ("email", "note", "tier", "city"):
        assert "secret" not in str(partial_dependence(updated.table_, X, name).index.tolist())

    rows = pd.concat([X[::30], LATER[::8]]).assign(tier=lambda t: t["tier"].astype(str))
    features = pickle.loads(content).encode(rows)
    assert len(np.unique(features[:, 0])) == len(rows)
    assert len(np.unique(features[:8, 2])) == 8
    request = {name: tf.constant(np.array(rows[name].tolist())) for name in rows}
    answer = tf.saved_model.load(folder).signatures["serving_default"](**request)
    np.testing.assert_allclose(answer["prediction"], updated.predict(rows), atol=1e-5)


def test_copies_of_a_row_do_not_make_its_values_common(eager_updates):
    copies = np.arange(40).repeat(15)
    fitted = kb.BoostResRegressor(**TINY).fit(X[["email", "income"]].iloc[copies], Y[copies])
    real = fitted.table_.encode(X[:40])
    assert not np.isin(fitted.table_.background.x[:, 1], real.x[:, 1]).any()
    fitted.partial_fit(LATER.iloc[copies], Y[copies])
    assert not re.search(SECRET, pickle.dumps(fitted))


def test_a_level_or_word_of_one_row_reads_as_an_unseen_one(updated):
    known = pd.concat([X, LATER])
    unseen = known.assign(
        **{
            name: known[name].str.replace(r"secret\d+", "x", regex=True)
            for name in ("note", "city")
        }
    )
    assert (unseen["note"] != known["note"]).all()
    assert (unseen["city"] != known["city"]).sum() == 2
    np.testing.assert_array_equal(updated.encode(unseen), updated.encode(known))


def test_the_background_holds_no_rare_cell_and_is_typical(updated):
    background, real = updated.table_.background, updated.table_.encode(X)
    assert not np.isin(background.x[:, 4], real.x[:, 4]).any()
    keys, counts = np.unique(real.keys, return_counts=True)
    assert not np.isin(background.keys, keys[counts == 1]).any()
    assert np.median(background.x[:, 4]) == pytest.approx(np.median(real.x[:, 4]), abs=0.15)


def test_the_background_keeps_correlations_and_bins_end_on_no_rows_value():
    x = RNG.normal(size=(2000, 1)) + 0.3 * RNG.normal(size=(2000, 2))
    fitted = kb.BoostResRegressor(**TINY).fit(x, x[:, 0])
    assert np.corrcoef(fitted.table_.background.x.T)[0, 1] > 0.8
    starts = fitted.model_.expansion.bins.numpy()[:, 1]
    assert len(starts)
    assert not np.isin(starts, fitted.encode(x)).any()


@given(st.lists(st.integers(0, 3) | st.integers(0, 999), min_size=30, max_size=80))
def test_blurring_keeps_common_numbers_and_averages_the_others(numbers):
    numbers = np.array([*numbers, np.nan])
    result, ordered = blur_rare_values(numbers), np.sort(numbers[:-1])
    is_common = pd.Series(numbers).map(pd.Series(numbers).value_counts()) > FEW_ROWS
    np.testing.assert_array_equal(result[is_common], numbers[is_common])
    assert np.isnan(result[-1])
    rare = result[:-1][~is_common[:-1]]
    assert (rare <= ordered[-FEW_ROWS - 1 :].mean() + 1e-9).all()
    assert (rare >= ordered[: FEW_ROWS + 1].mean() - 1e-9).all()


def test_hidden_names_keep_their_letter_case_and_truth_values_their_spellings():
    cased = pd.Categorical(["Secret1", "secret1"] * 10, ordered=True)
    table = pd.DataFrame({"name": cased, "flag": [True] + [False] * 19})
    encoder = ColumnEncoder.fit(table, {}, True)
    x = encoder.encode(table).x
    encoder.drop_lone_levels(x, keep_codes=False)
    encoder.hide_rare_names(x)
    assert "ecret" not in str(encoder.to_dict())
    np.testing.assert_array_equal(encoder.encode(table.assign(flag=[1] + [0] * 19)).x, x)
    assert len(np.unique(x, axis=0)) == 3


def test_the_optimizer_is_not_saved_with_the_gradient_of_a_few_rows(updated, eager_updates):
    def moments(estimator):
        return [v.numpy() for v in estimator.model_.optimizer.variables if v.ndim]

    fitted = copy.deepcopy(updated)
    assert all(moment.any() for moment in moments(fitted))
    saved = copy.deepcopy(fitted.partial_fit(people(999, 1), [3.0]))
    assert all(moment.any() for moment in moments(fitted))
    assert not any(moment.any() for moment in moments(saved))


def test_a_pickle_leaves_out_the_levels_of_an_init_model_and_a_copy_keeps_it(tiny_networks):
    x, y = X[["email", "income"]][:18].astype({"email": "category"}), Y[:18]
    source = HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=2).fit(x, y)
    fitted = kb.BoostResRegressor(init_model=source, max_steps=1).fit(x, y)
    assert not re.search(SECRET, pickle.dumps(fitted))
    assert copy.deepcopy(fitted).init_model.n_iter_ == 2
