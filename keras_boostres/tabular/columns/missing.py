"""The words that stand for a missing value, and how to tell them from mistyped cells.

The words are spelt as `NumpyOps.fold` leaves them. A *stray* is a cell that a column of numbers,
dates or times cannot read, and that is none of these words.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns.string_ops import CellError, NumpyOps, distinct_texts

# These are what pandas, R, Excel and databases write.
ALWAYS = ["", "n/a", "nan", "null", "<na>", "#n/a", "\\n", "?"]
IN_EMPTY_ROWS = [*ALWAYS, "na"]  # a row or a column of nothing else holds no data
# Each of these can also be a category: a plan of "None", or the country "NA".
UNLESS_A_CATEGORY = ["na", "none", "nat", "-", "--", "\u2013", "\u2014", "."]
AMONG_NUMBERS = [*ALWAYS, *UNLESS_A_CATEGORY, "n.a.", "-nan", "missing", "unknown"]
AMONG_NUMBERS += ["#div/0!", "#value!", "#ref!", "#num!", "#name?"]  # a spreadsheet's errors

# A column may have this many words of its own for a missing value, such as "pending". More
# suggest that it holds categories.
_MAX_PLACEHOLDERS = 5
# A typing error is seldom made more often than this, whereas a category recurs.
_MAX_ROWS_PER_TYPO = 2
_MAX_TYPO_SHARE = 0.01  # of the rows, in a column that is long enough to have more than two
# With this many readable rows for each stray one, a column is plainly of the readable kind.
CLEAR_MAJORITY = 9


def is_one_of(values: pd.Series, words: list[str]) -> np.ndarray:
    """Return which cells are one of the folded `words`, in which "" stands for a null."""
    cells, indices = distinct_texts(values)
    wanted = set(words)
    return np.array([text in wanted for text in NumpyOps.fold(cells)])[indices]


def are_placeholders(strays: np.ndarray) -> bool:
    """Return whether a column's strays could be its own words for a missing value."""
    return len(set(strays)) <= _MAX_PLACEHOLDERS and not NumpyOps.matches(strays, r".*\d.*").any()


def are_typos(stray_counts: np.ndarray, readable_rows: int) -> bool:
    """Return whether strays, given how many rows have each, are too rare to be categories."""
    rows = stray_counts.sum()
    is_rare = rows <= max(_MAX_ROWS_PER_TYPO, _MAX_TYPO_SHARE * readable_rows)
    is_outnumbered = CLEAR_MAJORITY * rows < readable_rows
    return bool(is_rare and is_outnumbered and (stray_counts <= _MAX_ROWS_PER_TYPO).all())


def warn_of_placeholders(name: str, kind: str, cells: Sequence[str]) -> None:
    """Name the cells that count as missing in a column of `kind`, such as "dates"."""
    if shown := sorted({cell.strip() for cell in cells} - {""}):
        warnings.warn(f"Column {name!r} holds {kind}, so {shown} count as missing.", stacklevel=2)


def stray_error(name: str, kind: str, cell: str) -> CellError:
    """Return the error for a stray in a column that otherwise holds `kind`, such as "dates"."""
    advice = "Correct such cells or leave them blank, or list the column as categorical."
    return CellError(name, cell, f"and otherwise looks like {kind}. {advice}")
