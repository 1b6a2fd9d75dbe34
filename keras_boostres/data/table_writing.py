"""Chunks of a DataFrame as a CSV, TSV or Parquet file."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow.parquet

from keras_boostres._checks import check_choice
from keras_boostres._io.files import staged
from keras_boostres._typing import PathLike

# Where a formula would start, whichever separator and line end a spreadsheet splits at.
_FORMULA = re.compile(r"""((?:^|[,;|\t\r\n])[\s"]*)(?=[-+=@\uff0d\uff0b\uff1d\uff20])""")
_SIGNED_NUMBER = re.compile(r"[-+][.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")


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
    """A spreadsheet's column may hold numbers among its text."""
    chunk = chunk.copy(deep=False)
    chunk.attrs = {}  # or they would be stored, and say how to read the new file
    is_mixed = chunk.apply(pd.api.types.infer_dtype).str.startswith(("mixed", "empty"))
    texts = dict.fromkeys(chunk.columns[is_mixed], "string")
    return pyarrow.Table.from_pandas(chunk.astype(texts), preserve_index=False)


def _write_text(chunks: Iterator[pd.DataFrame], stream: TextIO, separator: str) -> None:
    for index, chunk in enumerate(chunks):
        inert = chunk.rename(columns=_as_inert)
        for position, dtype in enumerate(chunk.dtypes):
            if dtype.kind not in "biufmM":
                cells = chunk.iloc[:, position].astype(object)
                inert.isetitem(position, cells.map(_as_inert, na_action="ignore"))
        inert.to_csv(stream, sep=separator, header=index == 0, index=False)


def _as_inert(cell: Any) -> str:
    """Add the apostrophes that keep a spreadsheet from running any part of a cell as a formula."""
    # Not every Python quotes a lone carriage return, which would then split the row.
    text = re.sub(r"\r(?!\n)", "\n", str(cell))
    return text if _SIGNED_NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)
