"""Turns a table's categories into the codes that the source of imported trees gave them."""

import hashlib
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# A label that is not text has several spellings in a request: 7, 07 and 7.0, True and true.
# These substitutions, on lower-case text, reduce them to one. Python and RE2 read them alike.
RESPELLINGS = [
    (r"^\s+|\s+$", ""),
    (r"[ t]00:00:00$", ""),
    (r"^(-?)0+(\d+(?:\.\d*)?)$", r"\1\2"),
    (r"^(-?\d+\.\d*?)0*$", r"\1"),
    (r"^(-?\d+)\.$", r"\1"),
]
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


class UnplacedLabels(NamedTuple):
    """The labels of a pandas category, which LightGBM stores without saying for which column.

    Attributes:
        labels: What the codes 0, 1, 2 and so on stand for.
        columns: The columns whose values in training could have been those codes.
        evidence: How much speaks for each of those columns. It is empty where nothing does.
    """

    labels: list[Any]
    columns: list[int]
    evidence: Sequence[int] = ()


def holds_numbers(column: pd.Series) -> bool:
    """Return whether a column is plain numbers or empty, and neither categories nor text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return (
        pd.api.types.is_numeric_dtype(column)
        or bool(column.isna().all())
        or pd.api.types.infer_dtype(column.dropna()) in _NUMBERS
    )


def is_numeral(label: Any) -> bool:
    """Return whether a label is a number or a boolean, or spells one."""
    try:
        float(label)
    except (TypeError, ValueError):
        return label in ("True", "False")
    return True


def storable_label(label: Any) -> Any:
    """Return a label as JSON can hold it: intervals, dates and the like become text."""
    if isinstance(label, pd.Interval) and pd.api.types.is_number(label.left):
        label = pd.Interval(float(label.left), float(label.right), label.closed)
    if isinstance(label, np.number | np.bool_ | np.str_):
        return label.item()
    return label if isinstance(label, str | int | float) else str(label)


def codes_of_texts(labels: Sequence[Any]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the codes of the labels that are text, and of the others under `RESPELLINGS`."""
    exact = {label: code for code, label in enumerate(labels) if isinstance(label, str)}
    respelt = {
        _respelt(label): code
        for code, label in enumerate(labels)
        if not isinstance(label, str) or label.endswith(" 00:00:00")
    }
    return exact, respelt


def codes_by_label(column: pd.Series, labels: Sequence[Any]) -> np.ndarray:
    """Return each cell's position in `labels`, or NaN if it is missing or not among them."""
    if holds_numbers(column) and column.notna().any() and not any(map(is_numeral, labels)):
        raise ValueError(
            f"Column {column.name!r} holds numbers, and the trees were fitted on categories such "
            f"as {list(labels[:3])}. Pass the categories themselves, not their codes."
        )
    exact = {label: code for code, label in enumerate(labels)}
    positions, distinct = pd.factorize(column)
    values = list(map(storable_label, distinct))
    found = [exact.get(value, np.nan) for value in values]
    if np.isnan(found).any():
        # A file turns 7 into "7", and the reverse. Two different texts stay different.
        texts, of_others = codes_of_texts(labels)
        of_texts = {_respelt(text): code for text, code in sorted(texts.items())}
        for index in np.flatnonzero(np.isnan(found)):
            known = of_others if isinstance(values[index], str) else of_texts
            found[index] = known.get(_respelt(values[index]), np.nan)
    codes = np.array([*found, np.nan])[positions]
    if (unseen := np.count_nonzero(np.isnan(codes) & (positions >= 0))) > max(len(codes) / 2, 2):
        warnings.warn(
            f"{unseen / len(codes):.0%} of column {column.name!r} is not among the trees' "
            "categories, and counts as missing.",
            stacklevel=2,
        )
    return codes


def own_labels(column: pd.Series, fingerprint: str | None) -> list[Any] | None:
    """Return a column's own labels, or None for plain codes, where XGBoost could store none."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if fits_fingerprint(column.cat.categories, fingerprint):
            return list(map(storable_label, column.cat.categories))
    elif holds_numbers(column) and (fingerprint is None or column.isna().all()):
        return None
    raise ValueError(
        f"XGBoost did not store the names of the categories of {column.name!r} in full. Pass that "
        "column as a pandas category with the training column's categories, in the same order, or "
        "give those to `from_trees` as `categories`."
    )


def fingerprint_of(lengths: Sequence[int], spelling: bytes) -> str:
    """Identify a list of labels by their lengths and by their joined bytes."""
    return hashlib.sha256(repr(list(lengths)).encode() + spelling[: sum(lengths)]).hexdigest()


def fits_fingerprint(labels: Sequence[Any], fingerprint: str | None) -> bool:
    """Return whether these could be the labels of which XGBoost stored a part, or nothing."""
    texts = [str(label) for label in labels]
    spelling = "".join(texts).encode()
    # XGBoost measures a pandas label in characters, and an Arrow one in bytes.
    lengths = [len(text) for text in texts], [len(text.encode()) for text in texts]
    return fingerprint in (None, *(fingerprint_of(each, spelling) for each in lengths))


def likeliest_labels(
    unplaced: Sequence[UnplacedLabels], given: Mapping[int, Any] | None = None
) -> dict[int, list[Any]] | None:
    """Find the column of each of LightGBM's lists of labels, from the model alone.

    The lists keep the order of their columns. Of the readings that respect it, return the one with
    the most evidence, or None if two tie. A column in `given` can only take the labels given there.
    """
    given = given or {}
    outweighs_all = 1 + sum(max(each.evidence, default=0) for each in unplaced)
    # For each column of the latest list: the best total, and up to two readings that reach it.
    best: dict[int, tuple[int, list[dict[int, list[Any]]]]] = {-1: (0, [{}])}
    for labels, columns, evidence in unplaced:
        scores = dict(zip(columns, evidence or [0] * len(columns), strict=True))
        scores = {column: score for column, score in scores.items() if column not in given}
        scores |= {column: outweighs_all for column, own in given.items() if own == labels}
        extended = {}
        for column, score in scores.items():
            total, readings = _best_of([way for last, way in best.items() if last < column])
            if readings:
                extended[column] = total + score, [each | {column: labels} for each in readings]
        best = extended
    _, readings = _best_of(list(best.values()))
    return readings[0] if len(readings) == 1 else None


def placed_labels(unplaced: Sequence[UnplacedLabels], table: pd.DataFrame) -> dict[int, list[Any]]:
    """Find the column of each of LightGBM's lists of labels, with the help of a table.

    LightGBM gives them to the table's columns of categories in turn. A column of text can only
    have been one of those too. One of plain numbers is taken for one if no other reading fits.
    """
    may_be_numbers = [any(map(is_numeral, each.labels)) for each in unplaced]
    # For each count of lists that are placed so far, this holds up to two ways of placing them.
    ways: dict[int, list[dict[int, list[Any]]]] = {0: [{}]}
    for index, (_, column) in enumerate(table.items()):
        is_plain, is_empty = holds_numbers(column), column.isna().all()
        extended = {count: list(each) for count, each in ways.items()} if is_plain else {}
        for count in ways.keys() - {len(unplaced)}:
            labels, columns, _ = unplaced[count]
            if not is_plain or is_empty or (may_be_numbers[count] and index in columns):
                found = extended.setdefault(count + 1, [])
                for way in ways[count]:
                    way = way if is_empty and is_plain else way | {index: labels}
                    if way not in found and len(found) < 2:
                        found.append(way)
        ways = extended
    if len(complete := ways.get(len(unplaced), [])) == 1:
        return complete[0]
    given = [name for name, column in table.items() if not holds_numbers(column)]
    raise ValueError(
        f"LightGBM was fitted on {len(unplaced)} columns of pandas categories, with labels such as "
        f"{[each.labels[:3] for each in unplaced[:5]]}, and this table has categories or text in "
        f'{given}. Pass exactly those columns, with their labels, as `astype("category")`.'
    )


def _best_of(ways: list[tuple[int, list[Any]]]) -> tuple[int, list[Any]]:
    most = max((total for total, _ in ways), default=0)
    return most, [each for total, readings in ways if total == most for each in readings][:2]


def _respelt(label: Any) -> str:
    text = str(label).lower()
    for pattern, replacement in RESPELLINGS:
        text = re.sub(pattern, replacement, text, flags=re.ASCII)
    return text
