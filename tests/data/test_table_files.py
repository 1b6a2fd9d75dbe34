import csv
import io
import os

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_boostres.data.table_files import read_chunks
from keras_boostres.data.table_writing import write_chunks

CLEAN = 'name,size,kind\n"Ng, A",1.5,x\nBo,,y\nCy,3,x\n'


def read(tmp_path, content, **options):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return pd.concat(read_chunks(tmp_path / "a.csv", **options), ignore_index=True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\nname;size;kind\nNg, A;1.5;x\nBo;;y\nCy;3;x\n",
        "name\tsize\tkind\nNg, A\t1.5\tx\nBo\t\ty\nCy\t3\tx",
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("x\n", "x,\n").replace("y\n", "y,\n"),
        CLEAN.replace("\n", ",\n"),
        "Sales, by name\n\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN.replace("Bo", " \n\nBo") + "\n",
        CLEAN.replace(",s", " , s").replace(",x", ", x"),
    ],
)
def test_files_as_people_save_them_read_alike(text, tmp_path):
    pd.testing.assert_frame_equal(read(tmp_path, text), read(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8.*--encoding"),
        ("a,a\n1,2\n", "repeats"),
        (CLEAN + "a,b,c,d\n", "line 5"),
        (CLEAN + CLEAN, "line 5 repeats the header"),
        (CLEAN + '"Di,4,x\nEd,5,y\n', "line 5 opens a quote"),
        ('a\tb\n"5 inch\t1\n"6 inch\t2\n', "line 2 opens a quote"),
    ],
)
def test_bad_files_name_their_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_text_stays_text_and_a_failed_write_loses_nothing(tmp_path):
    table, path = pd.DataFrame({"label": ["=1+1", "ok"], "value": [-1, 2]}), tmp_path / "out.csv"
    write_chunks(iter([table]), path)
    with pytest.raises(ZeroDivisionError):
        write_chunks((table[: 1 // count] for count in (1, 0)), path)
    assert path.read_text() == "label,value\n'=1+1,-1\nok,2\n"


def test_row_names_of_r_are_a_column_of_their_own(tmp_path):
    for text in ('"a","b"\n"1",5,6\n"2",7,8\n', '"","a","b"\n"1",5,6\n"2",7,8\n'):
        assert read(tmp_path, text)[["a", "b"]].to_numpy().tolist() == [["5", "6"], ["7", "8"]]


def test_a_short_line_is_a_row_and_is_named(tmp_path):
    with pytest.warns(UserWarning, match="Line 5 has fewer cells"):
        assert read(tmp_path, CLEAN + "Di,4\n").iloc[-1].tolist() == ["Di", "4", ""]


def test_encodings_archives_and_workbooks(tmp_path):
    table = pd.DataFrame({"größe": ["é", "None"], "zip": ["01234", "x"]}, dtype=object)
    for encoding in ("cp1252", "utf-16"):
        content = table.to_csv(index=False).encode(encoding)
        assert read(tmp_path, content, encoding=encoding).equals(table)
    table.to_csv(tmp_path / "a.csv.gz", index=False)
    table.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    for name in ("a.csv.gz", "a.xlsx"):
        assert next(read_chunks(tmp_path / name)).equals(table)


CELLS = st.sampled_from(["", "NA", "1", "2,5", "a;b", 'say "hi"', "two\nlines", "é"])


@given(
    rows=st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=12),
    separator=st.sampled_from(",;\t|"),
    end=st.sampled_from(["\n", "\r\n"]),
    header=st.booleans(),
)
def test_rows_out_equal_rows_in_from_a_pipe(rows, separator, end, header):
    rows, text = [*rows, ["x", "y", "z"]], io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end)
    writer.writerows([["a", "b", "c"]] * header + rows)
    reading, writing = os.pipe()
    with open(reading), open(writing, "w", encoding="utf-8", newline="") as pipe:  # noqa: PTH123
        pipe.write(text.getvalue() + end)
        pipe.close()
        table = pd.concat(read_chunks(f"/dev/fd/{reading}", header=header))
    assert table.to_numpy().tolist() == rows
