"""Long integers beside nulls, which pandas would round to floats."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_FIRST_INEXACT = 2.0**53
_RESTORED = "has_restored_integers"  # a key in a table's `attrs`


def from_arrow(table: Any) -> pd.DataFrame:
    """Return `table.to_pandas()`, with every digit of an Arrow or Polars table's integers."""
    frame = table.to_pandas()
    if not (isinstance(frame, pd.DataFrame) and hasattr(table, "__arrow_c_stream__")):
        return frame
    return with_exact_integers(frame, lambda: table.to_pandas(integer_object_nulls=True))


def with_exact_integers(table: pd.DataFrame, as_objects: Callable[[], Any]) -> pd.DataFrame:
    """Put back the integers that `table` has rounded, from `as_objects()`, which has not."""
    floats = np.flatnonzero(table.dtypes == "float64")
    rounded = floats[(abs(table.iloc[:, floats].to_numpy()) >= _FIRST_INEXACT).any(axis=0)]
    if len(rounded):
        exact = as_objects()
        for position in rounded:
            if _holds_integers(values := exact.iloc[:, position]):
                table.isetitem(position, values)
                table.attrs[_RESTORED] = True
    return table


def rounded_again(values: pd.Series) -> pd.Series:
    """Undo `with_exact_integers`, for a saved model that knows its codes only as rounded."""
    if values.attrs.get(_RESTORED) and values.hasnans and _holds_integers(values):
        return values.astype("float64")
    return values


def _holds_integers(values: pd.Series) -> bool:
    return values.dtype == object and pd.api.types.infer_dtype(values.dropna()) == "integer"
