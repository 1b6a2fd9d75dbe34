import pandas as pd
import pytest

from keras_boostres.data.table_files import read_chunks, write_chunks

CLEAN = 'name,size,kind\n"Ng, A",1.5,x\nBo,,y\nCy,3,x\n'


def read(tmp_path, content, **options):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return pd.concat(read_chunks(tmp_path / "a.csv", **options), ignore_index=True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "name;size;kind\nNg, A;1,5;x\nBo;;y\nCy;3;x\n",
        "name\tsize\tkind\nNg, A\t1.5\tx\nBo\t?\ty\nCy\t3\tx",
        CLEAN.replace("\n", ",\n"),
        "Sales, by name\n\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN.replace("Bo", ",,\n\nBo") + ",,\n",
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
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("a,a\n1,2\n", "repeats"),
        (CLEAN + "a,b,c,d\n", "line 5"),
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
