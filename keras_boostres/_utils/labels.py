"""Finds columns by their labels."""

import collections
import re
import unicodedata
from collections.abc import Sequence

import pandas as pd


def has_labels(table: pd.DataFrame) -> bool:
    """0, 1, 2 and so on are what pandas calls columns that have no labels."""
    return not table.columns.equals(pd.RangeIndex(table.shape[1]))


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """For each wanted name: itself, or else the only other one of `names` that is spelt alike."""
    present, alike = set(names), collections.defaultdict(list)
    for name in present - set(wanted) if not present.issuperset(wanted) else ():
        alike[_loosely(name)].append(name)
    found = []
    for name in wanted:
        candidates = [name] if name in present else alike.pop(_loosely(name), [])
        if len(candidates) != 1:
            shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
            raise ValueError(f"The table has no column {name!r}. Its columns are: {shown}.")
        found += candidates
    return found


def find_column(name: str, names: Sequence[str]) -> str:
    return find_columns([name], names)[0]


def _loosely(name: str) -> str:
    """LightGBM writes a blank as an underscore, and R as a dot."""
    return re.sub(r"[\s_.]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
