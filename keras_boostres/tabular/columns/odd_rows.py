"""Rows of a table that are no data: units under the header, totals, and separators alone."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow

from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.number_format import OTHER_MARK, NumberCells
from keras_boostres.tabular.columns.string_ops import CellError, NumpyOps, distinct_texts
from keras_boostres.trees.frames import Source, Table

_TOTAL = re.compile(
    r"(?<![^\W\d_])(?:(?:sub)?total(?:s|e|es|t)?|totaal|sum|somme|(?:gesamt|zwischen)?summe"
    r"|(?:ins)?gesamt|gesamtergebnis|overall|mean|average|avg|mittelwert)(?![^\W\d_])"
    r"|^(?:all|[合总][计計])$",
    re.IGNORECASE,
)
_MAX_LABEL_LENGTH = 40  # a longer cell is a sentence, and no label of a total
_TOLERANCE = 2e-3  # relative, since the terms of a total often had more digits than the file shows
_MIN_TERMS = 10  # so many numbers do not add up to another row's number by chance
_MAX_LABELLED_ROWS = 200  # only the first rows that are labelled as totals are examined
_HEAD_ROWS = 100  # a column that has no number in its first rows is not read further
_PLACES = ("line", "row")  # what `read_chunks` calls the index
_ROWS_AT_ONCE = 50_000  # this bounds the memory that the check of a long table takes


def holds_nothing(table: pd.DataFrame, words: list[str] = missing.IN_EMPTY_ROWS) -> np.ndarray:
    """Return which rows have one of these words for "missing" in every cell, or are filler."""
    is_empty = np.ones(len(table), bool)
    for _, values in table.items():
        if is_empty.any():
            is_empty[is_empty] = missing.is_one_of(values[is_empty], words)
    return is_empty | is_filler(table)


def is_filler(table: pd.DataFrame) -> np.ndarray:
    """Return which rows of a text file or workbook are separators alone, or a line of dashes."""
    found = np.full(len(table), table.shape[1] > 1 and (table.dtypes == "object").all())
    for _, values in table.items():
        if found.any():
            cells, indices = distinct_texts(values[found])
            is_blank = NumpyOps.matches(cells, r"\s*(?:[-=_*]{2,}\s*)?")[indices]
            found[found] = is_blank & values[found].notna().to_numpy()
    return found


def place(table: pd.DataFrame | pd.Series, position: int) -> str:
    """Return where a row is, such as "line 12" in a table that was read from a text file."""
    if table.index.name in _PLACES:
        return f"{table.index.name} {table.index[position]}"
    return f"row {position + 1}"


@contextlib.contextmanager
def errors_with_line_numbers(table: pd.DataFrame) -> Iterator[None]:
    """Add the line's number to the error with which a column refuses a cell of this table."""
    try:
        yield
    except CellError as error:
        if error.column in table:
            cells, indices = distinct_texts(table[error.column])
            if (found := (cells == error.cell)[indices]).any():
                raise ValueError(f"In {place(table, int(found.argmax()))}: {error}") from None
        raise


def checked_chunks(chunks: Iterable[Table]) -> Iterator[Table]:
    """Pass on a table's chunks, but refuse a row of units or of totals, by its line."""
    chunks = iter(chunks)
    if (previous := next(chunks, None)) is None:
        return
    numbers, totals = _numbers(previous), _Totals(previous.frame.shape[1])
    _refuse_units(previous.frame, numbers)
    totals.add(previous.frame, numbers)
    for chunk in chunks:  # each is passed on one step late, so that the last is checked first
        yield previous
        totals.add(chunk.frame, _numbers(chunk))
        previous = chunk
    totals.check()
    yield previous


def refuse_totals(table: Table) -> None:
    """Refuse a table in memory that has a row of totals."""
    rows, totals = len(table.frame), _Totals(table.frame.shape[1])
    if table.frame.index.name not in _PLACES:
        table = table._replace(frame=table.frame.set_axis(pd.RangeIndex(1, rows + 1, name="row")))
    for start in range(0, rows, _ROWS_AT_ONCE):
        chunk = table.rows(slice(start, start + _ROWS_AT_ONCE))
        totals.add(chunk.frame, _numbers(chunk))
    totals.check()


def _numbers(table: Table) -> np.ndarray:
    return np.column_stack([_numbers_in(values, table.source) for _, values in table.frame.items()])


def _numbers_in(values: pd.Series, source: Source) -> np.ndarray:
    """Return the cells that are numbers, in the column's likelier format, and NaN for the rest."""
    if pd.api.types.is_any_real_numeric_dtype(values):
        return values.to_numpy(float, na_value=np.nan)
    if values.dtype.kind in "bmM":
        return np.full(len(values), np.nan)
    # Plain numbers are read quickly, and a column of words is not read at all.
    if source.decimal_mark != ",":
        with contextlib.suppress(pyarrow.ArrowException):
            cells, indices = distinct_texts(values)
            return NumpyOps.numbers(np.where(cells == "", "nan", cells))[indices]
    first = NumberCells(values.iloc[:_HEAD_ROWS], source)
    if not (first.is_number.any() or first.is_typed.any()):
        return np.full(len(values), np.nan)
    column, numbers = NumberCells(values, source), np.empty(len(values))
    likely = column.file_mark or column.separator_mark or "."
    mark = max(likely, OTHER_MARK[likely], key=lambda each: column.proves(each).sum())
    numbers[column.is_typed] = column.typed
    numbers[~column.is_typed] = column.by_mark[mark][column.indices]
    return numbers


def _refuse_units(table: pd.DataFrame, numbers: np.ndarray) -> None:
    """Refuse a first row that has words of its own, and no number, above the columns of numbers."""
    is_numeric = (~np.isnan(numbers[1:])).sum(axis=0) > (len(table) - 1) / 2
    if not is_numeric.any() or not np.isnan(numbers[0, is_numeric]).all():
        return
    is_filled = ~missing.is_one_of(table.iloc[0].astype(object), missing.AMONG_NUMBERS)
    words = [
        str(table.iat[0, position])
        for position in np.flatnonzero(is_numeric & is_filled & ~is_filler(table[:1])[0])
        if not table.iloc[:, position].astype(str).duplicated(keep=False).iloc[0]
    ]
    if len(words) >= 2 or 0 < len(words) == is_filled.sum() < table.shape[1]:
        raise ValueError(
            f"In {place(table, 0)}, units or more names, such as {words[0]!r}, stand above the "
            "numbers. Delete that row."
        )


class _Candidate(NamedTuple):
    """A row that may be a total, with 0 for each cell that is no number."""

    place: str
    numbers: np.ndarray
    has_blank: bool


class _Totals:
    """Looks for rows that add up other rows. Arithmetic decides, since Total is also a name.

    A row that is labelled as a total may stand anywhere. One that is not must be first or last.
    """

    def __init__(self, width: int) -> None:
        # For each column of the unlabelled rows: the sum, the count and the count of non-zeros,
        # both so far and as they stood at the last labelled row.
        self.sums = self.sums_at_label = np.zeros((3, width))
        self.largest = np.zeros((2, width))  # each column's two largest sizes
        self.ends: list[_Candidate] = []  # the first and the last row that have a number
        # Each labelled row comes with the sums of the rows since the labelled one before it.
        self.labelled: list[tuple[_Candidate, np.ndarray]] = []

    def add(self, table: pd.DataFrame, numbers: np.ndarray) -> None:
        """Take in the next rows, with their cells as numbers."""
        is_number = np.isfinite(numbers)
        numbers, start = np.where(is_number, numbers, 0), 0

        def candidate(row: int) -> _Candidate:
            has_blank = any(pd.isna(cell) is True or str(cell) == "" for cell in table.iloc[row])
            return _Candidate(place(table, row), numbers[row].copy(), has_blank)

        labelled = np.flatnonzero(_is_labelled(table, is_number))
        for row in [*labelled[: _MAX_LABELLED_ROWS - len(self.labelled)], len(table)]:
            above = [numbers[start:row], is_number[start:row], numbers[start:row] != 0]
            self.sums = self.sums + np.array([each.sum(axis=0) for each in above])
            if row < len(table):
                self.labelled.append((candidate(row), self.sums - self.sums_at_label))
                self.sums_at_label, start = self.sums, row + 1

        self.largest = np.partition(np.r_[self.largest, abs(numbers)], -2, axis=0)[-2:]
        if len(rows := np.flatnonzero(is_number.any(axis=1))):
            self.ends = [self.ends[0] if self.ends else candidate(rows[0]), candidate(rows[-1])]

    def check(self) -> None:
        """Refuse the table, once all its rows have been added, if one of them is a total."""
        found = [
            row
            for row, sums in self.labelled
            if self._is_total(row.numbers, sums) or self._is_total(row.numbers, self.sums)
        ]
        # Of the many rows of a firm called Total, a few would add up by chance.
        if len(found) < len(self.labelled) / 2:
            found = []
        if found := found or list(filter(self._is_grand_total, self.ends)):
            raise ValueError(
                f"In {found[0].place}, the numbers are totals or averages of other rows. Delete "
                "such rows."
            )

    def _is_total(self, row: np.ndarray, sums: np.ndarray) -> bool:
        """Return whether a labelled row holds these totals, or their averages."""
        total, count, nonzero = sums
        is_total = _is_close(row, total) & (nonzero >= 2)
        is_mean = np.isclose(row, total / np.maximum(count, 1), _TOLERANCE, 0.005) & (row != 0)
        matches, filled = np.count_nonzero(is_total | is_mean), np.count_nonzero(row)
        if is_total.any():
            return bool(matches > filled / 2 or nonzero[is_total].max() >= _MIN_TERMS)
        # A whole number, or the one value of a column, is often a mean by chance.
        is_unlikely = (row % 1 != 0) & (abs(row) < self.largest[1]) & (count >= 3)
        return bool(matches == filled and is_unlikely.any())

    def _is_grand_total(self, row: _Candidate) -> bool:
        """Return whether a row without a label holds the totals of all the other rows."""
        total = self.sums[0] + sum(each.numbers for each, _ in self.labelled)
        is_total = _is_close(row.numbers, total - row.numbers)
        # The last of 1, 2, 4, 8 and so on is about the sum of the others too.
        is_total &= abs(row.numbers) > 2 * self.largest[0]
        terms = (self.sums[2] - 1)[is_total].sum()
        return bool(terms >= (_MIN_TERMS / 2 if row.has_blank else _MIN_TERMS))


def _is_labelled(table: pd.DataFrame, is_number: np.ndarray) -> np.ndarray:
    """Return which rows have some number, and a short cell with a word such as Total."""
    found = np.zeros(len(table), bool)
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O" and (is_text := ~is_number[:, position]).any():
            cells, indices = distinct_texts(table.iloc[is_text, position])
            is_label = np.array([_is_label_of_total(cell) for cell in cells])
            found[is_text] |= is_label[indices]
    return found & is_number.any(axis=1)


def _is_label_of_total(cell: str) -> bool:
    return len(cell) <= _MAX_LABEL_LENGTH and _TOTAL.search(cell) is not None


def _is_close(row: np.ndarray, total: np.ndarray) -> np.ndarray:
    return np.isclose(row, total, _TOLERANCE, 0) & (row != 0)
