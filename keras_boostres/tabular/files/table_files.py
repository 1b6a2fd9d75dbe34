"""Reading and writing tables in text, Excel and Parquet files, a chunk of rows at a time."""

import contextlib
import csv
import io
import itertools
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow.parquet

from keras_boostres._checks import check_choice
from keras_boostres._io.files import local_copy, open_text, staged
from keras_boostres._typing import PathLike
from keras_boostres.tabular.files import table_layout
from keras_boostres.tabular.files.table_layout import Record
from keras_boostres.trees.frames import IN_MEMORY, Percentage, Source, Table, as_table, from_arrow

CHUNK_ROWS = 50_000  # this bounds the memory that a long file takes
_HEAD_ROWS = 100  # the separator, the decimal mark and the layout follow from the first rows
_MAX_CELL_LENGTH = 2**24  # this bounds what a stray quote can swallow

# A formula could start here, whichever separator and line end a spreadsheet splits at.
_FORMULA = re.compile(r"""((?:^|[,;|\t\r\n])[\s"]*)(?=[-+=@\uff0d\uff0b\uff1d\uff20])""")
_SIGNED_NUMBER = re.compile(r"[-+][.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")


def read_chunks(path: PathLike, *, header: bool = True, encoding: str = "utf-8") -> Iterator[Table]:
    """Read Parquet, an .xlsx file's first sheet, or delimited text, which may be compressed.

    Text cells stay as they are written, for the columns to interpret. Titles above the table and
    blank lines are skipped. With `header=False` the columns are column_1, column_2 and so on. The
    index holds each row's number in the file, and is named "line" or "row".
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
            for frame, source in chunks:
                if not frame.empty:
                    rows += len(frame)
                    yield as_table(frame)._replace(source=source)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.upper()} text: {getattr(error, 'reason', error)}. Name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16, or save it as CSV UTF-8."
        ) from error
    except (csv.Error, pyarrow.ArrowInvalid, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a table that can be read: {error}") from error
    if not rows:
        raise ValueError(f"{path} is empty: it has no rows of data.")


def _parquet_chunks(path: Path) -> Iterator[tuple[pd.DataFrame, Source]]:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        first = 1
        for batch in file.iter_batches(CHUNK_ROWS):
            rows = pd.RangeIndex(first, first + len(batch), name="row")
            frame, source = from_arrow(batch)
            yield frame.set_axis(rows), source
            first = rows.stop


def _sheet_chunks(path: Path, header: bool) -> Iterator[tuple[pd.DataFrame, Source]]:
    import openpyxl

    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        book.worksheets[0].reset_dimensions()  # some writers state them wrongly
        rows = [list(map(_sheet_value, row)) for row in book.worksheets[0].rows]
        names = book.sheetnames
    width = max(map(len, rows), default=0)
    if width <= 1 < len(names):
        warnings.warn(
            f"Only a workbook's first sheet is read, and {names[0]!r} looks like a cover. If the "
            f"table is in one of {names[1:]}, move that to the front.",
            stacklevel=2,
        )
    sheet = np.array([row + [""] * (width - len(row)) for row in rows], object)
    filled = sheet != ""
    if filled.any():
        used_rows, used_columns = (np.flatnonzero(filled.any(axis)) for axis in (1, 0))
        cells = sheet[:, used_columns[0] : used_columns[-1] + 1].tolist()
        records = (Record(n + 1, cells[n]) for n in range(used_rows[0], used_rows[-1] + 1))
        yield from ((frame.rename_axis("row"), IN_MEMORY) for frame in _frames(records, header))


def _sheet_value(cell: Any) -> Any:
    """Return the value of a workbook's cell, with "" for a blank one."""
    if cell.value is None or cell.data_type == "e":  # an error, such as #DIV/0!
        return ""
    if cell.data_type != "n":
        return cell.value
    # A quoted or escaped percent sign is only shown, and does not scale the number.
    if "%" in re.sub(r'"[^"]*"|[\\_*].', "", cell.number_format):
        return Percentage(cell.value)
    return int(cell.value) if cell.value % 1 == 0 else cell.value


def _text_chunks(path: Path, header: bool, encoding: str) -> Iterator[tuple[pd.DataFrame, Source]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    with open_text(path, encoding, newline="") as file:
        head = list(itertools.islice(file, _HEAD_ROWS))
        if any("\0" in line for line in head):
            raise UnicodeError("it holds NUL characters")
        separator = table_layout.find_separator(head)
        source = Source(separator, table_layout.find_decimal_mark(head, separator))
        for frame in _frames(_records(itertools.chain(head, file), separator), header):
            yield frame, source


def _records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Split lines into cells, skipping blank lines and refusing a quote that is not closed."""
    taken: list[str] = []  # the lines of the record that is being read

    def take_lines() -> Iterator[str]:
        # An extra line reveals a quote that the last real one leaves open.
        for line in itertools.chain(lines, ["\n"]):
            taken.append(line)
            yield line

    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    reader = csv.reader(take_lines(), **dialect)
    try:
        for cells in reader:
            if len(taken) > 1:  # a stray quote would swallow the rows after it
                list(csv.reader(taken, strict=True, **dialect))
            if len(cells) > 1 or taken[0].strip():
                number = reader.line_num - len(taken) + 1
                yield Record(number, cells, taken[-1].endswith(("\n", "\r")))
            taken.clear()
    except csv.Error:
        fault = "opens a quote that it does not close" if len(taken) > 1 else "is too long"
        raise csv.Error(f"line {reader.line_num - len(taken) + 1} {fault}.") from None


def _frames(records: Iterator[Record], header: bool) -> Iterator[pd.DataFrame]:
    head = list(itertools.islice(records, _HEAD_ROWS))
    if not any(table_layout.count_filled(record.cells) for record in head):
        return
    layout = table_layout.find_layout(head, header)
    rows = itertools.chain(head[layout.rows_above :], records)
    while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
        layout.check_short_lines(chunk)
        lines = pd.Index([record.number for record in chunk], name="line")
        yield pd.DataFrame(list(map(layout.cells_of, chunk)), lines, layout.names, object)


def write_chunks(chunks: Iterator[pd.DataFrame], target: PathLike | TextIO) -> None:
    """Write CSV to a stream in UTF-8, or replace a CSV, TSV or Parquet file atomically."""
    if not isinstance(target, str | os.PathLike):
        if isinstance(target, io.TextIOWrapper):  # on Windows it has a code page, and adds "\r"
            target.reconfigure(encoding="utf-8", newline="")
        return _write_text(chunks, target, ",")
    suffix = Path(target).suffix.lower()
    check_choice("suffix", suffix, [".csv", ".tsv", ".parquet"])
    with staged(target) as scratch:
        if suffix == ".parquet":
            tables = map(_as_arrow, chunks)
            first = next(tables)
            with pyarrow.parquet.ParquetWriter(scratch, first.schema) as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table.cast(first.schema))
        else:
            with scratch.open("w", encoding="utf-8", newline="") as stream:
                _write_text(chunks, stream, "\t" if suffix == ".tsv" else ",")


def _as_arrow(chunk: pd.DataFrame) -> pyarrow.Table:
    """Return an Arrow table, in which a column that mixes numbers and text has become text."""
    is_mixed = chunk.apply(pd.api.types.infer_dtype).str.startswith(("mixed", "empty"))
    texts = dict.fromkeys(chunk.columns[is_mixed], "string")
    return pyarrow.Table.from_pandas(chunk.astype(texts), preserve_index=False)


def _write_text(chunks: Iterator[pd.DataFrame], stream: TextIO, separator: str) -> None:
    for index, chunk in enumerate(chunks):
        escaped = chunk.rename(columns=_escape_formulas)
        for position, dtype in enumerate(chunk.dtypes):
            if dtype.kind not in "biufmM":
                cells = chunk.iloc[:, position].astype(object)
                escaped.isetitem(position, cells.map(_escape_formulas, na_action="ignore"))
        escaped.to_csv(stream, sep=separator, header=index == 0, index=False)


def _escape_formulas(cell: Any) -> str:
    """Add the apostrophes that keep a spreadsheet from running any part of a cell as a formula."""
    # Not every Python quotes a lone carriage return, which would then split the row.
    text = re.sub(r"\r(?!\n)", "\n", str(cell))
    return text if _SIGNED_NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)
