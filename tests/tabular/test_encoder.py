"""The encoder of a whole table."""

import numpy as np
import pandas as pd
import pytest

from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.tabular.columns.encoder import ColumnEncoder


def test_only_far_more_gaps_than_in_training_warn(recwarn):
    table = pd.DataFrame({"city": ["Lyon", "Oslo"] * 100, "size": [1.0, 2.0, 3.0, np.nan] * 50})
    encoder = ColumnEncoder.fit(table, {}, True)
    encoder.encode(table)
    encoder.encode(pd.DataFrame({"city": ["Rome"], "size": [np.nan]}))
    assert not recwarn
    with pytest.warns(UserWarning, match="50% of column 'city' is rare or unseen"):
        encoder.encode(table.replace("Oslo", "OSL"))
    with pytest.warns(UserWarning, match="100% of column 'size' is missing"):
        encoder.encode(table.assign(size=None))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("rows", "levels"), [(60, 30), (200, 80), (300, 150), (900, 300)])
def test_new_rows_like_a_small_tables_own_do_not_warn(rows, levels):
    rng = np.random.default_rng(0)
    for _ in range(10):
        shops = pd.Series(rng.integers(levels, size=rows + 2000)).map("shop{}".format)
        table = pd.DataFrame({"shop": shops, "size": rng.choice([1, 2, 3, np.nan], len(shops))})
        encoder = ColumnEncoder.fit(table[:rows], {}, False)
        encoder.drop_lone_levels(encoder.encode(table[:rows]).x, keep_codes=False)
        encoder.encode(table[rows:])


def test_a_cell_is_encoded_alike_whatever_batches_came_before(monkeypatch):
    monkeypatch.setattr("keras_boostres.tabular.columns.column._MAX_CACHED_CELLS", 8)
    monkeypatch.setattr("keras_boostres.tabular.columns.encoder._CELLS_PER_BLOCK", 100)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(12, size=(100, 3)), columns=["a", "shop", "b"])
    table["shop"] = table["shop"].map("shop{}".format)
    encoder = ColumnEncoder.fit(table, {}, True)
    x = np.column_stack([c.encode(table[c.name])[0] for c in encoder.columns]).astype("float32")
    keys = np.hstack([column.keys(table[column.name]) for column in encoder.columns])
    for size in [*rng.integers(1, 9, 20), 100]:
        rows = rng.choice(100, size)
        encoded = encoder.encode(table.iloc[rows, ::-1], list(table))
        np.testing.assert_equal([encoded.x, encoded.keys], [x[rows], keys[rows]])


def test_identifiers_are_left_out_with_a_warning():
    unique = np.random.permutation(60)
    table = pd.DataFrame({"row": range(60), "userId": unique * 7, "paid": unique * 7})
    with pytest.warns(UserWarning, match=r"\['row', 'userId', 'name'\]"):
        encoder = ColumnEncoder.fit(table.assign(name=[f"n{i}" for i in unique]), {}, True)
    assert [column.name for column in encoder.columns] == ["paid"]


@pytest.mark.parametrize(
    ("training", "codes"), [(["Jr", "Oslo"], [2, 1, 1]), (["Jr", "Jr."], [0, 2, 1])]
)
def test_a_full_stop_matters_only_if_training_had_both_spellings(training, codes):
    encoder = ColumnEncoder.fit(pd.DataFrame({"a": training}), {}, True)
    assert encoder.encode(pd.DataFrame({"a": ["Oslo.", "Jr.", "Jr"]})).x.ravel().tolist() == codes


def test_too_many_columns_are_refused():
    with pytest.raises(ValueError, match="limit is 2,000"):
        ColumnEncoder.fit(pd.DataFrame(np.ones((1, 2001))), {}, True)


def test_expansion_is_piecewise_linear_with_indicators():
    x = np.c_[np.linspace(0, 48, 2401), np.arange(2401) % 3].astype("float32")
    x[0, 1] = np.nan
    layer = FeatureExpansion.fit(x, {0: 48}, {1: 2}, spare=1)
    layer.add_categories([(1, 3)])
    expanded = layer(np.array([[1.5, 2], [99, np.nan], [0, 3]], "float32")).numpy()
    pieces = [[1, 0.5] + [0] * 46, [1] * 48, [0] * 48]
    np.testing.assert_allclose(expanded[:, 1:49] + 0.5, pieces, atol=1e-6)
    assert expanded[:, 49:].tolist() == [[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
