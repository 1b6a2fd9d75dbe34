"""Any table as a pandas DataFrame."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from keras_boostres._checks import check_integer
from keras_boostres._column_names import find_column, find_columns
from keras_boostres.data.long_integers import from_arrow, with_exact_integers
from keras_boostres.tabular.columns.encoder import check_width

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


def aligned(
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
