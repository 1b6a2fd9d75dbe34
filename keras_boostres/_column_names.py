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
