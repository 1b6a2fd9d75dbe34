"""Imported trees read a table as their source does, or refuse it."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import tensorflow as tf
import xgboost as xgb
from sklearn import ensemble

import keras_boostres as kb
from keras_boostres.trees import importing

RNG, ROWS = np.random.default_rng(0), 200
SOURCES = {
    "lightgbm": lambda: lgb.LGBMRegressor(
        n_estimators=3, min_child_samples=5, min_data_per_group=5, verbose=-1, n_jobs=1
    ),
    "xgboost": lambda: xgb.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1),
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=3),
    "forest": lambda: ensemble.RandomForestRegressor(2, max_depth=4),
}


def category(labels, ordered=False):
    return pd.Categorical.from_codes(RNG.integers(-1, len(labels), ROWS), labels, ordered)


def assert_reads(model, x, expected):
    np.testing.assert_allclose(model(x)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "forest"])
def test_a_sparse_matrix_keeps_absent_cells_and_stored_zeros_apart(name, monkeypatch):
    x = scipy.sparse.random(ROWS, 3, 0.5, "csr", random_state=0)
    x.data[::5] = 0
    is_stored = np.diff(x[:, [0]].indptr)
    fitted = SOURCES[name]().fit(x, 3.0 * is_stored + x[:, [1]].toarray()[:, 0])
    model, cells = kb.from_trees(fitted), x.tocoo()
    tensor = tf.SparseTensor(np.c_[cells.row, cells.col], cells.data, x.shape)
    for rows in (x, scipy.sparse.csc_array(x), tensor):
        assert_reads(model, rows, fitted.predict(x))
    if name == "xgboost":
        monkeypatch.setattr(importing, "_DENSE_CELLS", 300)
        np.testing.assert_allclose(model.predict(x, verbose=0)[:, 0], fitted.predict(x), atol=1e-4)


def test_every_kind_of_table_is_matched_by_name():
    x = pd.DataFrame({"size": RNG.normal(size=ROWS), "shop": category(["b", "a", "c"])})
    fitted = SOURCES["lightgbm"]().fit(x, x["size"] + 3 * (x["shop"] == "a"))
    model, swapped = kb.from_trees(fitted), x[["shop", "size"]]
    for table in (
        pa.Table.from_pandas(swapped),
        pa.RecordBatch.from_pandas(swapped.astype({"shop": object})),
        swapped.to_dict("list"),
        swapped.to_dict("records"),
        swapped.to_records(index=False),
        x.to_numpy().tolist(),
    ):
        assert_reads(model, table, fitted.predict(x))
    alone = {"size": [0.3], "shop": [None]}
    assert_reads(model, alone, fitted.predict(pd.DataFrame(alone).astype({"shop": "category"})))


LABELS = {
    "integers": [30, 10, 20],
    "text": ["low", "high", " low"],
    "booleans": [True, False],
    "intervals": list(pd.interval_range(0, 3)),
    "dates": list(pd.date_range("2024-01-01", periods=3)),
}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("lightgbm", ["integers", "text", "booleans"]),
        ("xgboost", ["integers", "text"]),
        ("histogram", list(LABELS)),
        ("forest", ["integers"]),
    ],
)
def test_categories_of_every_kind_that_the_source_takes(name, kinds, tmp_path):
    x = pd.DataFrame(
        {
            f"{kind} {ordered}": category(LABELS[kind], ordered)
            for kind in kinds
            for ordered in (True, False)
        }
    )
    y = sum(column.cat.codes % 2 for _, column in x.items())
    reordered = x.apply(lambda column: column.cat.reorder_categories(column.cat.categories[::-1]))
    x["size"] = reordered["size"] = RNG.normal(size=ROWS)
    fitted = SOURCES[name]().fit(x, y)
    kb.from_trees(fitted).save(tmp_path / "model.keras")
    model = kb.load(tmp_path / "model.keras")
    for table in (x, reordered, x.astype(object)):
        assert_reads(model, table, fitted.predict(x))
    if "text" in kinds:
        with pytest.raises(ValueError, match=r"labels|not their codes"):
            model(x.assign(**{"text True": x["text True"].cat.codes}))


def test_lightgbms_labels_go_to_the_column_of_categories_and_not_to_the_categorical_feature():
    x = pd.DataFrame({"grade": category([1, 2, 3], True), "zone": RNG.integers(3, size=ROWS)})
    y = 5.0 * (x["zone"] == 1) + x["grade"].cat.codes
    fitted = SOURCES["lightgbm"]().fit(x, y, categorical_feature=["zone"])
    model = kb.from_trees(fitted)
    assert_reads(model, x, fitted.predict(x))
    with pytest.raises(ValueError, match=r"astype\(\"category\"\)"):  # either column could be it
        model(x.astype(float))


def test_xgboost_cuts_labels_short_outside_ascii_so_the_whole_list_must_be_given():
    x = pd.DataFrame({"town": category(["Évry", "Köln", "Ulm"])})
    fitted = SOURCES["xgboost"]().fit(x, x["town"].cat.codes % 2)
    model = kb.from_trees(fitted)
    assert_reads(model, x, fitted.predict(x))
    for town in (x["town"].astype(object), x["town"].cat.remove_categories("Évry")):
        with pytest.raises(ValueError, match="training column's categories"):
            model(x.assign(town=town))


def test_what_the_source_would_not_read_is_refused():
    x = pd.DataFrame({"size": RNG.integers(5, 9, ROWS)})
    for name, message in [
        ("lightgbm", "records no categories"),
        ("xgboost", "as it was for `fit`"),
    ]:
        with pytest.raises(ValueError, match=message):
            kb.from_trees(SOURCES[name]().fit(x, x["size"]))(x.astype("category"))
    boosted = ensemble.GradientBoostingRegressor(n_estimators=2).fit(x, x["size"])
    with pytest.raises(ValueError, match="hold NaN"):
        kb.from_trees(boosted)(x * np.nan)
