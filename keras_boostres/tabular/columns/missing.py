"""The words that mean that a value is missing, as `fold` spells them."""

import warnings
from collections.abc import Sequence

# As pandas, R, Excel and databases write it.
ALWAYS = ["", "n/a", "nan", "null", "<na>", "#n/a", "\\n", "?"]
# Each can also be a category: a plan of "None", or the country "NA".
UNLESS_A_CATEGORY = ["na", "none", "nat", "-", "--", "\u2013", "\u2014", "."]
AMONG_NUMBERS = [*ALWAYS, *UNLESS_A_CATEGORY, "n.a.", "-nan", "missing", "unknown"]
AMONG_NUMBERS += ["#div/0!", "#value!", "#ref!", "#num!", "#name?"]  # a spreadsheet's errors

MAX_PLACEHOLDERS = 5  # other words that a column of numbers or dates may hold


def warn_of_placeholders(name: str, kind: str, cells: Sequence[str]) -> None:
    if shown := sorted({cell.strip() for cell in cells} - {""}):
        warnings.warn(f"Column {name!r} holds {kind}, so {shown} count as missing.", stacklevel=2)


def stray_text(name: str, kind: str, cell: str) -> ValueError:
    return ValueError(
        f"Column {name!r} looks like {kind}, but holds {cell!r}. Correct such cells or leave them "
        "blank, or list the column as categorical."
    )
