"""As a member of an estimator, the user's trees answer as their source does."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost as xgb
from sklearn import ensemble

import keras_boostres as kb
from keras_boostres._backend.prediction import in_chunks

pytestmark = pytest.mark.usefixtures("tiny_networks")

RNG, ROWS = np.random.default_rng(0), 400
LGB = {"n_estimators": 5, "min_child_samples": 3, "min_data_per_group": 3, "verbose": -1}
SOURCES = {
    "lightgbm": lgb.LGBMRegressor(**LGB),
    "xgboost": xgb.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1),
    "histogram": ensemble.HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=3),
    "forest": ensemble.RandomForestRegressor(3, random_state=0),
}


def category(labels, ordered=False):
    return pd.Categorical.from_codes(RNG.integers(len(labels), size=ROWS), labels, ordered)


def member_of(source, x, y, rows):
    """Fit on too few rows for the trees to be left out, and return what they give for `rows`."""
    estimator = kb.BoostResRegressor(init_model=source, max_steps=1).fit(x[:12], y[:12])
    return estimator, in_chunks(estimator.model_.member_scores, estimator.encode(rows))[:, -1, 0]


@pytest.mark.filterwarnings("ignore:.* of column")
@pytest.mark.parametrize("name", SOURCES)
def test_values_that_the_new_rows_lack_fall_on_the_sources_side_of_each_split(name):
    x = pd.DataFrame(
        {
            "price": RNG.normal(0.3, 1, ROWS).round(1),
            "customer id": RNG.permutation(ROWS),
            "member": RNG.random(ROWS) < 0.5,
            "late": np.r_[np.full(12, np.nan), RNG.normal(size=ROWS - 12).round(2)],
            "shop": category([30, 10, 20]),
        }
    )
    y = np.sin(9 * x["price"]) + (x["price"] >= 0) + x["member"] + x["late"].fillna(0)
    y += x["customer id"] / ROWS + (x["shop"] == 10)
    source = SOURCES[name].fit(x, y)
    rows = pd.concat([x, x.assign(price=(x["price"] + 0.05).round(2))], ignore_index=True)
    np.testing.assert_allclose(member_of(source, x, y, rows)[1], source.predict(rows), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.* of column")
def test_infinities_blank_labels_and_unseen_labels_go_where_lightgbm_sends_them():
    ratio = RNG.choice([-np.inf, -1.5, 0, 2.5, np.inf, np.nan], ROWS)
    x = pd.DataFrame({"ratio": ratio, "plan": category(["", "basic", "NA"])})
    y = np.nan_to_num(ratio, nan=5, posinf=9, neginf=-4) + 3.0 * (x["plan"] == "")
    source = SOURCES["lightgbm"].fit(x, y)
    rows = pd.concat([x, x.assign(plan="gold")]).astype({"plan": "category"})
    np.testing.assert_allclose(member_of(source, x, y, rows)[1], source.predict(rows), atol=1e-4)


def test_labels_that_are_intervals_or_are_padded_in_the_new_rows_are_found():
    x = pd.DataFrame({"band": category(pd.interval_range(0, 3)), "zip": category([1067, 50667])})
    y = x["band"].cat.codes + 3.0 * x["zip"].cat.codes
    source = SOURCES["histogram"].fit(x, y)
    padded = x.assign(zip=[f"{code:05}" for code in x["zip"]])
    np.testing.assert_allclose(member_of(source, padded, y, padded)[1], source.predict(x), 1e-5)


def test_a_constrained_ordered_category_keeps_its_order():
    x = pd.DataFrame({"grade": category(["low", "mid", "high"], ordered=True)})
    y = x["grade"].cat.codes + RNG.normal(size=ROWS)
    source = lgb.LGBMRegressor(**LGB, monotone_constraints=[1]).fit(x, y)
    estimator, answers = member_of(source, x, -y, x)
    np.testing.assert_allclose(answers, source.predict(x), atol=1e-4)
    assert estimator.table_.monotonic == {"grade": 1}
    assert np.diff(estimator.predict(x.sort_values("grade"))).min() > -1e-6


def test_what_an_estimator_would_read_otherwise_than_the_trees_is_refused():
    counts = scipy.sparse.csr_matrix(RNG.poisson(0.5, (ROWS, 2)).astype("float32"))
    y = RNG.normal(size=ROWS)
    with pytest.raises(ValueError, match="sparse matrix as missing"):
        member_of(SOURCES["xgboost"].fit(counts, y), counts, y, counts)
    x = pd.DataFrame({"town": category(["Oslo", "Oslo "])})
    with pytest.raises(ValueError, match=r"tell apart \['Oslo', 'Oslo '\] in 'town'"):
        member_of(SOURCES["lightgbm"].fit(x, y), x, y, x)
