"""How a column writes its numbers."""

import dataclasses
import warnings
from typing import Self

import numpy as np
import pandas as pd
from pandas.api import types

from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.number_cells import (
    CURRENCY,
    OTHER_MARK,
    NumberCells,
    whole_numbers,
)
from keras_boostres.tabular.columns.texts import InArrays

_CODE = r"\pL+[-. ]?\d[\w.-]*|\d[\d.]*[- ]?\pL[\w.]*|\d+(?:[-/]\w+)+"
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: np.inf for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_AMBIGUOUS = (
    "whose mark could be a decimal mark or a thousands separator. Write plain numbers, such as "
    "1234.5."
)
_FEW_VALUES = 10  # so few lose nothing as categories


@dataclasses.dataclass(kw_only=True)
class NumberFormat:
    """A cell with one possible meaning has it in any format. The format settles the others.

    Attributes:
        decimal_mark: "." or ",", or None if all numbers were whole and plain.
        groups_digits: Whether the other mark separates thousands.
        unit: The unit or currency sign that a number may carry.
        placeholders: The column's own words for a missing value.
    """

    decimal_mark: str | None = "."
    groups_digits: bool = False
    unit: str = ""
    placeholders: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, values: pd.Series) -> Self | None:
        """The format, or None if the values are not numbers."""
        if isinstance(values.dtype, pd.CategoricalDtype) or types.is_datetime64_any_dtype(values):
            return None
        if types.infer_dtype(values) == "boolean":
            return None
        if types.is_timedelta64_dtype(values):
            return cls()
        if types.is_numeric_dtype(values):
            return cls(decimal_mark="." if (cls().read(values) % 1 > 0).any() else None)
        cells = NumberCells(values)
        unit = _unit_of(cells)
        is_number = cells.is_number & np.isin(cells.units, ["", unit])
        is_blank = (
            ~is_number & (cells.counts > 0) & ~np.isinf(InArrays.look_up(cells.texts, _WORDS, 0))
        )
        is_stray = is_blank & ~np.isin(cells.texts, missing.AMONG_NUMBERS)
        if not _are_measurements(cells, is_number, is_stray):
            return None
        placeholders = sorted(set(cells.texts[is_stray]))
        missing.warn_of_placeholders(cells.name, "numbers", cells.raw[is_blank].tolist())
        mark = _decimal_mark_of(cells, unit)
        has_marks = cells.holds(".,").any() or (cells.typed % 1 > 0).any()
        groups = cells.holds(OTHER_MARK[mark]) & ~cells.proves(OTHER_MARK[mark])
        return cls(
            decimal_mark=mark if has_marks else None,
            groups_digits=bool(groups.any()),
            unit=unit,
            placeholders=placeholders,
        )

    def read(self, values: pd.Series) -> np.ndarray:
        """float64 numbers, with NaN for missing."""
        if types.is_timedelta64_dtype(values):
            read = values.dt.total_seconds().to_numpy("float64", na_value=np.nan)
        elif types.is_numeric_dtype(values):
            read = values.to_numpy("float64", na_value=np.nan)
        elif (whole := whole_numbers(values)) is not None:
            read = whole
        else:
            cells, read = NumberCells(values), np.empty(len(values))
            read[cells.is_typed], read[~cells.is_typed] = (
                cells.typed,
                self._read(cells)[cells.indices],
            )
        if np.isinf(read).any():
            raise ValueError(f"Column {values.name!r} holds an infinite value. Make it missing.")
        return read

    def _read(self, cells: NumberCells) -> np.ndarray:
        mark = self.decimal_mark or "."
        other = OTHER_MARK[mark]
        read = np.where(cells.proves(other), cells.by_mark[other], cells.by_mark[mark])
        if cells.is_ambiguous.any():
            is_open = cells.is_ambiguous & (cells.holds(other) | (self.decimal_mark is None))
            is_open &= not self.groups_digits
            if cells.file_mark:
                read = np.where(is_open, cells.by_mark[cells.file_mark], read)
            # A cell that contradicts the reading of the doubtful ones shows it to be unsafe.
            is_unsafe = is_open & (not cells.file_mark)
            for each in OTHER_MARK:
                if cells.proves(each).any():
                    is_unsafe |= cells.is_ambiguous & (read != cells.by_mark[each])
            InArrays.refuse(is_unsafe, cells.raw, cells.name, _AMBIGUOUS)

        is_missing = np.isin(cells.texts, [*missing.AMONG_NUMBERS, *self.placeholders])
        read = np.where(cells.is_number, read, InArrays.look_up(cells.texts, _WORDS, np.nan))
        InArrays.refuse(
            np.isnan(read) & ~is_missing, cells.raw, cells.name, "and must hold numbers."
        )
        has_other_unit = ~np.isin(cells.units, ["", self.unit]) & ~is_missing
        unit = f"the unit {self.unit!r}" if self.unit else "no unit"
        reason = f"and its numbers had {unit} in training."
        InArrays.refuse(has_other_unit, cells.raw, cells.name, reason)
        return np.where(is_missing, np.nan, read)


def _unit_of(cells: NumberCells) -> str:
    """A currency may be left off some numbers. Any other unit must be on all: 5k is not 5."""
    is_amount = cells.is_number & (cells.by_mark["."] != 0)
    units = np.unique(cells.units[is_amount])
    currencies = units[InArrays.matches(units, CURRENCY)]
    if len(currencies) > 1:
        raise ValueError(
            f"Column {cells.name!r} mixes the currencies {currencies.tolist()}. Convert them to "
            "one, or list the column as categorical."
        )
    if len(currencies):
        return currencies[0]
    is_unit = len(units) == 1 and (units[0] == "%" or is_amount.sum() > _FEW_VALUES)
    return units[0] if is_unit else ""


def _are_measurements(cells: NumberCells, is_number: np.ndarray, is_stray: np.ndarray) -> bool:
    """Rather than codes, or words with some numbers among them. Raises if they are neither."""
    distinct = is_number.sum() + len(np.unique(cells.typed[~np.isnan(cells.typed)]))
    rows = cells.counts[is_number].sum() + np.count_nonzero(~np.isnan(cells.typed))
    if not distinct or _are_padded(cells.texts[is_number], cells.counts[is_number]):
        return False
    if not is_stray.any():
        return True
    strays = cells.texts[is_stray]
    are_words = not InArrays.matches(strays, r".*\d.*").any()
    if are_words and len(set(strays)) <= missing.MAX_PLACEHOLDERS:
        return distinct > _FEW_VALUES
    stray_rows, example = cells.counts[is_stray].sum(), cells.raw[is_stray][0]
    if distinct <= 2 * _FEW_VALUES or stray_rows > rows:
        return False
    is_code = InArrays.matches(strays, _CODE)
    is_typo = len(strays) == 1 and stray_rows == 1 and distinct > rows / 2
    if rows > 19 * stray_rows and (is_typo or not is_code.any()):
        raise missing.stray_text(cells.name, "numbers", example)
    warnings.warn(
        f"Column {cells.name!r} is mostly digits, but holds {example!r}, so it is read as "
        "categories.",
        stacklevel=2,
    )
    return False


def _are_padded(texts: np.ndarray, counts: np.ndarray) -> bool:
    """01234 is a code; a stray 05 among other numbers is not."""
    is_padded = InArrays.matches(texts, r"0\d+")
    if not is_padded.any() or not InArrays.matches(texts, r"\d+").all():
        return False
    return len(set(map(len, texts))) == 1 or counts[is_padded].sum() > counts.sum() / 4


def _decimal_mark_of(cells: NumberCells, unit: str) -> str:
    proven = [mark for mark in OTHER_MARK if cells.proves(mark).any()]
    if len(proven) == 1:
        return proven[0]
    if not cells.is_ambiguous.any():
        return "."
    marks = [mark for mark in OTHER_MARK if (cells.is_ambiguous & cells.holds(mark)).any()]
    if not proven and len(marks) == 1:
        # Among decimals, whole numbers would come with tenths and hundredths.
        if (
            cells.is_ambiguous.sum() >= _FEW_VALUES
            and (cells.is_number & ~cells.is_ambiguous).sum() > 2
        ):
            return OTHER_MARK[marks[0]]
        if marks == ["."] or unit in ("$", "£"):
            return "."
        if cells.file_mark:
            return cells.file_mark
    raise ValueError(
        f"Column {cells.name!r} holds {cells.raw[cells.is_ambiguous][0]!r}, {_AMBIGUOUS}"
    )
