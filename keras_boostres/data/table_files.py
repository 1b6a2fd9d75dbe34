"""Text, Excel and Parquet files as chunks of a DataFrame."""

import codecs
import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from keras_boostres._utils.files import local_copy
from keras_boostres._utils.typing import PathLike
from keras_boostres.data import table_layout
from keras_boostres.data.table_layout import Record

CHUNK_ROWS = 50_000
SEPARATOR = "separator"  # its key in the `attrs` of a text file's chunks
_HEAD_ROWS = 100  # the layout follows from these


def read_chunks(
    path: PathLike, *, header: bool = True, encoding: str = "utf-8"
) -> Iterator[pd.DataFrame]:
    """Read Parquet, an .xlsx file's first sheet, or delimited text, which may be compressed.

    Text cells stay as they are written, for the columns to interpret. Titles above the table and
    blank lines are skipped. With `header=False` the columns are column_1, column_2 and so on.
    """
    suffix, rows = Path(path).suffix.lower(), 0
    try:
        with local_copy(path) as file:
            if suffix in (".parquet", ".pq"):
                chunks = _parquet_chunks(file)
            elif suffix in (".xlsx", ".xlsm"):
                chunks = _sheet_chunks(file, header)
            else:
                chunks = _text_chunks(file, header, encoding)
            for chunk in filter(len, chunks):
                rows += len(chunk)
                yield chunk
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.upper()} text. Name its encoding, as in --encoding cp1252 or "
            "--encoding utf-16, or save it as CSV UTF-8."
        ) from error
    except (csv.Error, pyarrow.ArrowInvalid, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a table that can be read: {error}") from error
    if not rows:
        raise ValueError(f"{path} is empty: it has no rows of data.")


def open_text(file: Path, encoding: str = "utf-8", newline: str | None = None) -> io.TextIOWrapper:
    """A file that may be compressed, and may start with a byte order mark."""
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
    except LookupError as error:
        raise ValueError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from error
    stream = pyarrow.input_stream(file, compression="detect")
    return io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding, newline=newline)


def _parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(CHUNK_ROWS):
            yield batch.to_pandas()


def _sheet_chunks(path: Path, header: bool) -> Iterator[pd.DataFrame]:
    sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="openpyxl")
    sheet = sheet.fillna("")  # cells that hold an error
    filled = (sheet != "").to_numpy()
    if filled.any():
        table = sheet.iloc[filled.any(axis=1).argmax() :, filled.any(axis=0).argmax() :]
        yield from _chunks(zip(table.index + 1, table.to_numpy().tolist(), strict=True), header)


def _text_chunks(path: Path, header: bool, encoding: str) -> Iterator[pd.DataFrame]:
    with open_text(path, encoding, newline="") as file:
        head = list(itertools.islice(file, _HEAD_ROWS))
        if any("\0" in line for line in head):
            raise UnicodeError
        separator = table_layout.find_separator(head)
        for chunk in _chunks(_records(itertools.chain(head, file), separator), header):
            chunk.attrs[SEPARATOR] = separator
            yield chunk


def _records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    reader = csv.reader(noted(), **dialect)
    for cells in reader:
        number = reader.line_num - len(taken) + 1
        if len(taken) > 1:  # a stray quote would swallow the rows after it
            try:
                list(csv.reader(taken, strict=True, **dialect))
            except csv.Error:
                raise csv.Error(f"line {number} opens a quote that it does not close.") from None
        if len(cells) > 1 or taken[0].strip():
            yield number, cells
        taken.clear()


def _chunks(records: Iterator[Record], header: bool) -> Iterator[pd.DataFrame]:
    head = list(itertools.islice(records, _HEAD_ROWS))
    if not any(table_layout.count_filled(cells) for _, cells in head):
        return
    layout = table_layout.find_layout(head, header)
    rows = itertools.chain(head[layout.rows_above :], records)
    while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
        if short := [number for number, cells in chunk if len(cells) < len(layout.names)]:
            warnings.warn(
                f"Line {short[0]} has fewer cells than the table's {len(layout.names)} columns, so "
                f"its last ones count as missing. Such lines: {len(short)}.",
                stacklevel=2,
            )
        yield pd.DataFrame(list(map(layout.cells_of, chunk)), columns=layout.names, dtype=object)
