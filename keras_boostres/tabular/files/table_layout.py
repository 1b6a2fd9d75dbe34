"""Where the table is in a file as people save it: its separator, its header and its columns.

The sniffers of `csv`, pandas and DuckDB do not serve here. They take decimal commas for separators,
and DuckDB's answers a line that is cut off or too long by choosing another layout.
"""

import csv
import dataclasses
import re
import statistics
import warnings
from typing import Any, NamedTuple

_SEPARATORS = ",;\t|"
_MIN_RAGGED_LINES = 3  # so many short lines are a habit of the file's writer, and no damage
# A number whose last mark, the second group, cannot be a separator of thousands.
_DECIMAL = re.compile(
    r"[-+(]*\W? ?(?:\d{1,3}(?:([.,])\d{3})+(?!\1)|0(?=[.,])|\d+(?![.,]\d{3}\b))([.,])\d+ ?\W?\)?"
)


class Record(NamedTuple):
    """A row of a file, with the number of the line on which it starts."""

    number: int
    cells: list[Any]
    has_line_end: bool = True


@dataclasses.dataclass
class Layout:
    """The table's columns, and where its rows start.

    Attributes:
        names: The columns' names.
        header: The header's cells as they are written, or None if the file has no header.
        rows_above: How many records are titles, or the header.
        is_ragged: Whether the file has shown that it leaves off the empty cells at a line's end.
    """

    names: list[str]
    rows_above: int
    header: list[Any] | None
    is_ragged: bool = False

    def cells_of(self, record: Record) -> list[Any]:
        """Return one cell for each column."""
        (number, cells, _), width = record, len(self.names)
        if cells == self.header and width > 1:
            raise csv.Error(f"line {number} repeats the header. Delete that line.")
        if len(cells) == width:
            return cells
        if count_filled(cells[width:]):
            raise csv.Error(f"line {number} has more cells than the table's {width} columns.")
        return cells[:width] + [""] * (width - len(cells))

    def check_short_lines(self, records: list[Record]) -> None:
        """Refuse a line that may have been cut off, perhaps in the middle of a number."""
        width = len(self.names)
        short = [each for each in records if len(each.cells) < width and count_filled(each.cells)]
        if not short:
            return
        # Short lines at the very end may be footnotes, so only those above a full one count.
        last_full = max((each.number for each in records if len(each.cells) >= width), default=0)
        self.is_ragged |= sum(each.number < last_full for each in short) >= _MIN_RAGGED_LINES
        if not (self.is_ragged and short[-1].has_line_end):
            line = short[-1 if self.is_ragged else 0]
            raise csv.Error(
                f"line {line.number} has {len(line.cells)} of the table's {width} cells, and may "
                "be cut off. Delete that line, or add the separators of its empty cells."
            )
        warnings.warn(
            f"Line {short[0].number} has fewer cells than the table's {width} columns, so its "
            f"last ones count as missing. Such lines: {len(short)}.",
            stacklevel=2,
        )


def find_separator(lines: list[str]) -> str:
    """Return the separator that gives the most lines one number of cells, or fits a header."""

    def rank(separator: str) -> tuple[bool, int, bool, int]:
        widths = [len(row) for row in _split(lines, separator)] or [1]
        width = max(statistics.multimode(widths))
        # Lines may leave off their last cells, and then have fewer than the header.
        header = next((each for each in widths if each > 1), 0)
        fitting = max(widths.count(width), sum(1 < each <= header for each in widths))
        # If semicolons or tabs fit a file as well as commas do, the commas are decimal marks.
        return width > 1, fitting, separator in ";\t", width

    _refuse_padding(_split(lines, ","))
    return max(_SEPARATORS, key=rank)


def find_decimal_mark(lines: list[str], separator: str) -> str | None:
    """Return the decimal mark of the numbers that leave no doubt, if they all have one mark."""
    cells = (cell.strip() for row in _split(lines, separator) for cell in row)
    marks = {found[2] for cell in cells if (found := _DECIMAL.fullmatch(cell))}
    return marks.pop() if len(marks) == 1 else None


def _split(lines: list[str], separator: str) -> list[list[str]]:
    return list(filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True)))


def _refuse_padding(rows: list[list[str]]) -> None:
    """Refuse a file of another separator whose lines a spreadsheet has filled up with commas."""
    if len(set(map(len, rows))) != 1 or len(rows[0]) == 1:
        return
    texts = [",".join(row) for row in rows]
    for index, row in enumerate(rows[:-1]):
        if count_filled(row[1:]):
            return
        for separator in _SEPARATORS[1:]:
            count = row[0].count(separator)
            below = [text.count(separator) for text in texts[index + 1 :] if text.strip(",")]
            if count and below and min(below) >= count:
                raise csv.Error(
                    f"its cells are separated by {separator!r}, but its lines have been filled up "
                    "with commas. Delete the commas at the ends of the lines."
                )


def find_layout(head: list[Record], header: bool) -> Layout:
    """Return the layout that a file's first records show, given whether it has a header."""
    rows = [record.cells for record in head]
    width = max(statistics.multimode(map(len, rows)))
    if not header:  # a half-empty row is data, so only a line without separators is a title
        first = next(index for index, row in enumerate(rows) if len(row) > 1 or width == 1)
        return Layout(_column_names([""] * width), first, None)

    # A spreadsheet pads a title with separators; a header has most of its cells filled.
    used = max(_filled_width(row) for row in rows if len(row) == width)
    first = next((i for i, row in enumerate(rows) if _is_header(row, rows[i + 1 :], used)), 0)
    cells, below = rows[first], [row for row in rows[first + 1 :] if count_filled(row)]
    names = [str(cell).strip() for cell in cells]
    if _has_row_names(names, below):
        names.insert(0, "")
    used = max(map(_filled_width, [names, *below]))
    return Layout(_column_names(names[:used]), first + 1, cells)


def count_filled(cells: list[Any]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(str(cell).strip()) for cell in cells)


def _filled_width(cells: list[Any]) -> int:
    """Count the cells up to the last one that is not blank."""
    return max((index for index, cell in enumerate(cells, 1) if str(cell).strip()), default=0)


def _is_header(row: list[Any], below: list[list[Any]], used: int) -> bool:
    filled = count_filled(row)
    if filled == 1 and used == _filled_width(row) == 2:
        return True  # one name, beside the unnamed row labels that pandas and R write
    return filled > used / 2 and (len(row) >= used or _has_row_names(row, below))


def _has_row_names(names: list[str], below: list[list[Any]]) -> bool:
    """Return whether the rows start with numbers that have no header, as R's write.table's do."""
    if not below or any(len(row) != len(names) + 1 for row in below):
        return False
    labels = {str(row[0]) for row in below}
    is_numbering = len(labels) == len(below) and all(map(str.isdecimal, labels))
    return is_numbering and all(str(row[-1]).strip() for row in below)


def _column_names(cells: list[str]) -> list[str]:
    """Return a header's cells as names, with column_1 and the like for the blank ones."""
    names = [cell or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise csv.Error(
            f"its first row repeats {sorted(repeated)}. Rename those columns, or say that there is "
            "no header."
        )
    return names
