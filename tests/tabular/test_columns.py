"""A cell means at predict time what it meant in training, in Python and in an export's ops."""

import datetime
import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from keras_boostres.tabular.columns import KINDS, Column, date
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.legacy.columns import Category1, Date1, Number1
from keras_boostres.trees.frames import IN_MEMORY, Percentage, Source

pytestmark = pytest.mark.filterwarnings("ignore:Column")

AMOUNTS = np.round(np.random.default_rng(0).lognormal(7, 2, 60), 2) * np.resize([1, 1, -1], 60)
DAYS = pd.Series(pd.date_range("2024-01-02", periods=30))
CITIES = ["İzmir", "Diyarbakır", "Straße", "São Paulo", "Οδός", "서울", "Hà Nội"]  # noqa: RUF001


def series(values):
    return pd.Series(values, name="a", dtype=object if isinstance(values, list) else None)


def fitted(values, source=IN_MEMORY, *, categorical=False):
    """Return the column of these values, as it is after saving and loading."""
    table = series(values).to_frame("a")
    encoder = ColumnEncoder.fit(table, {"a": ()} if categorical else {}, False, source=source)
    return ColumnEncoder.from_dict(json.loads(json.dumps(encoder.to_dict()))).columns[0]


def in_python(column, cells):
    return np.transpose(column.encode(series(cells)))


def in_export(column, cells):
    return np.transpose(column.encode_tensor(tf.constant(cells, column.served_dtype)))


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


NUMBERS = st.floats(-1e30, 1e30) | st.sampled_from([np.nan, np.inf])
TEXTS = st.text(max_size=4) | st.sampled_from([*CITIES, "NA", " M", "m", "01.50", "TRUE", "lo"])
ISO_DATES = st.datetimes().map(lambda time: time.isoformat(timespec="seconds"))
DATES = ISO_DATES | st.from_regex(
    r"(?a)(\d\d[/.-][01]\d[/.-](20)?\d\d|\d{4}-[01]\d-[0-3]\d|[0-3]\d Feb 2023)"
    r"( [0-2]\d:[0-6]\d( pm)?)?(Z|\+0\d:30)?|[1-5]\d{4}(,5)?",
    fullmatch=True,
)
TIMES = st.from_regex(r"(?a)(1 day, )?[0-2]?\d(:[0-6]\d){0,2}(\.5)?( PM)?|Open", fullmatch=True)
with pytest.warns(UserWarning, match="is empty|count as missing"):
    EXAMPLES = [
        (fitted(AMOUNTS), NUMBERS),
        (fitted([None]), NUMBERS),
        (fitted([*DAYS.dt.strftime("%d/%m/%y"), "lo"]), DATES | TEXTS),
        (fitted(["09:30", "17:00", "open"]), TIMES),
        (fitted(DAYS.dt.tz_localize("Europe/Oslo")), DATES),
        (fitted([*CITIES, "m", "M", "1.5"]), TEXTS),
        (fitted(pd.Series(pd.Categorical(["hi"], ["lo", "hi"], ordered=True))), TEXTS),
        (fitted([f"{a} to {b}" for a in CITIES for b in CITIES]), TEXTS),
        (fitted(np.arange(90) % 40), NUMBERS),
        (Number1("a", [[0, 1, 2]]), st.floats(-1e30, 1e30)),
        (
            Date1("a", [[0, 1, 2]]),
            st.datetimes(pd.Timestamp("1700"), pd.Timestamp("2200")).map(str),
        ),
        (Category1("a", ["m", "true"], False), st.sampled_from(["m ", "M", "TRUE", ""])),
    ]


def test_every_kind_has_an_example():
    assert {type(column) for column, _ in EXAMPLES} >= set(KINDS)


@pytest.mark.parametrize(("column", "cells"), EXAMPLES, ids=lambda value: type(value).__name__)
@settings(max_examples=3, phases=[Phase.generate])
@given(data=st.data())
def test_python_and_the_export_agree_or_both_refuse(column, cells, data):
    readable, refused = [], []
    for cell in data.draw(st.lists(cells, min_size=15, max_size=15)):
        try:
            in_python(column, [cell])
            readable.append(cell)
        except ValueError:
            refused.append(cell)
    np.testing.assert_allclose(in_export(column, readable), in_python(column, readable), rtol=1e-12)
    if column.num_keys:
        served = column.keys_tensor(tf.constant(readable, column.served_dtype))
        np.testing.assert_array_equal(served, column.keys(series(readable)))
    for cell in refused[:3]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Column"):
            in_export(column, [cell])


@pytest.mark.parametrize(
    "write",
    [
        "${:,.2f}".format,
        "{:.2f} kg".format,
        "{:.2f}%".format,
        " {:+.9e} ".format,
        "USD {:.2f}".format,
        lambda number: f"{german(number)}\u00a0€",
        lambda number: f"{number:,.2f}".replace(",", "'").replace("-", "\u2212"),
        lambda number: german(number).replace(".", "\u202f"),
        lambda number: f"(£{-number:,.2f})" if number < 0 else f"£{number:,.2f}",
    ],
)
def test_numbers_read_alike_however_they_are_written(write):
    cells = [write(number) for number in AMOUNTS]
    column = fitted([*cells, "-", "pending"])
    np.testing.assert_allclose(column.read(series([*cells, " Pending"])), [*AMOUNTS, np.nan])
    np.testing.assert_array_equal(column.read(series([str(n) for n in AMOUNTS])), AMOUNTS)


@pytest.mark.parametrize(
    ("training", "cell", "expected"),
    [
        (["1.234,5", "7"], "1.234", 1234),
        (["1,234.5", "7"], "1,234", 1234),
        (["0,5", "7"], "1,234", 1.234),
        (["0.5", "7"], "1.234", 1.234),
        ([f"{n:,}".replace(",", ".") for n in range(1, 9000, 250)], "2.500", 2500),
        (["05", *map(str, range(90, 120))], "13", 13),
    ],
)
def test_the_stored_format_settles_a_lone_cell(training, cell, expected):
    assert fitted(training).read(series([cell])) == pytest.approx([expected])


def test_a_files_separator_settles_a_mark_that_training_never_showed():
    column = fitted([0.5, 7.0])
    assert [column.read(series(["1,234"]), Source(each))[0] for each in ";,"] == [1.234, 1234]
    assert fitted([5, 7]).read(series(["1.234"]), Source(";")) == [1234]
    with pytest.raises(ValueError, match="decimal mark or a thousands separator"):
        fitted(["12", "1.234"], Source(";"))


@pytest.mark.parametrize(("mark", "expected"), [(",", 1500), (".", 1.5)])
def test_a_files_other_numbers_settle_a_mark_before_its_separator_does(mark, expected):
    cells, source = series(["12", "1.500"]), Source(";", mark)
    for column in (fitted(cells, source), fitted([0.5, 7.0]), fitted(["1.234,5"])):
        assert column.read(cells, source).tolist() == [12, expected]


def test_a_percentage_is_one_amount_in_a_workbook_and_in_text():
    typed, texts = [Percentage(0.05), Percentage(0.5)], ["5%", "50%"]
    for training in (typed, texts):
        for cells in (typed, texts):
            np.testing.assert_allclose(in_python(fitted(training), cells), [[-1], [1]])
    assert fitted([0.1, 0.9]).read(series(typed)).tolist() == [0.05, 0.5]


def test_plain_amounts_may_gain_a_currency():
    assert fitted([5, 7]).read(series(["$12", "$1,200", "3"])).tolist() == [12, 1200, 3]


def test_columns_of_format_3_read_as_they_did():
    stored = {"name": "a", "scalings": [[0, 0, 1]], "placeholders": ["tbd"]}
    number = Column.from_dict({"class": "Number", "unit": "%", **stored})
    cells = series([Percentage(0.5), "1.500", "7%", "TBD"])
    np.testing.assert_array_equal(number.read(cells, Source(";", ",")), [0.5, 1.5, 7, np.nan])
    date = Column.from_dict({"class": "Date", **stored})
    seconds = np.array(["2068-03-25", "1969-03-25", "NaT"], "datetime64[s]") - np.datetime64(0, "s")
    cells = series(["25.03.68", "25/03/69", "tbd"])
    np.testing.assert_array_equal(date.read(cells), seconds / np.timedelta64(1, "s"))


@pytest.mark.parametrize("cells", [AMOUNTS, [1, 2, 3] * 9, DAYS, ["09:30", "10:00"]])
def test_placeholders_are_named_but_not_stored(cells):
    with pytest.warns(UserWarning, match=r"'a' holds \w+, so \['-', 'ask Jo'\] count as missing"):
        column = fitted([*map(str, cells), "-", "ask Jo", ""])
    assert np.isnan(in_python(column, ["ASK JO"])).all()
    assert "ask" not in json.dumps(column.to_dict())


def test_times_of_day_and_durations_are_seconds():
    cells = ["00:00", "9:30", "12:15 AM", "12 pm", "9:30:15.5 p.m.", "14h30", "36:00", "NA"]
    cells += [datetime.time(1, 2, 3), datetime.timedelta(1, 60), pd.Timedelta("2h")]
    expected = [0, 34200, 900, 43200, 77415.5, 52200, 129600, np.nan, 3723, 86460, 7200]
    column = fitted(["08:00", "16:00"])
    np.testing.assert_allclose(
        in_python(column, cells), np.transpose(column.scaled(np.r_[expected]))
    )
    assert column.format_cell(0, in_python(column, ["9:30 pm"]).item()) == "21:30:00"


@pytest.mark.parametrize(
    ("first", "last", "is_short", "read_as"),
    [
        (1940, 2000, True, [1930, 1955, 2005]),
        (1980, 2005, False, [1940, 2020]),
        (1927, 2025, True, [1930, 2024]),
        (2015, 2024, True, [1999, 2050]),
        (2025, 2075, False, [2024, 2080]),
    ],
)
def test_two_digit_years_lie_around_those_of_training(first, last, is_short, read_as):
    years = np.arange(first, last + 1)
    seen = 2000 + years % 100 if is_short else years
    end = date._last_year(seen, np.full(len(years), is_short), this_year=2026)
    assert all(end - 100 < year <= end for year in [first, last, *read_as])


def test_short_years_and_serial_numbers_read_as_full_dates():
    born = pd.Series(pd.date_range("1940-01-25", "1999-01-25", periods=40))
    for training in (born, born.dt.strftime("%d.%m.%y")):
        cells = ["1955-03-25 06:00", "25.03.55 06:00", "20173.25", "20173,25"]
        for read in (in_python, in_export):
            assert len(np.unique(read(fitted(training), cells), axis=0)) == 1


def test_what_only_looks_like_an_identifier_is_kept():
    rows, words = np.arange(60), np.resize(["slow", "slow", "on fire"], 60)
    table = pd.DataFrame(dict.fromkeys(["day", "Week No.", "dose", "Row", "No.", "userid"], rows))
    table["subject"] = [f"Ticket {n}: the printer is {w} again" for n, w in enumerate(words)]
    table["order"] = [f"Order {n}" for n in rows]
    with pytest.warns(UserWarning, match="Left out"):
        encoder = ColumnEncoder.fit(table, {}, True)
    assert [column.name for column in encoder.columns] == ["day", "Week No.", "dose", "subject"]


@pytest.mark.parametrize(
    "cells",
    [
        [*map(str, range(400, 497)), "250.83", "V57", "E909"] * 3,
        ["01234", "98765"],
        ["2", "4", "more"],
        ["3G", "4G"],
        ["1.2.10", "1.3.11"],
        ["0", "1", "2"] * 90 + ["3+"] * 5,
        ["4:3", "16:9", "16:10"],
        [2**60 + 1, 2**60 + 2, None] * 2,
    ],
)
def test_codes_are_categories(cells):
    assert fitted(cells).kind == "category"


@pytest.mark.parametrize(
    ("training", "cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], [], "day-first or month-first"),
        (["13/02/2024", "02/13/2024"] * 9, [], "day-first or month-first"),
        ([1.0, np.inf], [], "'a' holds an infinite value"),
        ([*map(str, range(40)), "1..5"], [], r"'1\.\.5', and otherwise looks like numbers"),
        (["10", "20", "30"] * 9 + ["2O"], [], "'2O', and otherwise looks like numbers"),
        ([f"{n} kg" for n in range(30)] + ["5 kh"], [], "'5 kh', and otherwise looks like"),
        (["09:30"] * 20 + ["09:75"], [], "'09:75', and otherwise looks like times"),
        (["59:30", "1:02:10"], [], "hours or minutes"),
        (["09:30"], ["13:00 pm"], "not a time"),
        (["12", "1.500"], [], "decimal mark or a thousands separator"),
        ([5, 70], [Percentage(0.5)], "shown as a percentage"),
        ([5, 70], ["$1", "€2"], "no unit"),
        (["25/03/15", "25/03/24"], ["1920-01-01"], "two-digit years were read as 1969 to 2068"),
        (DAYS, ["19723"], "not a date"),
        (["$1", "€2"], [], "mixes the currencies"),
        (["1,234", "5,678"], [], "decimal mark or a thousands separator"),
        (["2024-01-31"] * 20 + ["2024-02-31"], [], "'2024-02-31', and otherwise looks like dates"),
        ([0.5, 7], ["1,234"], "decimal mark or a thousands separator"),
        (["1.234,5"], ["1.234", "0.5"], "decimal mark or a thousands separator"),
        (["$1", "$2"], ["€2"], r"the unit '\$'"),
        ([1, 2], ["many"], "'many', and must hold numbers"),
        (DAYS, ["03/11/2023", "25/11/2023"], "'03/11/2023', which could be day-first"),
        (["25/11/2023"], ["11/25/2023"], "were day-first"),
        (DAYS, ["2024-01-05 23:00-03:30"], "time zone"),
        (DAYS.dt.tz_localize("Europe/Oslo"), ["2024-01-05 23:00"], "time zone"),
    ],
)
def test_ambiguous_cells_are_named(training, cells, message):
    with pytest.raises(ValueError, match=message):
        in_python(fitted(training), cells)


DATE_FORMATS = ["%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%b %d, %Y", "%d-%b-%y"]
DATE_FORMATS += ["%A, %d %B %Y", "%d-%m-%Y", "%d.%m.%y", "%d%b%Y"]


@settings(max_examples=10)
@given(
    times=st.lists(st.datetimes(pd.Timestamp("1970"), pd.Timestamp("2068")), min_size=1),
    day=st.sampled_from(DATE_FORMATS),
    clock=st.sampled_from([" %H:%M:%S", " %I:%M:%S %p", "T%H:%M:%S.%fZ"]),
)
def test_a_date_alone_reads_as_the_calendar_says(times, day, clock):
    column = fitted(DAYS.dt.strftime(day))
    assert column.scalings == fitted(DAYS).scalings
    expected = np.array(times, "datetime64[s]").astype(float)
    cells = [time.strftime(day + clock) for time in times]
    np.testing.assert_array_equal(column.read(series(cells)), expected)
    np.testing.assert_array_equal(in_export(column, cells), np.transpose(column.scaled(expected)))


def test_far_dates_and_zones():
    far = ["9999-12-31", "0001-01-01"]
    seconds = np.array(far, "datetime64[s]").astype(float)
    np.testing.assert_array_equal(fitted(far).read(series(far)), seconds)
    tokyo = fitted(DAYS.dt.tz_localize("Asia/Tokyo"))
    same = [
        "2024-01-02 09:00",
        "2024-01-02T00:00Z",
        "2024-01-01 20:30:00-03:30",
        "2024-01-02 01:00+01",
    ]
    assert set(tokyo.read(series(same))) == {pd.Timestamp("2024-01-02").timestamp()}


@given(
    case=st.sampled_from([str, str.upper, str.lower, str.title]),
    form=st.sampled_from(["NFC", "NFD", "NFKC"]),
    padding=st.sampled_from(["", " ", "\t", "\u00a0", "\u200b"]),
)
def test_any_respelling_of_a_category_keeps_its_code(case, form, padding):
    column = fitted(CITIES)
    cells = [padding + unicodedata.normalize(form, case(city)) + padding for city in CITIES]
    assert sorted(in_python(column, CITIES).ravel()) == [1, 2, 3, 4, 5, 6, 7]
    for encode in (in_python, in_export):
        np.testing.assert_array_equal(encode(column, cells), in_python(column, CITIES))


@pytest.mark.parametrize(
    ("training", "cells", "codes"),
    [
        ([1, 100000], ["1.0", "001", " 1,0", "1e+05", "3"], [1, 1, 1, 2, 0]),
        (["01234", "98765"], [1234, 98765.0], [1, 2]),
        (["1.1", "1.10", "01", "1"], ["1.1", "1.10", "01", "1.0"], [3, 4, 1, 2]),
        ([False, True], [0, 1, "TRUE", "f", "Yes"], [1, 2, 2, 1, 2]),
        (["No", "no", "Yes"], [False, "NO", 1], [1, 1, 2]),
        (["m", "M", "Oslo"], ["M", "m", "OSLO"], [1, 2, 3]),
        (["None", "Gold", "NA"], ["none", "NA", None, "NULL"], [2, np.nan, np.nan, np.nan]),
        (["NA", "ZA", None], ["NA", None, "None"], [1, np.nan, np.nan]),
        (np.float32([0.1, 0.2]), [0.1, "0.20"], [1, 2]),
    ],
)
def test_one_value_has_one_code(training, cells, codes):
    np.testing.assert_array_equal(in_python(fitted(training, categorical=True), cells)[:, 0], codes)


def test_an_ordered_category_keeps_the_order_of_levels_without_rows():
    sizes = pd.Series(pd.Categorical(["S", "L"], ["S", "M", "L", "XL", "XXL"], ordered=True))
    assert in_python(fitted(sizes), ["xxl", "M", "S"]).ravel().tolist() == [1, -0.5, -1]


def test_columns_of_format_1_read_files_as_its_reader_did():
    cells, source = series(["1,5", "?", "None"]), Source(";")
    np.testing.assert_array_equal(
        Number1("a", [[0, 0, 1]]).encode(cells, source), [[1.5, np.nan, np.nan]]
    )
    category = Category1("a", ["1.5", "2.0", "none"], True)
    np.testing.assert_array_equal(category.encode(cells, source), [[1, np.nan, np.nan]])
    assert in_python(category, ["2", "2.0", "None"]).ravel().tolist() == [0, 2, 3]
