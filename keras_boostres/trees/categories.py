"""Turns a table's categories into the codes that the source of imported trees gave them."""

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


class UnplacedLabels(NamedTuple):
    """The labels of a pandas category, which LightGBM stores without saying for which column.

    Attributes:
        columns: Those whose values in training could have been the codes of these labels.
    """

    labels: list[Any]
    columns: list[int]


def holds_numbers(column: pd.Series) -> bool:
    """Return whether a column is plain numbers or empty, and neither categories nor text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return (
        pd.api.types.is_numeric_dtype(column)
        or bool(column.isna().all())
        or pd.api.types.infer_dtype(column.dropna()) in _NUMBERS
    )


def storable_label(label: Any) -> Any:
    """Return a label as JSON can hold it: intervals, dates and the like become text."""
    if isinstance(label, pd.Interval) and pd.api.types.is_number(label.left):
        label = pd.Interval(float(label.left), float(label.right), label.closed)
    if isinstance(label, np.number | np.bool_ | np.str_):
        return label.item()
    return label if isinstance(label, str | int | float) else str(label)


def codes_by_label(column: pd.Series, labels: Sequence[Any]) -> np.ndarray:
    """Return each cell's position in `labels`, or NaN if it is missing or not among them."""
    if holds_numbers(column) and column.notna().any() and not any(map(_is_numeral, labels)):
        raise ValueError(
            f"Column {column.name!r} holds numbers, and the trees were fitted on categories such "
            f"as {list(labels[:3])}. Pass the categories themselves, not their codes."
        )
    exact = {label: code for code, label in enumerate(labels)}
    # A file turns 7 into "7", and the reverse. Two different texts stay different.
    retyped = {(not isinstance(label, str), _as_text(label)): code for label, code in exact.items()}
    positions, values = pd.factorize(column)
    found = [
        exact.get(value, retyped.get((isinstance(value, str), _as_text(value)), np.nan))
        for value in map(storable_label, values)
    ]
    codes = np.array([*found, np.nan])[positions]
    if (unseen := np.count_nonzero(np.isnan(codes) & (positions >= 0))) > max(len(codes) / 2, 2):
        warnings.warn(
            f"{unseen / len(codes):.0%} of column {column.name!r} is not among the trees' "
            "categories, and counts as missing.",
            stacklevel=2,
        )
    return codes


def own_codes(column: pd.Series, fingerprint: str | None) -> np.ndarray:
    """Return the table's own codes, which XGBoost reads where it could not store the labels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if fingerprint is None or fingerprint in _fingerprints(column.cat.categories):
            return np.where(column.isna(), np.nan, column.cat.codes)
    elif holds_numbers(column) and (fingerprint is None or column.isna().all()):
        return column.to_numpy("float64", na_value=np.nan)
    raise ValueError(
        f"XGBoost did not store the names of the categories of {column.name!r} in full. Pass that "
        "column as a pandas category with the training column's categories, in the same order."
    )


def fingerprint_of(lengths: Sequence[int], spelling: bytes) -> str:
    """Identify a list of labels by their lengths and by their joined bytes."""
    return hashlib.sha256(repr(list(lengths)).encode() + spelling[: sum(lengths)]).hexdigest()


def placed_labels(unplaced: Sequence[UnplacedLabels], table: pd.DataFrame) -> dict[int, list[Any]]:
    """Find the column of each of LightGBM's lists of labels, which keep the columns' order.

    LightGBM gives them to the table's columns of categories in turn. A column of text can only
    have been one of those too. One of plain numbers is taken for one if no other reading fits.
    """
    may_be_numbers = [any(map(_is_numeral, each.labels)) for each in unplaced]
    # For each count of lists that are placed so far, up to two ways of placing them.
    ways: dict[int, list[dict[int, list[Any]]]] = {0: [{}]}
    for index, (_, column) in enumerate(table.items()):
        is_plain, is_empty = holds_numbers(column), column.isna().all()
        extended = {count: list(each) for count, each in ways.items()} if is_plain else {}
        for count in ways.keys() - {len(unplaced)}:
            labels, columns = unplaced[count]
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


def _fingerprints(labels: Sequence[Any]) -> list[str]:
    """XGBoost measures a pandas label in characters, and an Arrow one in bytes."""
    texts = [str(label) for label in labels]
    spelling = "".join(texts).encode()
    in_characters, in_bytes = [len(t) for t in texts], [len(t.encode()) for t in texts]
    return [fingerprint_of(in_characters, spelling), fingerprint_of(in_bytes, spelling)]


def _is_numeral(label: Any) -> bool:
    try:
        float(label)
    except (TypeError, ValueError):
        return label in ("True", "False")
    return True


def _as_text(value: Any) -> str:
    return str(value).strip().removesuffix(".0")
