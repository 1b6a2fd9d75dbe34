"""How a column writes its dates, and their reading as seconds since 1970."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.texts import InArrays, Rules, Texts, distinct_texts

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {"sept": 9.0} | {
    spelling: float(number)
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], str(number), f"{number:02}")
}
_MISSING = [*missing.AMONG_NUMBERS, "0000-00-00", "0000-00-00 00:00:00"]

# Each spelling becomes year|month|day, or year?month|day where the last two may be swapped.
_YEAR, _NAME, _END = r"(\d{4}|\d\d)", r"([a-z]{3,9})\.?", r"([t ,:]|$)"
_SPELLINGS = [
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"^(\d{4})[-/.](\d\d?|[a-z]{3})[-/.](\d\d?)", r"\1|\2|\3"),
    (rf"^(\d{{4}})(\d\d)(\d\d){_END}", r"\1|\2|\3\4"),
    (r"^(\d{4})-(\d\d)$", r"\1|\2|1"),
    (rf"^{_NAME} (\d\d?) (\d\d:.*) (\d{{4}})$", r"\4|\1|\2 \3"),
    (rf"^{_NAME}[ /-](\d\d?),?[ /-]{_YEAR}{_END}", r"\3|\1|\2\4"),
    (rf"^(\d\d?)\.?[ /-]?{_NAME},?[ /-]?{_YEAR}{_END}", r"\3|\2|\1\4"),
    (rf"^{_NAME},?[ -](\d{{4}})$", r"\2|\1|1"),
]
# Two small numbers and a year, by separator. 1.2.10 is a version, and 24-01-15 anyone's guess.
_NUMERIC = {
    "/": rf"^(\d\d?)/(\d\d?)/{_YEAR}{_END}",
    "-": rf"^(\d\d?)-(\d\d?)-(\d{{4}}){_END}",
    ".": rf"^(\d\d?)\. ?(\d\d?)\. ?(\d{{4}}){_END}",
}
_SHORT_DOTTED = [
    (rf"^(\d\d\.\d\d\.)([0-5]\d|6[0-8]){_END}", r"\120\2\3"),
    (rf"^(\d\d\.\d\d\.)(\d\d){_END}", r"\119\2\3"),
]
_ORDERS = {True: r"\3|\2|\1\4", False: r"\3|\1|\2\4", None: r"\3?\1|\2\4"}
_TIME = r"(?:[t ,:]+(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,]\d+)?)?)? ?(?:([ap])\.?m\.?)?)?"
_ZONE = r" ?(z|utc|gmt|(?:utc|gmt)? ?[+-]\d\d(?::?[0-5]\d)?)?"
_FIELDS = rf"{_YEAR}([|?])(\w+)\|(\d\d?){_TIME}{_ZONE}"
_ZONE_AS_HHMM = [(r"^[a-z]+$", "0"), (r"[a-z: +]", ""), (r"^(-?\d\d)$", r"\100"), (r"^$", "nan")]


class _Times(NamedTuple):
    wall_clock: Any  # seconds
    utc_offset: Any  # seconds, or NaN
    is_valid: Any
    is_ambiguous: Any


@dataclasses.dataclass(kw_only=True)
class DateFormat:
    """A cell with one possible meaning has it in any format. The format settles the others.

    Attributes:
        day_first: By separator, whether 03/11/2023 is in November, where training showed it.
        has_zone: Whether training's times had a zone.
        utc_offset: In seconds, that of times without a zone. None if it varies, as in summer.
        placeholders: The column's own words for a missing value.
    """

    day_first: dict[str, bool] = dataclasses.field(default_factory=dict)
    has_zone: bool = False
    utc_offset: float | None = 0.0
    placeholders: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, values: pd.Series) -> Self | None:
        """The format, or None if the values are not dates."""
        if isinstance(values.dtype, pd.CategoricalDtype) or pd.api.types.is_numeric_dtype(values):
            return None
        written = cls()
        if pd.api.types.is_datetime64_any_dtype(values):
            offsets = _typed_times(values).utc_offset
            if values.dt.tz is not None:  # a winter's rows do not show that the clocks change
                months = pd.date_range(values.min(), periods=24, freq="30D")
                offsets = np.r_[offsets, _typed_times(pd.Series(months)).utc_offset]
        elif (offsets := written._learn_spelling(values)) is None:
            return None
        offsets = np.unique(offsets[~np.isnan(offsets)])
        if len(offsets):
            written.has_zone = True
            written.utc_offset = float(offsets[0]) if len(offsets) == 1 else None
        return written

    def read(self, values: pd.Series) -> np.ndarray:
        """Whole seconds since 1970, with NaN for missing."""
        if pd.api.types.is_datetime64_any_dtype(values):
            times = _typed_times(values)
            return self._in_utc(InArrays, times, ~times.is_valid, values, values.name)
        cells, indices = distinct_texts(values)
        return self.read_texts(InArrays, cells, values.name)[indices]

    def read_texts(self, ops: Texts, cells: Any, name: str) -> Any:
        texts = ops.fold(cells)
        is_missing = ops.look_up(texts, dict.fromkeys([*_MISSING, *self.placeholders], 1), 0) > 0
        times = _parse(ops, texts, self.day_first)
        order = "".join(
            f" Training's dates with {separator!r} were {'day' if is_day else 'month'}-first."
            for separator, is_day in self.day_first.items()
        )
        reason = f"which is not a date. Write it as 2024-12-31.{order}"
        ops.refuse(~times.is_valid & ~is_missing, cells, name, reason)
        reason = "which could be day-first or month-first. Write it as 2024-12-31."
        ops.refuse(times.is_ambiguous, cells, name, reason)
        return self._in_utc(ops, times, is_missing, cells, name)

    def _in_utc(self, ops: Texts, times: _Times, is_missing: Any, cells: Any, name: str) -> Any:
        is_zoned = abs(times.utc_offset) >= 0
        if not self.has_zone:
            reason = "with a time zone, and training's times had none. Write it as they were."
            ops.refuse(abs(times.utc_offset) > 0, cells, name, reason)
        elif self.utc_offset is None:
            reason = "with no time zone, and training's had several offsets. Add its zone."
            ops.refuse(~is_zoned & ~is_missing, cells, name, reason)
        offset = ops.where(is_zoned, times.utc_offset, self.utc_offset or 0.0)
        return ops.where(is_missing, np.nan, times.wall_clock - offset)

    def _learn_spelling(self, values: pd.Series) -> np.ndarray | None:
        """Returns the cells' offsets from UTC, if they are dates."""
        cells, indices = distinct_texts(values)
        texts, counts = InArrays.fold(cells), np.bincount(indices, minlength=len(cells))
        undecided = []
        for separator, pattern in _NUMERIC.items():
            numeric = InArrays.rewrite(texts, _SHORT_DOTTED)
            numeric = numeric[InArrays.matches(numeric, f"{pattern}.*")]
            days, months = (
                _parse(InArrays, numeric, {separator: first}) for first in (True, False)
            )
            if days.is_valid.sum() != months.is_valid.sum():
                self.day_first[separator] = bool(days.is_valid.sum() > months.is_valid.sum())
            elif separator != "." and (days.wall_clock != months.wall_clock).any():
                undecided.append(separator)

        times = _parse(InArrays, texts, self.day_first)
        is_blank = ~times.is_valid & (counts > 0)
        is_stray = is_blank & ~np.isin(texts, _MISSING)
        self.placeholders = sorted(set(texts[is_stray]))
        dates, strays = counts[times.is_valid].sum(), counts[is_stray].sum()
        has_digits = InArrays.matches(texts[is_stray], r".*\d.*").any()
        if has_digits or len(self.placeholders) > missing.MAX_PLACEHOLDERS:
            if dates > 9 * strays:
                raise missing.stray_text(values.name, "dates", cells[is_stray][0])
            return None
        if times.is_valid.sum() <= len(self.placeholders):
            return None
        if undecided:
            raise ValueError(
                f"The dates in {values.name!r} could be day-first or month-first. Write them as "
                "2024-12-31."
            )
        missing.warn_of_placeholders(values.name, "dates", cells[is_blank].tolist())
        return times.utc_offset


def _typed_times(values: pd.Series) -> _Times:
    def seconds(naive: pd.Series) -> np.ndarray:
        return np.where(naive.isna(), np.nan, naive.to_numpy("datetime64[s]").astype("int64"))

    wall_clock = seconds(values.dt.tz_localize(None))
    utc = np.nan if values.dt.tz is None else seconds(values.dt.tz_convert(None))
    return _Times(wall_clock, wall_clock - utc, values.notna().to_numpy(), False)


def _rules(day_first: dict[str, bool]) -> Rules:
    orders = {".": True} | day_first  # no country writes the month first with dots
    numeric = [(pattern, _ORDERS[orders.get(mark)]) for mark, pattern in _NUMERIC.items()]
    return [*_SPELLINGS, *_SHORT_DOTTED, *numeric]


def _parse(ops: Texts, texts: Any, day_first: dict[str, bool]) -> _Times:
    texts = ops.rewrite(texts, _rules(day_first))
    is_valid = ops.matches(texts, _FIELDS)
    joined = [(f"^{_FIELDS}$", r"\1;\2;\3;\4;0\5;0\6;0\7;\8;\9")]
    fields = ops.split(ops.rewrite(ops.where(is_valid, texts, "70|1|1"), joined), ";", 9)
    year_text, order, month_text, day_text, *clock, half, zone = fields
    year, day, hour, minute, second = map(ops.numbers, [year_text, day_text, *clock])
    year += ops.where(ops.matches(year_text, ".."), ops.where(year < 69, 2000.0, 1900.0), 0.0)

    month, is_unordered = ops.look_up(month_text, _MONTHS, 0), order == "?"
    is_swapped = is_unordered & (month == 0)
    swapped_day = ops.numbers(ops.where(is_swapped, month_text, "0"))
    month, day = ops.where(is_swapped, day, month), ops.where(is_swapped, swapped_day, day)
    is_ambiguous = is_unordered & (day <= 12) & (day != month)

    is_valid &= (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
    is_valid &= _days(ops, year, month, day) < _days(ops, year, month + 1, 1.0)
    is_valid &= (hour <= ops.where(half == "", 23.0, 12.0)) & (minute < 60) & (second < 60)
    hour = ops.where(half == "", hour, hour % 12 + ops.where(half == "p", 12.0, 0.0))
    wall_clock = ((_days(ops, year, month, day) * 24 + hour) * 60 + minute) * 60 + second
    hhmm = ops.numbers(ops.rewrite(zone, _ZONE_AS_HHMM))
    offset = (abs(hhmm) // 100 * 60 + abs(hhmm) % 100) * ops.where(hhmm < 0, -60.0, 60.0)
    return _Times(wall_clock, offset, is_valid, is_ambiguous & is_valid)


def _days(ops: Texts, year: Any, month: Any, day: Any) -> Any:
    """Since 1970. Counting years from March puts the leap day last; month 13 is next January."""
    year, month = ops.where(month <= 2, year - 1, year), ops.where(month <= 2, month + 9, month - 3)
    years = 365 * year + year // 4 - year // 100 + year // 400
    return years + (153 * month + 2) // 5 + day - 719_469
