"""Tables as they arrive: odd rows, long integers, loosely spelt names and kinds of target."""

import numpy as np
import pandas as pd
import polars
import pyarrow.parquet
import pytest
import scipy.sparse

from keras_boostres.tabular.columns.odd_rows import checked_chunks, refuse_totals
from keras_boostres.tabular.files import table_files
from keras_boostres.tabular.files.labelled import LabelledFile
from keras_boostres.trees.frames import as_table, check_cells, find_columns

RNG = np.random.default_rng(0)
SHOPS = pd.DataFrame(
    {
        "shop": np.resize(["Esso", "Total", "Shell"], 30),
        "size": RNG.uniform(900, 2000, 30).round(2),
        "staff": RNG.integers(1, 9, 30),
    }
)
SUMS, MEANS = (SHOPS.iloc[:, 1:].agg(how).round(2).tolist() for how in ("sum", "mean"))
NAMED = SHOPS.assign(shop="Esso")


def with_rows(table, rows):
    cells = table.to_numpy().tolist()
    for position, row in sorted(rows.items(), reverse=True):
        cells.insert(position, row)
    return pd.DataFrame(cells, columns=table.columns)


def checked(table, path, **options):
    table.to_csv(path / "a.csv", index=False, **options)
    return list(checked_chunks(table_files.read_chunks(path / "a.csv")))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_rows(SHOPS, {30: ["Total", *SUMS]}), "line 32.*totals"),
        (with_rows(NAMED, {30: ["", *SUMS]}), "line 32.*totals"),
        (with_rows(NAMED, {0: ["Norway", *SUMS]}), "line 2.*totals"),
        (with_rows(NAMED, {30: ["Average", *MEANS]}), "line 32.*averages"),
        (with_rows(NAMED, {4: ["Subtotal", *SHOPS.iloc[:4, 1:].sum()]}), "line 6.*totals"),
        (with_rows(SHOPS, {0: ["", "m2", "people"]}), "line 2.*units"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_totals_and_units_are_refused_by_line(table, message, options, tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 15)
    with pytest.raises(ValueError, match=message):
        checked(table, tmp_path, **options)


def test_a_table_in_memory_is_checked_for_totals_too():
    table = SHOPS.astype({"shop": "category", "staff": "Int64"})
    table = table.assign(day=pd.Timestamp("2024"), is_open=True, empty=None)
    refuse_totals(as_table(table.assign(doubling=2 ** np.arange(30))))
    with pytest.raises(ValueError, match=r"row 31.*totals"):
        refuse_totals(as_table(with_rows(NAMED, {30: [None, *SUMS]}).set_index("shop")))


def test_ordinary_rows_are_not_taken_for_totals():
    rng = np.random.default_rng(0)
    for rows in rng.integers(1, 20, 40):
        table = SHOPS.sample(rows, replace=True, random_state=rng)
        table = table.assign(rare=rng.poisson(0.3, rows), skewed=rng.lognormal(0, 1, rows))
        assert len(next(checked_chunks([as_table(table)])).frame) == rows


@pytest.mark.parametrize(
    ("name", "cells", "is_continuous"),
    [
        ("units", [0, 1], False),
        ("Cover_Type", [1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 7], False),
        ("y", [0, 1, 2], False),
        ("y", range(21), True),
        ("y", [0] * 20 + [1] * 5 + [2], None),
        ("rooms", [1, 2, 3], None),
    ],
)
def test_a_few_whole_numbers_are_classes_only_if_that_is_plain(
    name, cells, is_continuous, tmp_path
):
    pd.DataFrame({"x": "a", name: cells}).to_csv(tmp_path / "a.csv", index=False)
    file = LabelledFile(tmp_path / "a.csv", name)
    if is_continuous is None:
        with pytest.raises(ValueError, match="--task regression"):
            file.looks_continuous()
    else:
        assert file.looks_continuous() == is_continuous


def test_an_unlabelled_row_of_dashes_is_skipped_and_a_labelled_one_is_data(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,y\n,-,\n1,2,+\n-,-,-\n3,4,+\n")
    assert LabelledFile(tmp_path / "a.csv", "y").whole().target.tolist() == ["+", "-", "+"]


def test_long_integers_beside_nulls_keep_every_digit(tmp_path):
    columns = {"code": [2**60 + 1, None], "size": [1e20, 0.5]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    rows = list(zip(*columns.values(), strict=True))
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    stored = next(table_files.read_chunks(tmp_path / "a.parquet"))
    for table in (
        columns,
        rows,
        records,
        pyarrow.table(columns),
        polars.DataFrame(columns),
        stored,
    ):
        codes, sizes = (values for _, values in as_table(table).frame.items())
        assert (int(codes.iloc[0]), sizes.dtype) == (2**60 + 1, float)


def test_tables_past_the_limits_are_refused_before_they_are_built():
    with pytest.raises(ValueError, match="1,000,000 columns, and the limit is 2,000"):
        as_table(scipy.sparse.csr_array((400, 1_000_000)))
    for table in (pd.DataFrame({"e": [np.ones(2), None]}), pyarrow.table({"e": [{"a": 1}]})):
        with pytest.raises(ValueError, match="Column 'e' holds a"):
            check_cells(as_table(table).frame)


def test_names_are_found_however_their_words_are_joined():
    names = ["Senior Citizen", "zip-code", "a_b", "ab", "t1", "x11"]
    assert find_columns(["SeniorCitizen", "ZipCode", "A B", "AB"], names) == names[:4]
    for absent in ("t-1", "x1_1"):
        with pytest.raises(ValueError, match="no column"):
            find_columns([absent], names)
