"""How a column writes its numbers: the decimal mark, the unit, and its words for "missing"."""

import dataclasses
import numbers
import re
import warnings
from typing import Self

import numpy as np
import pandas as pd
from pandas.api import types

from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.string_ops import (
    CellError,
    NumpyOps,
    distinct_texts,
    hide_names,
    is_among,
)
from keras_boostres.trees.frames import IN_MEMORY, Percentage, Source

_CURRENCY = r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|brl"
_UNIT = r"\p{Sc}|%|[\pL°][\pL\pM°/]*(?:m[23])?"
_DIGITS = r"[.,]?\d(?:[\d.,' ]*[\d.,])?(?:e[-+]?\d+)?"
_NUMBER = rf"([-+]?) ?({_CURRENCY})? ?([-+]?)({_DIGITS}) ?({_UNIT})?"
_NEGATIVES = [(r"^(\p{Sc}?) ?\((.*)\)$", r"-\1\2"), (r"^([\d.,]*\d)-$", r"-\1")]
_WITH_A_POINT = r"(?:[1-9]\d{0,2}(?:[,' ]\d{2,3})*[,' ]\d{3}|\d*)(?:\.\d*)?(?:e[-+]?\d+)?"
_SWAP_MARKS = [(r"\.", "_"), (",", "."), ("_", ",")]
_PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_THREE_DECIMALS = r"[-+]?[1-9]\d{0,2}\.\d{3}"  # 1.234, which is also 1234 written in German
_UNAMBIGUOUS = re.compile(f"(?!{_THREE_DECIMALS}$)(?:{_PLAIN})?", re.ASCII)  # or blank
OTHER_MARK = {".": ",", ",": "."}
# Codes that mix digits with letters, as diagnoses (V57) and part numbers do.
_CODE = r"\pL+[-. ]?\d[\w.-]*|\d[\d.]*[- ]?\pL[\w.]*|\d+(?:[-/]\w+)+"
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_AMBIGUOUS = (
    "whose mark could be a decimal mark or a thousands separator. Write plain numbers, such as "
    "1234.5."
)
_WRITTEN_WITH_A_POINT = ["$", "£"]  # their countries have no decimal comma
_FEW_VALUES = 10  # so few different numbers lose nothing if they are read as categories
_NUMBERS_PER_STRAY = 19  # with more, the cells that are no numbers are errors and not codes
_MIN_PADDED_SHARE = 0.25  # with more rows like 01234, the zeros are no accident
_FRACTIONS_QUANTILE = 0.9  # percentages pass 100% now and then, so not all must be within 1


class NumberCells:
    """A column's different cells, each read both with a decimal point and with a decimal comma.

    Attributes:
        raw: The different cells that are text. `indices` gives each row's, and `counts` their rows.
        texts: The same cells, folded. `digits` and `units` hold their parts.
        by_mark: For each decimal mark, the texts' numbers, or NaN where that mark makes no sense.
        is_number: Which texts are numbers under either mark.
        is_ambiguous: Which texts are two different numbers under the two marks.
        file_mark: The decimal mark that the numbers of the column's file show, if they agree.
        separator_mark: The decimal mark that the file's separator suggests.
        typed: The cells that are numbers already, as a workbook's are. `is_typed` marks their rows.
        is_percentage: Which of those a workbook shows as percentages.
    """

    def __init__(self, values: pd.Series, source: Source) -> None:
        self.name, self.file_mark = values.name, source.decimal_mark
        self.separator_mark = {";": ",", ",": "."}.get(source.separator or "")
        self.is_typed = np.zeros(len(values), bool)
        if values.dtype == object and types.infer_dtype(values) != "string":
            self.is_typed = np.array([isinstance(value, numbers.Number) for value in values])
        typed = values[self.is_typed]
        self.typed = typed.to_numpy(float, na_value=np.nan)
        self.is_percentage = np.array([isinstance(cell, Percentage) for cell in typed], bool)
        self.raw, self.indices = distinct_texts(values[~self.is_typed])
        self.counts = np.bincount(self.indices, minlength=len(self.raw))
        self.texts = NumpyOps.fold(self.raw)

        self.digits, self.units = self.texts.copy(), np.full(len(self.raw), "", object)
        is_plain = NumpyOps.matches(self.texts, _PLAIN)
        point = NumpyOps.numbers(np.where(is_plain, self.texts, "nan"))
        self.by_mark = {".": point.copy(), ",": point.copy()}
        # Most cells are plain, and only one such as 1.234 could mean anything else.
        others = ~is_plain | NumpyOps.matches(self.texts, _THREE_DECIMALS)
        self.by_mark[","][is_plain & ~NumpyOps.matches(self.texts, r"[^.]*")] = np.nan
        # Words, and codes such as A11, are quickly seen to be no numbers.
        is_word = NumpyOps.matches(self.texts, r"\D*|[a-z]{1,2}\d.*")
        if (others & ~is_word).any():
            self._read_formatted(np.flatnonzero(others))

        point, comma = self.by_mark.values()
        self.is_number = ~np.isnan(point) | ~np.isnan(comma)
        self.is_ambiguous = (point < comma) | (point > comma)

    def proves(self, mark: str) -> np.ndarray:
        """Return which texts are numbers only if `mark` is the decimal mark."""
        return self.is_number & np.isnan(self.by_mark[OTHER_MARK[mark]])

    def holds(self, marks: str) -> np.ndarray:
        """Return which texts are numbers that have one of these marks among their digits."""
        return self.is_number & NumpyOps.matches(self.digits, f".*[{marks}].*")

    def _read_formatted(self, indices: np.ndarray) -> None:
        """Read these texts, which may have a unit, separators of thousands, or parentheses."""
        texts = NumpyOps.rewrite(self.texts[indices], _NEGATIVES)
        found = NumpyOps.matches(texts, _NUMBER)
        indices, texts = indices[found], texts[found]
        parts = NumpyOps.rewrite(texts, [(f"^{_NUMBER}$", r"\1\3;\4;\2\5")])
        signs, digits, self.units[indices] = NumpyOps.split(parts, ";", 3)
        factors = NumpyOps.look_up(signs, {"": 1, "+": 1, "-": -1}, np.nan)
        self.digits[indices] = digits
        for mark, spelt in {".": digits, ",": NumpyOps.rewrite(digits, _SWAP_MARKS)}.items():
            plain = NumpyOps.rewrite(spelt, [("[,' ]", "")])
            plain = np.where(NumpyOps.matches(spelt, _WITH_A_POINT), plain, "nan")
            self.by_mark[mark][indices] = factors * NumpyOps.numbers(plain)


@dataclasses.dataclass(kw_only=True)
class NumberFormat:
    """How a column writes its numbers.

    A cell with one possible meaning has it in any format. The format settles the others.

    Attributes:
        decimal_mark: "." or ",", or None if all numbers were whole and plain.
        groups_digits: Whether the other mark separates thousands.
        follows_file: Whether the decimal mark that a file's other numbers show comes first.
        unit: The unit or currency sign that a number may carry.
        unit_size: What a number that carries it is multiplied by: 0.01 where training's
            percentages came from a workbook, which holds them as fractions.
        percentage_factor: What a workbook's percentage is multiplied by, or None to refuse it.
        placeholders: The column's own words for a missing value, or their hashes.
        takes_infinity: Whether an infinite value is read, as imported trees read it, or refused.
    """

    decimal_mark: str | None = "."
    groups_digits: bool = False
    follows_file: bool = False
    unit: str = ""
    unit_size: float = 1.0
    percentage_factor: float | None = 1.0
    placeholders: list[str] = dataclasses.field(default_factory=list)
    takes_infinity: bool = False

    @classmethod
    def infer(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        """Return the format, or None if the values are not numbers."""
        if isinstance(values.dtype, pd.CategoricalDtype) or types.is_datetime64_any_dtype(values):
            return None
        if types.infer_dtype(values) == "boolean":
            return None
        if types.is_timedelta64_dtype(values):
            return cls()
        if types.is_numeric_dtype(values):
            numbers = cls().read(values)
            return cls(
                decimal_mark="." if (np.floor(numbers) < numbers).any() else None,
                follows_file=True,
                percentage_factor=1.0 if _are_fractions(numbers) else None,
            )
        cells = NumberCells(values, source)
        if not (cells.is_number.any() or len(cells.typed)):
            return None
        unit, is_number = _infer_unit(cells)
        is_unread = (
            ~is_number & (cells.counts > 0) & ~np.isinf(NumpyOps.look_up(cells.texts, _WORDS, 0))
        )
        is_stray = is_unread & ~np.isin(cells.texts, missing.AMONG_NUMBERS)
        if not _are_measurements(cells, is_number, is_stray):
            return None
        missing.warn_of_placeholders(cells.name, "numbers", cells.raw[is_unread].tolist())
        mark = _infer_decimal_mark(cells, unit)
        has_marks = cells.holds(".,").any() or (np.floor(cells.typed) < cells.typed).any()
        groups = cells.holds(OTHER_MARK[mark]) & ~cells.proves(OTHER_MARK[mark])
        inferred = cls(
            decimal_mark=mark if has_marks else None,
            groups_digits=bool(groups.any()),
            follows_file=not has_marks or cells.file_mark in (None, mark),
            unit=unit,
            placeholders=hide_names(sorted(set(cells.texts[is_stray]))),
        )
        if unit == "%":
            inferred.percentage_factor = 100.0
        elif cells.is_percentage.any() and not unit:
            inferred.unit, inferred.unit_size = "%", 0.01
        elif unit or not _are_fractions(np.r_[cells.typed, cells.by_mark[mark]]):
            inferred.percentage_factor = None
        return inferred

    def read(self, values: pd.Series, source: Source = IN_MEMORY) -> np.ndarray:
        """Return float64 numbers, with NaN for missing."""
        if values.dtype.kind == "m":
            read = values.dt.total_seconds().to_numpy("float64", na_value=np.nan)
        elif values.dtype.kind != "O" and types.is_numeric_dtype(values):
            read = values.to_numpy("float64", na_value=np.nan)
        elif (plain := _read_plain(values)) is not None:
            read = plain
        else:
            cells, read = NumberCells(values, source), np.empty(len(values))
            read[cells.is_typed] = self._read_typed(cells)
            read[~cells.is_typed] = self._read_texts(cells)[cells.indices]
        if not self.takes_infinity and np.isinf(read).any():
            raise ValueError(f"Column {values.name!r} holds an infinite value. Make it missing.")
        return read

    def _read_typed(self, cells: NumberCells) -> np.ndarray:
        if self.percentage_factor is None:
            reason = "shown as a percentage, and its numbers were no percentages in training."
            NumpyOps.refuse(cells.is_percentage, cells.typed, cells.name, reason)
            return cells.typed
        return cells.typed * np.where(cells.is_percentage, self.percentage_factor, 1)

    def _read_texts(self, cells: NumberCells) -> np.ndarray:
        words = NumpyOps.look_up(cells.texts, _WORDS, np.nan)
        read = np.where(cells.is_number, self._resolve_marks(cells), words)
        is_missing = is_among(NumpyOps, cells.texts, [*missing.AMONG_NUMBERS, *self.placeholders])
        NumpyOps.refuse(
            np.isnan(read) & ~is_missing, cells.raw, cells.name, "and must hold numbers."
        )
        self._check_units(cells, (cells.units != "") & ~is_missing)
        return np.where(is_missing, np.nan, np.where(cells.units == "", 1, self.unit_size) * read)

    def _resolve_marks(self, cells: NumberCells) -> np.ndarray:
        """Return each cell's number, having decided what the mark in 1.234 or 1,234 means."""
        mark = self.decimal_mark or "."
        other = OTHER_MARK[mark]
        read = np.where(cells.proves(other), cells.by_mark[other], cells.by_mark[mark])
        if not cells.is_ambiguous.any():
            return read
        is_doubtful = cells.is_ambiguous & (cells.holds(other) | (self.decimal_mark is None))
        is_doubtful &= not self.groups_digits
        hint = cells.separator_mark
        if self.follows_file and cells.file_mark:
            is_doubtful, hint = cells.is_ambiguous, cells.file_mark
        if not self.unit and np.isin(cells.units, _WRITTEN_WITH_A_POINT).any():
            hint = "."
        if hint:
            read = np.where(is_doubtful, cells.by_mark[hint], read)
        # A cell that contradicts the reading of the doubtful ones shows it to be unsafe.
        is_unsafe = is_doubtful & (not hint)
        for each in OTHER_MARK:
            if cells.proves(each).any():
                is_unsafe |= cells.is_ambiguous & (read != cells.by_mark[each])
        NumpyOps.refuse(is_unsafe, cells.raw, cells.name, _AMBIGUOUS)
        return read

    def _check_units(self, cells: NumberCells, has_unit: np.ndarray) -> None:
        """Refuse other units than training's. Amounts that had none may gain one currency."""
        units = np.unique(cells.units[has_unit])
        is_one_currency = len(units) == 1 and NumpyOps.matches(units, _CURRENCY)[0]
        if is_one_currency and not self.unit and units[0] != "¢":
            return
        unit = f"the unit {self.unit!r}" if self.unit else "no unit"
        reason = f"and its numbers had {unit} in training."
        NumpyOps.refuse(has_unit & (cells.units != self.unit), cells.raw, cells.name, reason)


def _read_plain(values: pd.Series) -> np.ndarray | None:
    """Return the numbers quickly if every cell is blank or means the same in any format."""
    if types.infer_dtype(values) not in ("string", "categorical"):
        return None
    cells, indices = distinct_texts(values)
    if not all(map(_UNAMBIGUOUS.fullmatch, cells)):
        return None
    return np.array([float(cell or "nan") for cell in cells])[indices]


def _are_fractions(numbers: np.ndarray) -> bool:
    """Return whether the numbers could be what a workbook holds for percentages."""
    sizes = abs(numbers[np.isfinite(numbers)])
    return bool(len(sizes)) and np.quantile(sizes, _FRACTIONS_QUANTILE) <= 1


def _infer_unit(cells: NumberCells) -> tuple[str, np.ndarray]:
    """Return the column's unit, and which cells are numbers in it.

    A currency may be left off some numbers. Any other unit must be on all: 5k is not 5.
    """
    is_amount = cells.is_number & (cells.by_mark["."] != 0)
    rows = pd.Series(cells.counts[is_amount]).groupby(cells.units[is_amount]).sum()
    units = rows.index.to_numpy(object)
    currencies = units[NumpyOps.matches(units, _CURRENCY)]
    if len(currencies) > 1:
        raise ValueError(
            f"Column {cells.name!r} mixes the currencies {currencies.tolist()}. Convert them to "
            "one, or list the column as categorical."
        )
    if len(rows) and not len(currencies):
        unit = rows.idxmax()
        is_odd = is_amount & (cells.units != unit)
        is_on_all = not is_odd.any() or missing.are_typos(cells.counts[is_odd], rows.max())
        if is_on_all and (unit == "%" or is_amount.sum() > _FEW_VALUES):
            return unit, cells.is_number & np.isin(cells.units, ["", unit]) & ~is_odd
    unit = currencies[0] if len(currencies) else ""
    return unit, cells.is_number & np.isin(cells.units, ["", unit])


def _are_measurements(cells: NumberCells, is_number: np.ndarray, is_stray: np.ndarray) -> bool:
    """Return whether the cells are neither codes nor words. Garbled numbers raise an error."""
    distinct = is_number.sum() + len(np.unique(cells.typed[~np.isnan(cells.typed)]))
    rows = cells.counts[is_number].sum() + np.count_nonzero(~np.isnan(cells.typed))
    if not distinct or _are_padded(cells.texts[is_number], cells.counts[is_number]):
        return False
    if not is_stray.any():
        return True
    strays, example = cells.texts[is_stray], cells.raw[is_stray][0]
    are_typos = distinct > 2 and missing.are_typos(cells.counts[is_stray], rows)
    if missing.are_placeholders(strays):
        return distinct > _FEW_VALUES or are_typos
    if are_typos:
        raise missing.stray_error(cells.name, "numbers", example)
    stray_rows = cells.counts[is_stray].sum()
    if distinct <= 2 * _FEW_VALUES or stray_rows > rows:
        return False
    if rows > _NUMBERS_PER_STRAY * stray_rows and not NumpyOps.matches(strays, _CODE).any():
        raise missing.stray_error(cells.name, "numbers", example)
    warnings.warn(
        f"Column {cells.name!r} is mostly digits, but holds {example!r}, so it is read as "
        "categories.",
        stacklevel=2,
    )
    return False


def _are_padded(texts: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether zeros pad these digits, as in the code 01234. A lone 05 is not enough."""
    is_padded = NumpyOps.matches(texts, r"0\d+")
    if not is_padded.any() or not NumpyOps.matches(texts, r"\d+").all():
        return False
    return (
        len(set(map(len, texts))) == 1 or counts[is_padded].sum() > _MIN_PADDED_SHARE * counts.sum()
    )


def _infer_decimal_mark(cells: NumberCells, unit: str) -> str:
    """Return the column's decimal mark, by the strongest evidence. Without any, raise an error."""
    proven = [mark for mark in OTHER_MARK if cells.proves(mark).any()]
    if len(proven) == 1:
        return proven[0]
    if not cells.is_ambiguous.any():
        return "."
    marks = [mark for mark in OTHER_MARK if (cells.is_ambiguous & cells.holds(mark)).any()]
    if not proven and len(marks) == 1:
        # Among decimals, whole numbers would come with tenths and hundredths.
        is_whole = cells.is_number & ~cells.is_ambiguous
        if cells.is_ambiguous.sum() >= _FEW_VALUES and is_whole.sum() > 2:
            return OTHER_MARK[marks[0]]
        if unit in _WRITTEN_WITH_A_POINT:
            return "."
        if cells.file_mark:
            return cells.file_mark
        if marks == [","] and cells.separator_mark:
            return cells.separator_mark
        # Whoever writes 12 for twelve would hardly write 1.500 for one and a half.
        ends_in_zero = NumpyOps.matches(cells.digits[cells.is_ambiguous], ".*0").any()
        is_doubtful = ends_in_zero and cells.by_mark["."][is_whole].any()
        if marks == ["."] and cells.separator_mark != "," and not is_doubtful:
            return "."
    raise CellError(cells.name, cells.raw[cells.is_ambiguous][0], _AMBIGUOUS)
