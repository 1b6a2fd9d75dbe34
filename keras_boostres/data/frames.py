"""Any table as a pandas DataFrame, and its columns by name."""

import collections
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from keras_boostres._checks import check_integer

MAX_COLUMNS = 2000
MAX_DENSE_CELLS = 500_000_000


class Table(NamedTuple):
    """Columns that have no names are called x0, x1 and so on.

    Attributes:
        labels: The columns' labels of any type, as text; None for an array.
        has_names: Whether some label is a string.
    """

    frame: pd.DataFrame
    labels: list[str] | None
    has_names: bool

    @property
    def has_labels(self) -> bool:
        """0, 1, 2 and so on are what pandas calls columns that have none."""
        return self.has_names or self.labels not in (None, [*map(str, range(self.frame.shape[1]))])


def as_table(x: Any) -> Table:
    """Return a DataFrame, an Arrow or Polars table, records or an array as a `Table`."""
    is_records = isinstance(x, list) and x and isinstance(x[0], Mapping)
    if hasattr(x, "to_pandas"):
        x = from_arrow(x)
    elif scipy.sparse.issparse(x):
        x = _dense(x)
    elif is_records or isinstance(x, Mapping):
        x = with_exact_integers(pd.DataFrame(x), functools.partial(pd.DataFrame, x, dtype=object))
    elif getattr(getattr(x, "dtype", None), "names", None):
        x = pd.DataFrame(x)
    labels = [str(label) for label in x.columns.tolist()] if isinstance(x, pd.DataFrame) else None
    if labels is None:
        # NumPy would turn every cell of a list into text if one is.
        dtype = object if isinstance(x, list | tuple) else None
        cells = check_array(x, dtype=dtype, ensure_all_finite=False)
        check_width(cells.shape[1])
        x = pd.DataFrame(cells).infer_objects()
        if cells.dtype == object:
            x = with_exact_integers(x, functools.partial(pd.DataFrame, cells))
    if x.empty:
        raise ValueError(f"The table is empty. Received shape: {x.shape}.")
    if labels and len(set(labels)) < len(labels):
        index = pd.Index(labels)
        raise ValueError(f"Column names must differ. Repeated: {list(index[index.duplicated()])}.")
    if labels == x.columns.tolist():
        return Table(x, labels, True)
    has_names = any(isinstance(label, str) for label in x.columns)
    names = labels if has_names else [f"x{index}" for index in range(x.shape[1])]
    return Table(x.set_axis(names, axis=1), labels, has_names)


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"The table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _dense(matrix: Any) -> np.ndarray:
    check_width(matrix.shape[-1])
    if math.prod(matrix.shape) > MAX_DENSE_CELLS:
        raise ValueError(
            f"A sparse matrix is made dense, and may have {MAX_DENSE_CELLS:,} cells. "
            f"Received shape: {matrix.shape}."
        )
    return matrix.toarray()


def check_cells(table: pd.DataFrame) -> None:
    """Refuse a training table that has a column of arrays, lists or dicts."""
    for name, values in table.items():
        cells = values.dropna().iloc[:100].tolist() if values.dtype.kind == "O" else []
        if cells and not any(map(pd.api.types.is_hashable, cells)):
            raise ValueError(
                f"Column {name!r} holds a {type(cells[0]).__name__} in each cell. Give each "
                "of their entries a column of its own, or drop the column."
            )


def align_columns(
    table: Table, names: list[str], labels: list[str] | None, is_named: bool
) -> pd.DataFrame | None:
    """The table under training's `names`, matched by label; or None if only positions can match.

    Args:
        labels: Those of the training table.
        is_named: Whether they are `names`.
    """
    if table.labels is None:
        return None
    if is_named and table.has_names:
        return table.frame
    for wanted in (labels, names):
        if wanted and set(wanted) <= set(table.labels):
            return table.frame.set_axis(table.labels, axis=1)[wanted].set_axis(names, axis=1)
    if (
        labels
        and not is_named
        and table.has_labels
        and not table.has_names
        and set(labels) & set(table.labels)
    ):
        find_columns(labels, table.labels)  # names the one that is absent
    return None


def selected_columns(argument: str, selection: Any, table: Table) -> list[str]:
    """The names of the columns that are given by name, by position, or as a boolean mask."""
    names = list(table.frame.columns)
    chosen = (
        [selection]
        if isinstance(selection, str | int)
        else list(() if selection is None else selection)
    )
    if chosen and all(isinstance(each, bool | np.bool_) for each in chosen):
        if len(chosen) != len(names):
            raise ValueError(
                f"A mask of columns needs {len(names)} entries. Received {len(chosen)}."
            )
        return list(itertools.compress(names, chosen))
    for position in (each for each in chosen if not isinstance(each, str)):
        check_integer(argument, position, -len(names), len(names) - 1)
    return [find_column(each, names) if isinstance(each, str) else names[each] for each in chosen]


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


def has_labels(table: pd.DataFrame) -> bool:
    """0, 1, 2 and so on are what pandas calls columns that have no labels."""
    return not table.columns.equals(pd.RangeIndex(table.shape[1]))


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """For each wanted name: itself, or else the only other one of `names` that is spelt alike."""
    found = dict.fromkeys(set(wanted) & set(names), "")
    for spelling in (_loosely, _squeezed) if len(found) < len(set(wanted)) else ():
        alike = collections.defaultdict(list)
        for name in set(names) - {*found, *found.values()}:
            alike[spelling(name)].append(name)
        for name in wanted:
            if name not in found and len(candidates := alike.pop(spelling(name), [])) == 1:
                found[name] = candidates[0]
    if absent := [name for name in wanted if name not in found]:
        shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        raise ValueError(f"The table has no column {absent[0]!r}. Its columns are: {shown}.")
    return [found[name] or name for name in wanted]


def find_column(name: str, names: Sequence[str]) -> str:
    return find_columns([name], names)[0]


def _loosely(name: str) -> str:
    """LightGBM writes a blank as an underscore, and R as a dot."""
    return re.sub(r"[\s_.]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _squeezed(name: str) -> str:
    """Run the words together, as in SeniorCitizen. Neither 1_1 nor t-1 loses its meaning."""
    return re.sub(r"(?<!\d) | (?!\d)|-(?=[^\W\d])", "", _loosely(name))
