"""The words that mean that a value is missing, as `fold` spells them, and garbled cells."""

import warnings
from collections.abc import Sequence

import numpy as np

from keras_boostres.tabular.columns.string_ops import CellError, NumpyOps

# As pandas, R, Excel and databases write it.
ALWAYS = ["", "n/a", "nan", "null", "<na>", "#n/a", "\\n", "?"]
# Each can also be a category: a plan of "None", or the country "NA".
UNLESS_A_CATEGORY = ["na", "none", "nat", "-", "--", "\u2013", "\u2014", "."]
AMONG_NUMBERS = [*ALWAYS, *UNLESS_A_CATEGORY, "n.a.", "-nan", "missing", "unknown"]
AMONG_NUMBERS += ["#div/0!", "#value!", "#ref!", "#num!", "#name?"]  # a spreadsheet's errors

MAX_PLACEHOLDERS = 5  # other words that a column of numbers, dates or times may hold


def are_words(strays: np.ndarray) -> bool:
    """Return whether cells that a column cannot read could be its placeholders."""
    has_digits = NumpyOps.matches(strays, r".*\d.*").any()
    return not has_digits and len(set(strays)) <= MAX_PLACEHOLDERS


def are_slips(stray_counts: np.ndarray, regular_rows: int) -> bool:
    """Return whether odd cells, given the rows of each, are too rare to be categories."""
    rows = stray_counts.sum()
    is_rare = rows <= max(2, regular_rows / 100) and 9 * rows < regular_rows
    return bool(is_rare and (stray_counts <= 2).all())


def warn_of_placeholders(name: str, kind: str, cells: Sequence[str]) -> None:
    if shown := sorted({cell.strip() for cell in cells} - {""}):
        warnings.warn(f"Column {name!r} holds {kind}, so {shown} count as missing.", stacklevel=2)


def stray_text(name: str, kind: str, cell: str) -> CellError:
    advice = "Correct such cells or leave them blank, or list the column as categorical."
    return CellError.of(name, cell, f"and otherwise looks like {kind}. {advice}")
