"""The possible meanings of cells that look like numbers."""

import numbers

import numpy as np
import pandas as pd
from pandas.api import types

from keras_boostres.data.table_files import DECIMAL_MARK, SEPARATOR, Percentage
from keras_boostres.tabular.columns.texts import InArrays, distinct_texts

CURRENCY = r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|brl"
_UNIT = r"\p{Sc}|%|[\pL°][\pL\pM°/]*(?:m[23])?"
_DIGITS = r"[.,]?\d(?:[\d.,' ]*[\d.,])?(?:e[-+]?\d+)?"
_NUMBER = rf"([-+]?) ?({CURRENCY})? ?([-+]?)({_DIGITS}) ?({_UNIT})?"
_NEGATIVES = [(r"^(\p{Sc}?) ?\((.*)\)$", r"-\1\2"), (r"^([\d.,]*\d)-$", r"-\1")]
_WITH_A_POINT = r"(?:[1-9]\d{0,2}(?:[,' ]\d{2,3})*[,' ]\d{3}|\d*)(?:\.\d*)?(?:e[-+]?\d+)?"
_SWAP_MARKS = [(r"\.", "_"), (",", "."), ("_", ",")]
_PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
WHOLE = r"-?\d{1,15}"
OTHER_MARK = {".": ",", ",": "."}


def whole_numbers(values: pd.Series) -> np.ndarray | None:
    """The numbers, if every cell is plain digits or missing: those mean the same in any format."""
    if types.infer_dtype(values) not in ("string", "categorical"):
        return None
    cells, indices = distinct_texts(values)
    if not InArrays.matches(cells[:-1], WHOLE).all():
        return None
    return np.r_[InArrays.numbers(cells[:-1]), np.nan][indices]


class NumberCells:
    """A column's different cells, each read both with a decimal point and with a decimal comma.

    Attributes:
        by_mark: The number under each decimal mark, or NaN where that mark makes no sense.
        file_mark: The decimal mark that the numbers of the column's file show, if they agree.
        separator_mark: The decimal mark that the file's separator suggests.
        typed: The cells that are numbers already, as a workbook's are.
        is_percentage: Which of those a workbook shows as percentages.
    """

    def __init__(self, values: pd.Series) -> None:
        self.name, self.file_mark = values.name, values.attrs.get(DECIMAL_MARK)
        self.separator_mark = {";": ",", ",": "."}.get(values.attrs.get(SEPARATOR))
        self.is_typed = np.zeros(len(values), bool)
        if values.dtype == object and types.infer_dtype(values) != "string":
            self.is_typed = np.array([isinstance(value, numbers.Number) for value in values])
        typed = values[self.is_typed]
        self.typed = typed.to_numpy(float, na_value=np.nan)
        self.is_percentage = np.array([isinstance(cell, Percentage) for cell in typed], bool)
        self.raw, self.indices = distinct_texts(values[~self.is_typed])
        self.counts = np.bincount(self.indices, minlength=len(self.raw))
        self.texts = InArrays.fold(self.raw)

        self.digits, self.units = self.texts.copy(), np.full(len(self.raw), "", object)
        is_plain = InArrays.matches(self.texts, _PLAIN)
        point = InArrays.numbers(np.where(is_plain, self.texts, "nan"))
        self.by_mark = {".": point.copy(), ",": point.copy()}
        # Most cells are plain, and only one such as 1.234 could mean anything else.
        others = ~is_plain | InArrays.matches(self.texts, r"[-+]?[1-9]\d{0,2}\.\d{3}")
        self.by_mark[","][is_plain & ~InArrays.matches(self.texts, r"[^.]*")] = np.nan
        self._read_formatted(np.flatnonzero(others))

        point, comma = self.by_mark.values()
        self.is_number = ~np.isnan(point) | ~np.isnan(comma)
        self.is_ambiguous = (point < comma) | (point > comma)

    def proves(self, mark: str) -> np.ndarray:
        return self.is_number & np.isnan(self.by_mark[OTHER_MARK[mark]])

    def holds(self, mark: str) -> np.ndarray:
        return self.is_number & InArrays.matches(self.digits, f".*[{mark}].*")

    def _read_formatted(self, indices: np.ndarray) -> None:
        texts = InArrays.rewrite(self.texts[indices], _NEGATIVES)
        found = InArrays.matches(texts, _NUMBER)
        indices, texts = indices[found], texts[found]
        parts = InArrays.rewrite(texts, [(f"^{_NUMBER}$", r"\1\3;\4;\2\5")])
        signs, digits, self.units[indices] = InArrays.split(parts, ";", 3)
        factors = InArrays.look_up(signs, {"": 1, "+": 1, "-": -1}, np.nan)
        self.digits[indices] = digits
        for mark, spelt in {".": digits, ",": InArrays.rewrite(digits, _SWAP_MARKS)}.items():
            plain = InArrays.rewrite(spelt, [("[,' ]", "")])
            plain = np.where(InArrays.matches(spelt, _WITH_A_POINT), plain, "nan")
            self.by_mark[mark][indices] = factors * InArrays.numbers(plain)
