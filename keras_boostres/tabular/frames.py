"""Any table as a pandas DataFrame."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from sklearn.utils import check_array


def as_frame(x: Any) -> tuple[pd.DataFrame, bool]:
    """The table, and whether its columns had names. Unnamed ones become x0, x1 and so on."""
    if hasattr(x, "to_pandas"):
        x = x.to_pandas()
    if not isinstance(x, pd.DataFrame):
        x = pd.DataFrame(check_array(x, dtype=None, ensure_all_finite=False)).infer_objects()
    if x.empty:
        raise ValueError(f"The table is empty. Received shape: {x.shape}.")
    is_named = any(isinstance(name, str) for name in x.columns)
    names = pd.Index([str(name) if is_named else f"x{i}" for i, name in enumerate(x.columns)])
    if names.has_duplicates:
        raise ValueError(f"Column names must differ. Repeated: {list(names[names.duplicated()])}.")
    return x.set_axis(names, axis=1), is_named


def find_column(name: str, names: Sequence[str]) -> str:
    """`name` itself, or the only one of `names` that differs just in letter case or blanks."""
    if name in names:
        return name
    alike = [other for other in names if other.strip().casefold() == name.strip().casefold()]
    if len(alike) != 1:
        shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        raise ValueError(f"The table has no column {name!r}. Its columns are: {shown}.")
    return alike[0]
