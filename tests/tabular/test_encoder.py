import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.tabular.columns import cells, date
from keras_boostres.tabular.columns.encoder import ColumnEncoder


def encoded(values):
    table = pd.DataFrame({"a": values})
    return ColumnEncoder.fit(table, [], True).transform(table)


@pytest.mark.parametrize("spelling", ["%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%b %d, %Y"])
def test_date_spellings_encode_alike(spelling):
    dates = pd.Series(pd.date_range("2024-01-02", periods=30))
    np.testing.assert_array_equal(encoded(dates.dt.strftime(spelling)), encoded(dates))


@given(st.lists(st.datetimes(pd.Timestamp("1700"), pd.Timestamp("2200")), min_size=1))
def test_export_parses_dates_as_pandas_does(dates):
    texts = [day.isoformat(timespec="seconds") for day in dates]
    seconds = date._seconds(tf.constant(texts), "a")
    np.testing.assert_array_equal(seconds, cells.as_seconds(pd.Series(texts)))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "day-first or month-first"),
        ([1.0, np.inf], "'a' holds an infinite value"),
        ([*map(str, range(40)), "n.a."], "looks like numbers, but holds 'n.a.'"),
        ([f"${n},000.50" for n in range(1, 40)], "looks like numbers"),
        ([f"{n} 000" for n in range(1, 40)], "looks like numbers"),
        (["2024-01-31"] * 20 + ["Total"], "looks like dates, but holds 'Total'"),
    ],
)
def test_ambiguous_cells_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        encoded(values)


def test_letter_case_tells_only_short_codes_apart():
    assert encoded(["Oslo", "OSLO", "Rome"]).ravel().tolist() == [1, 1, 2]
    assert encoded(["m", "M"]).ravel().tolist() == [2, 1]


def test_identifiers_are_left_out_with_a_warning():
    unique = np.random.permutation(60)
    table = pd.DataFrame({"row": range(60), "userId": unique * 7, "paid": unique * 7})
    with pytest.warns(UserWarning, match=r"\['row', 'userId', 'name'\]"):
        encoder = ColumnEncoder.fit(table.assign(name=[f"n{i}" for i in unique]), [], True)
    assert [column.name for column in encoder.columns] == ["paid"]


def test_too_many_columns_are_refused():
    with pytest.raises(ValueError, match="limit is 2,000"):
        ColumnEncoder.fit(pd.DataFrame(np.ones((1, 2001))), [], True)


def test_expansion_is_piecewise_linear_with_indicators():
    x = np.c_[np.linspace(0, 48, 2401), np.arange(2401) % 3].astype("float32")
    x[0, 1] = np.nan
    layer = FeatureExpansion.fit(x, {1: 2}, spare=1)
    layer.add_categories([(1, 3)])
    expanded = layer(np.array([[1.5, 2], [99, np.nan], [0, 3]], "float32")).numpy()
    ramps = [[1, 0.5] + [0] * 46, [1] * 48, [0] * 48]
    np.testing.assert_allclose(expanded[:, 1:49] + 0.5, ramps, atol=1e-6)
    assert expanded[:, 49:].tolist() == [[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
