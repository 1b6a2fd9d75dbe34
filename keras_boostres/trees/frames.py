"""Any table as a pandas DataFrame, and its columns by name or by position."""

import collections
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from keras_boostres._checks import MAX_DENSE_CELLS, check_integer

MAX_COLUMNS = 2000  # a wider table would take hours to fit
_FIRST_INEXACT = 2.0**53  # from here on, a float64 cannot hold every integer
_MAX_NAMES_SHOWN = 30


class Source(NamedTuple):
    """What is known of a table beyond its cells, and bears on how they are read.

    Attributes:
        separator: The separator of the text file that it came from.
        decimal_mark: The mark that such a file's numbers show, if they agree on one.
        has_restored_integers: Whether it holds long integers that pandas would have rounded.
        is_sparse: Whether it was a sparse matrix, whose absent cells have become 0.
    """

    separator: str | None = None
    decimal_mark: str | None = None
    has_restored_integers: bool = False
    is_sparse: bool = False


IN_MEMORY = Source()


class Percentage(float):
    """A workbook's cell that shows a percentage. It holds the fraction: 0.5 for 50%."""


class Table(NamedTuple):
    """A table in the one form that the estimators read.

    Attributes:
        frame: The cells. Columns that have no names are called x0, x1 and so on.
        labels: The columns' labels of any type, as text. They are None for an array.
        has_names: Whether some label is a string.
        source: What else is known of the cells.
    """

    frame: pd.DataFrame
    labels: list[str] | None
    has_names: bool
    source: Source = IN_MEMORY

    @classmethod
    def joined(cls, chunks: Sequence[Self]) -> Self:
        """Return the chunks of one table as a whole."""
        is_restored = any(chunk.source.has_restored_integers for chunk in chunks)
        source = chunks[0].source._replace(has_restored_integers=is_restored)
        return chunks[0]._replace(frame=pd.concat([chunk.frame for chunk in chunks]), source=source)

    def rows(self, selection: Any) -> Self:
        """Return the rows that a mask, a slice or an array of positions selects."""
        return self._replace(frame=self.frame.iloc[selection])

    def without(self, names: Sequence[str]) -> Self:
        """Return the table without the columns of these names."""
        is_kept = ~self.frame.columns.isin(names)
        labels = self.labels and list(itertools.compress(self.labels, is_kept))
        return self._replace(frame=self.frame.loc[:, is_kept], labels=labels)


def as_table(x: Any) -> Table:
    """Return a DataFrame, an Arrow or Polars table, records or an array as a `Table`."""
    if isinstance(x, Table) and not x.frame.empty:
        return x
    frame, is_labelled, source = _as_frame(x.frame if isinstance(x, Table) else x)
    if frame.empty:
        raise ValueError(f"The table is empty. Received shape: {frame.shape}.")
    columns = frame.columns.tolist()
    labels = list(map(str, columns)) if is_labelled else None
    if labels and len(set(labels)) < len(labels):
        index = pd.Index(labels)
        raise ValueError(f"Column names must differ. Repeated: {list(index[index.duplicated()])}.")
    has_names = any(isinstance(label, str) for label in columns)
    names = labels if has_names else [f"x{index}" for index in range(len(columns))]
    if names != columns:
        frame = frame.set_axis(names, axis=1)
    return Table(frame, labels, has_names, source)


def has_labels(table: pd.DataFrame) -> bool:
    """Return whether the labels are other than 0, 1, 2 and so on, which pandas gives by default."""
    return not table.columns.equals(pd.RangeIndex(table.shape[1]))


def from_arrow(table: Any) -> tuple[pd.DataFrame, Source]:
    """Return `table.to_pandas()`, with every digit of an Arrow or Polars table's integers."""
    frame = table.to_pandas()
    if not (isinstance(frame, pd.DataFrame) and hasattr(table, "__arrow_c_stream__")):
        return frame, IN_MEMORY
    return frame, _restore_integers(frame, lambda: table.to_pandas(integer_object_nulls=True))


def holds_python_integers(values: pd.Series) -> bool:
    """Return whether a column holds Python's integers, which may be of any length, and nulls."""
    return values.dtype == object and pd.api.types.infer_dtype(values.dropna()) == "integer"


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"The table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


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
    """Match a table's columns to training's by label.

    Args:
        table: The new table.
        names: The names under which the model knows its columns.
        labels: The labels of the training table.
        is_named: Whether those labels are the names, and not numbers or the like.

    Returns:
        A frame in which `find_columns` finds the names, or None if only positions can match.
    """
    if table.labels is None:
        return None
    if is_named and table.has_names:
        return table.frame
    for wanted in (labels, names):
        if wanted and set(wanted) <= set(table.labels):
            return table.frame.set_axis(table.labels, axis=1)[wanted].set_axis(names, axis=1)
    is_numbered = table.labels == list(map(str, range(len(table.labels))))  # as pandas does
    are_both_unnamed = not is_named and not table.has_names and not is_numbered
    if labels and are_both_unnamed and set(labels) & set(table.labels):
        find_columns(labels, table.labels)  # which names the one that is absent
    return None


def selected_columns(argument: str, selection: Any, table: Table) -> list[str]:
    """Return the names of the columns that `argument` gives by name, by position or as a mask."""
    if selection is None:
        return []
    names = table.frame.columns.tolist()
    chosen = [selection] if isinstance(selection, str | int) else list(selection)
    if chosen and all(isinstance(each, bool | np.bool_) for each in chosen):
        if len(chosen) != len(names):
            raise ValueError(
                f"A mask of columns needs {len(names)} entries. Received {len(chosen)}."
            )
        return list(itertools.compress(names, chosen))
    for position in (each for each in chosen if not isinstance(each, str)):
        check_integer(argument, position, -len(names), len(names) - 1)
    return [find_column(each, names) if isinstance(each, str) else names[each] for each in chosen]


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return, for each wanted name, itself or else the only other one of `names` spelt alike."""
    found = {name: name for name in set(wanted) & set(names)}
    for normalise in (_ignoring_case, _ignoring_word_breaks):
        if len(found) == len(set(wanted)):
            break
        alike = collections.defaultdict(list)
        for name in set(names) - set(found.values()):
            alike[normalise(name)].append(name)
        for name in wanted:
            if name not in found and len(candidates := alike.pop(normalise(name), [])) == 1:
                found[name] = candidates[0]
    if absent := [name for name in wanted if name not in found]:
        shown = ", ".join(names[:_MAX_NAMES_SHOWN]) + ", ..." * (len(names) > _MAX_NAMES_SHOWN)
        raise ValueError(f"The table has no column {absent[0]!r}. Its columns are: {shown}.")
    return [found[name] for name in wanted]


def find_column(name: str, names: Sequence[str]) -> str:
    """Do what `find_columns` does, for one name."""
    return find_columns([name], names)[0]


def words_of_name(name: str) -> list[str]:
    """Return the words of a column's name in lower case: "userId" and "user_id" have the same."""
    return re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())


def _as_frame(x: Any) -> tuple[pd.DataFrame, bool, Source]:
    """Return a DataFrame, whether its labels are the user's, and its source."""
    source, is_records = IN_MEMORY, isinstance(x, list) and x and isinstance(x[0], Mapping)
    if isinstance(x, pd.DataFrame):
        return x, True, source
    if hasattr(x, "to_pandas"):
        x, source = from_arrow(x)
    elif scipy.sparse.issparse(x):
        x, source = _dense(x), Source(is_sparse=True)
    elif is_records or isinstance(x, Mapping):
        as_objects, x = functools.partial(pd.DataFrame, x, dtype=object), pd.DataFrame(x)
        source = _restore_integers(x, as_objects)
    elif getattr(getattr(x, "dtype", None), "names", None):
        x = pd.DataFrame(x)
    if isinstance(x, pd.DataFrame):
        return x, True, source
    # NumPy would turn every cell of a list into text if one is.
    dtype = object if isinstance(x, list | tuple) else None
    cells = check_array(x, dtype=dtype, ensure_all_finite=False)
    check_width(cells.shape[1])
    frame = pd.DataFrame(cells).infer_objects()
    if cells.dtype == object:
        source = _restore_integers(frame, functools.partial(pd.DataFrame, cells))
    return frame, False, source


def _dense(matrix: Any) -> np.ndarray:
    check_width(matrix.shape[-1])
    if math.prod(matrix.shape) > MAX_DENSE_CELLS:
        raise ValueError(
            f"A sparse matrix is made dense, and may have {MAX_DENSE_CELLS:,} cells. "
            f"Received shape: {matrix.shape}."
        )
    return matrix.toarray()


def _restore_integers(frame: pd.DataFrame, as_objects: Callable[[], Any]) -> Source:
    """Put back, in place, the long integers that pandas has made floats because of a null.

    `as_objects` makes the same table with Python's objects in its cells.
    """
    floats = np.flatnonzero(frame.dtypes == "float64")
    long = floats[(abs(frame.iloc[:, floats].to_numpy()) >= _FIRST_INEXACT).any(axis=0)]
    if not len(long):
        return IN_MEMORY
    exact = as_objects()
    rounded = [position for position in long if holds_python_integers(exact.iloc[:, position])]
    for position in rounded:
        frame.isetitem(position, exact.iloc[:, position])
    return Source(has_restored_integers=bool(rounded))


def _ignoring_case(name: str) -> str:
    """Also make blanks, underscores and dots alike, as LightGBM and R rewrite a blank."""
    return re.sub(r"[\s_.]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _ignoring_word_breaks(name: str) -> str:
    """Run the words together, as in SeniorCitizen. Neither 1_1 nor t-1 loses its meaning."""
    return re.sub(r"(?<!\d) | (?!\d)|-(?=[^\W\d])", "", _ignoring_case(name))
