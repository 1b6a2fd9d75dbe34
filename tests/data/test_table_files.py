import csv
import io
import os

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_boostres.tabular.files.table_files import read_chunks, write_chunks
from keras_boostres.trees.frames import Percentage, Table

CLEAN = 'name,size,kind\n"Ng, A",1.5,x\nBo,,y\nCy,3,x\n'
RAGGED = CLEAN + "Di,4\nEd\nFay,6\nGus,7,y\n"


def read_table(tmp_path, content, **options):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return Table.joined(list(read_chunks(tmp_path / "a.csv", **options)))


def read(tmp_path, content, **options):
    return read_table(tmp_path, content, **options).frame.reset_index(drop=True)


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
        ('a,b\n1,"x"\n2,"cut o', "line 3 opens a quote"),
        (CLEAN + "Di,4", "line 5 has 2 of the table's 3 cells"),
        (CLEAN + "Di,4\nEd,5,y\n", "line 5 has 2"),
        (RAGGED + "Di,4", "line 9 has 2"),
        ("a;b;c,,\n1,5;2,5;3\n1;2;3,5,\n", "separated by ';'.*filled up"),
        ("mass;price;note\n1,25;2,5\n3,5;4,25\n", "line 2 has 2 of the table's 3 cells"),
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


def test_a_very_long_cell_is_read(tmp_path):
    assert read(tmp_path, CLEAN + f"Di,4,{'x' * 200_000}\n")["kind"][3] == "x" * 200_000


def test_decimal_commas_do_not_split_lines_that_leave_off_their_last_cell(tmp_path):
    with pytest.warns(UserWarning, match="fewer cells"):
        table = read(tmp_path, "Prices\nmass;price;note\n" + "1,25;2,5\n" * 5 + "3,5;4,5;new\n")
    assert table["price"].tolist() == ["2,5"] * 5 + ["4,5"]


def test_row_names_of_r_are_a_column_of_their_own(tmp_path):
    for text in ('"a","b"\n"1",5,6\n"2",7,8\n', '"","a","b"\n"1",5,6\n"2",7,8\n'):
        assert read(tmp_path, text)[["a", "b"]].to_numpy().tolist() == [["5", "6"], ["7", "8"]]


def test_a_file_that_leaves_off_empty_cells_is_filled_up(tmp_path):
    with pytest.warns(UserWarning, match="Line 5 has fewer cells"):
        assert read(tmp_path, RAGGED).iloc[3].tolist() == ["Di", "4", ""]


@pytest.mark.parametrize(
    ("cells", "mark"),
    [
        ("1.500;0,125", ","),
        ("1.500;1.234,567 €", ","),
        ("1,500;-12.5%", "."),
        ("1.500;1.234.567", None),
        ("1.5;1,5", None),
        ("1,500;01.02.2024", None),
    ],
)
def test_numbers_that_leave_no_doubt_show_a_files_decimal_mark(cells, mark, tmp_path):
    assert read_table(tmp_path, f"a;b\n{cells}\n").source.decimal_mark == mark


def test_a_workbook_keeps_its_types_and_marks_its_percentages(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b", "c", "d"], [0.5, 50.0, True, "#DIV/0!"]):
        book.active.append(row)
    book.active["A2"].number_format, book.active["B2"].number_format = "0.0%", '0"%"'
    book.save(tmp_path / "a.xlsx")
    cells = next(read_chunks(tmp_path / "a.xlsx")).frame.loc[2].tolist()
    assert [*map(type, cells), *cells] == [Percentage, int, bool, str, 0.5, 50, True, ""]


@given(st.lists(st.text(',;|\t\r\n "=+-@a', max_size=6), min_size=2, max_size=4))
def test_no_separator_splits_off_a_formula(cells):
    stream = io.StringIO(newline="")
    write_chunks(iter([pd.DataFrame({"a": cells, "b;=1": pd.Categorical(cells)})]), stream)
    assert len(list(csv.reader(io.StringIO(stream.getvalue(), newline="")))) == len(cells) + 1
    for separator in ",;|\t":
        rows = csv.reader(io.StringIO(stream.getvalue(), newline=""), delimiter=separator)
        starts = {cell.strip()[:1] for row in rows for cell in row}
        assert not starts & set("=+-@")


def test_standard_output_on_windows_gets_utf_8_and_one_line_end(monkeypatch):
    monkeypatch.setattr(os, "linesep", "\r\n")
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n", write_through=True)
    write_chunks(iter([pd.DataFrame({"city": ["Łódź"]})]), stream)
    assert stream.buffer.getvalue().decode() == "city\r\nŁódź\r\n"


def test_encodings_archives_and_workbooks(tmp_path):
    table = pd.DataFrame({"größe": ["é", "None"], "zip": ["01234", "x"]}, dtype=object)
    for encoding in ("cp1252", "utf-16"):
        content = table.to_csv(index=False).encode(encoding)
        assert read(tmp_path, content, encoding=encoding).equals(table)
    table.to_csv(tmp_path / "a.csv.gz", index=False)
    table.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    for name in ("a.csv.gz", "a.xlsx"):
        assert next(read_chunks(tmp_path / name)).frame.reset_index(drop=True).equals(table)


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
        (table,) = read_chunks(f"/dev/fd/{reading}", header=header)
    assert table.frame.to_numpy().tolist() == rows
