"""CSV, TSV and Parquet files as chunks of a DataFrame."""

import csv
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow.parquet

from keras_boostres._utils.checks import check_choice
from keras_boostres._utils.files import staged
from keras_boostres._utils.typing import PathLike

CHUNK_ROWS = 50_000
_SEPARATORS = ",;\t|"


def read_chunks(path: PathLike, *, header: bool = True) -> Iterator[pd.DataFrame]:
    """Read a Parquet file, or UTF-8 text separated by commas, semicolons, tabs or bars.

    Text cells stay strings, for the column encoder to interpret. Titles above the table and empty
    rows are skipped. With `header=False` the columns are column_1, column_2 and so on.
    """
    path = Path(path)
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    rows = 0
    try:
        for chunk in _parquet_chunks(path) if is_parquet else _text_chunks(path, header):
            rows += len(chunk)
            if len(chunk):
                yield chunk
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (pd.errors.ParserError, csv.Error, pyarrow.ArrowInvalid) as error:
        raise ValueError(f"{path} is not a table that can be read: {error}") from error
    if not rows:
        raise ValueError(f"{path} is empty: it has no rows of data.")


def write_chunks(chunks: Iterator[pd.DataFrame], target: Path | TextIO) -> None:
    """Write CSV to a stream, or replace a CSV, TSV or Parquet file atomically."""
    if not isinstance(target, Path):
        return _write_text(chunks, target, ",")
    check_choice("suffix", target.suffix.lower(), [".csv", ".tsv", ".parquet"])
    with staged(target) as scratch:
        if target.suffix.lower() == ".parquet":
            tables = (pyarrow.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
            first = next(tables)
            with pyarrow.parquet.ParquetWriter(scratch, first.schema) as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as stream:
                _write_text(chunks, stream, "\t" if target.suffix.lower() == ".tsv" else ",")


def _write_text(chunks: Iterator[pd.DataFrame], stream: TextIO, separator: str) -> None:
    for index, chunk in enumerate(chunks):
        # An apostrophe keeps a spreadsheet from running text as a formula.
        inert = chunk.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
        inert.to_csv(stream, sep=separator, header=index == 0, index=False, float_format="%.7g")


def _parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(CHUNK_ROWS):
            yield batch.to_pandas()


def _text_chunks(path: Path, header: bool) -> Iterator[pd.DataFrame]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, 100))
    if not any(line.strip(f"{_SEPARATORS} \r\n") for line in lines):
        return
    separator, title_rows, first_row = _layout(lines)
    names = [f"column_{number}" for number in range(1, len(first_row) + 1)]
    if header:
        names = [cell.strip() or unnamed for cell, unnamed in zip(first_row, names, strict=True)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(
            f"The first row of {path} repeats {sorted(repeated)}. Rename those columns, or say "
            "that there is no header."
        )
    with pd.read_csv(
        path,
        sep=separator,
        names=names,
        skiprows=title_rows + header,
        dtype=str,
        na_values=["?"],
        skipinitialspace=True,
        encoding="utf-8-sig",
        chunksize=CHUNK_ROWS,
    ) as reader:
        for chunk in reader:
            if not isinstance(chunk.index, pd.RangeIndex):  # pandas made the extra cells an index
                raise ValueError(f"{path} has rows with more cells than its {len(names)} columns.")
            chunk = chunk.dropna(how="all")
            if not first_row[-1].strip() and chunk.iloc[:, -1].isna().all() and header:
                chunk = chunk.iloc[:, :-1]  # every line ends in a separator
            yield chunk.apply(_with_decimal_points) if separator == ";" else chunk


def _layout(lines: list[str]) -> tuple[str, int, list[str]]:
    """The separator, how many rows stand above the table, and the table's first row."""
    parsed = {s: list(csv.reader(lines, delimiter=s, skipinitialspace=True)) for s in _SEPARATORS}
    widths = {s: max(statistics.multimode(len(r) for r in rows if r)) for s, rows in parsed.items()}

    def fit(separator: str) -> tuple[bool, int, int]:
        width = widths[separator]
        return width > 1, sum(len(row) == width for row in parsed[separator]), width

    separator = max(_SEPARATORS, key=fit)
    width = widths[separator]
    for index, row in enumerate(parsed[separator]):
        # A spreadsheet pads a title with separators; a header has most of its cells filled.
        if len(row) >= width and sum(bool(cell.strip()) for cell in row) > width / 2:
            return separator, index, row
    return separator, 0, parsed[separator][0]


def _with_decimal_points(column: pd.Series) -> pd.Series:
    """Semicolons are the separator where the comma is the decimal mark."""
    return column.str.replace(r"^([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", regex=True)
