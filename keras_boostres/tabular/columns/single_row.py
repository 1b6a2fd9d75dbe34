"""One row, encoded without the work that pandas does for each column."""

from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres._column_names import find_columns
from keras_boostres.tabular.columns import Column
from keras_boostres.tabular.columns.encoder import LARGEST_FEATURE, ColumnEncoder
from keras_boostres.tabular.rows import Encoded

_MOST_CELLS = 8192  # that an encoder remembers
_PLAIN = (str, int, float, bool, type(None), type(pd.NA))


def encoded_row(encoder: ColumnEncoder, table: pd.DataFrame, keyed: Container[str]) -> Encoded:
    """What `encoder.encoded` gives for a table of one row."""
    if table.attrs:  # they say how a file writes its numbers
        return encoder.encoded(table, keyed)
    names = table.columns.tolist()
    cells = dict(zip(names, zip(table.to_numpy(object)[0], table.dtypes, strict=True), strict=True))
    features, keys = list[float](), list[int]()
    found = find_columns([column.name for column in encoder.columns], names)
    for column, name in zip(encoder.columns, found, strict=True):
        (cell, dtype), is_keyed = cells[name], column.name in keyed
        encoded = column.encode_cell(cell, is_keyed)
        if encoded is None:
            # As text, so that NaN equals NaN. A float32 is spelt with fewer digits.
            memo = (column.name, is_keyed, type(cell), str(cell), dtype.kind, dtype.type)
            encoded = encoder.known_cells.get(memo) or _as_a_column(column, table[name], is_keyed)
            if isinstance(cell, _PLAIN):
                if len(encoder.known_cells) >= _MOST_CELLS:
                    encoder.known_cells.clear()
                encoder.known_cells[memo] = encoded
        features += encoded[0]
        keys += encoded[1] if is_keyed else [0] * column.num_keys
    x = np.array([features]).clip(-LARGEST_FEATURE, LARGEST_FEATURE).astype("float32")
    return Encoded(x, np.array([keys if keyed else []], "int64"), encoder.exposures(table))


def _as_a_column(column: Column, values: pd.Series, is_keyed: bool) -> tuple[list[Any], list[int]]:
    keys = column.keys(values)[0].tolist() if is_keyed else []
    return [part[0] for part in column.encode(values)], keys
