"""Chunks of a DataFrame as a CSV, TSV or Parquet file."""

import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow.parquet

from keras_boostres._utils.checks import check_choice
from keras_boostres._utils.files import staged
from keras_boostres._utils.typing import PathLike

_FORMULA = re.compile(r"^(?=[=+\-@\t\r])(?![+-][\d.,]+$)")  # a signed number is none


def write_chunks(chunks: Iterator[pd.DataFrame], target: PathLike | TextIO) -> None:
    """Write CSV to a stream, or replace a CSV, TSV or Parquet file atomically."""
    if not isinstance(target, str | os.PathLike):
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
    is_mixed = chunk.apply(pd.api.types.infer_dtype).str.startswith(("mixed", "empty"))
    texts = dict.fromkeys(chunk.columns[is_mixed], "string")
    return pyarrow.Table.from_pandas(chunk.astype(texts), preserve_index=False)


def _write_text(chunks: Iterator[pd.DataFrame], stream: TextIO, separator: str) -> None:
    for index, chunk in enumerate(chunks):
        # An apostrophe keeps a spreadsheet from running text as a formula.
        inert = chunk.astype(dict.fromkeys(chunk.select_dtypes("category"), object))
        inert = inert.replace(_FORMULA, "'", regex=True).rename(columns=partial(_FORMULA.sub, "'"))
        inert.to_csv(stream, sep=separator, header=index == 0, index=False)
