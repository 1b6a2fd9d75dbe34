"""Where the table is in a file as people save it."""

import csv
import dataclasses
import statistics
from typing import Any

Record = tuple[int, list[Any]]  # a line's number, and its cells

_SEPARATORS = ",;\t|"


@dataclasses.dataclass
class Layout:
    names: list[str]
    rows_above: int  # titles, and the header
    header: list[Any] | None

    def cells_of(self, record: Record) -> list[Any]:
        """One cell a column."""
        (number, cells), width = record, len(self.names)
        if cells == self.header and width > 1:
            raise csv.Error(f"line {number} repeats the header. Delete that line.")
        if len(cells) == width:
            return cells
        if count_filled(cells[width:]):
            raise csv.Error(f"line {number} has more cells than the table's {width} columns.")
        return cells[:width] + [""] * (width - len(cells))


def find_separator(lines: list[str]) -> str:
    def fit(separator: str) -> tuple[bool, int, bool, int]:
        rows = list(filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        widths = [len(row) for row in rows] or [1]
        width = max(statistics.multimode(widths))
        # Commas in every line of a file that semicolons fit as well are decimal marks.
        return width > 1, widths.count(width), separator in ";\t", width

    return max(_SEPARATORS, key=fit)


def find_layout(head: list[Record], header: bool) -> Layout:
    rows = [cells for _, cells in head]
    width = max(statistics.multimode(map(len, rows)))
    if not header:  # a half-empty row is data, so only a line without separators is a title
        first = next(index for index, row in enumerate(rows) if len(row) > 1 or width == 1)
        return Layout(_numbered([""] * width), first, None)

    # A spreadsheet pads a title with separators; a header has most of its cells filled.
    used = max(_without_blank_end(row) for row in rows if len(row) == width)
    first = next((i for i, row in enumerate(rows) if _is_header(row, rows[i + 1 :], used)), 0)
    cells, below = rows[first], [row for row in rows[first + 1 :] if count_filled(row)]
    names = [str(cell).strip() for cell in cells]
    if _has_row_names(names, below):
        names.insert(0, "")
    used = max(map(_without_blank_end, [names, *below]))
    return Layout(_numbered(names[:used]), first + 1, cells)


def count_filled(cells: list[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _without_blank_end(cells: list[Any]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if str(cell).strip()), default=0)


def _is_header(row: list[Any], below: list[list[Any]], used: int) -> bool:
    filled = count_filled(row)
    if filled == 1 and used == _without_blank_end(row) == 2:
        return True  # one name, beside the unnamed row labels that pandas and R write
    return filled > used / 2 and (len(row) >= used or _has_row_names(row, below))


def _has_row_names(names: list[str], below: list[list[Any]]) -> bool:
    """R's write.table numbers its rows, and gives that column no cell in the header."""
    if not below or any(len(row) != len(names) + 1 for row in below):
        return False
    labels = {str(row[0]) for row in below}
    is_numbering = len(labels) == len(below) and all(map(str.isdecimal, labels))
    return is_numbering and all(str(row[-1]).strip() for row in below)


def _numbered(cells: list[str]) -> list[str]:
    names = [cell or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise csv.Error(
            f"its first row repeats {sorted(repeated)}. Rename those columns, or say that there is "
            "no header."
        )
    return names
