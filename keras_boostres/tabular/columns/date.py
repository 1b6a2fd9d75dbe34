"""Columns of dates, which are read as seconds since 1970.

The parser is our own, because an export must repeat it in standard TensorFlow ops.
"""

import dataclasses
import datetime
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.column import ScaledColumn, StringColumn, fit_scaling
from keras_boostres.tabular.columns.string_ops import (
    NumpyOps,
    Rules,
    StringOps,
    distinct_texts,
    hide_names,
    is_among,
)
from keras_boostres.trees.frames import IN_MEMORY, Source

# A date is also read as its time of day, week and year. These are the periods, in seconds, with
# the ends of the features' names. 0 is the date itself, and 1970 began on a Thursday.
_PERIODS = {0: "", 86_400: " (day)", 604_800: " (week from Thursday)", 31_556_952: " (year)"}

_USUAL_LAST_YEAR = 2068  # two-digit years end with this one, as in POSIX
_YEARS_IN_USE = 10  # how far a model's later dates may run past training's
_GENERATION = 25  # dates that reach back this many years are likely to be births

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
    "/": [rf"^(\d\d?)/(\d\d?)/{_YEAR}{_END}"],
    "-": [rf"^(\d\d?)-(\d\d?)-(\d{{4}}){_END}"],
    ".": [rf"^(\d\d?)\. ?(\d\d?)\. ?(\d{{4}}){_END}", rf"^(\d\d)\.(\d\d)\.(\d\d){_END}"],
}
_ORDERS = {True: r"\3|\2|\1\4", False: r"\3|\1|\2\4", None: r"\3?\1|\2\4"}
_TIME = r"(?:[t ,:]+(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,]\d+)?)?)? ?(?:([ap])\.?m\.?)?)?"
_ZONE = r" ?(z|utc|gmt|(?:utc|gmt)? ?[+-]\d\d(?::?[0-5]\d)?)?"
_FIELDS = rf"{_YEAR}([|?])(\w+)\|(\d\d?){_TIME}{_ZONE}"
_ZONE_AS_HHMM = [(r"^[a-z]+$", "0"), (r"[a-z: +]", ""), (r"^(-?\d\d)$", r"\100"), (r"^$", "nan")]
_SERIAL, _SERIAL_OF_1970 = r"\d{5}(?:[.,]\d+)?", 25_569  # a spreadsheet's count of days


class _Times(NamedTuple):
    """What the parser finds in a vector of cells."""

    wall_clock: Any  # seconds since 1970, as if the zone were UTC
    utc_offset: Any  # seconds, or NaN without a zone
    is_valid: Any
    is_ambiguous: Any  # whether the day and the month could be swapped
    year: Any
    is_year_short: Any  # whether it had two digits


@dataclasses.dataclass(kw_only=True)
class DateFormat:
    """How a column writes its dates.

    A cell with one possible meaning has it in any format. The format settles the others.

    Attributes:
        day_first: By separator, whether 03/11/2023 is in November, where training showed it.
        has_zone: Whether training's times had a zone.
        utc_offset: The offset, in seconds, that a time without a zone gets. It is None if
            training's offset varied, as with summer time.
        placeholders: The column's own words for a missing value, or their hashes.
        last_year: Two-digit years and serial numbers lie in the hundred years that end with it.
        guesses_century: Whether no year of training had four digits.
    """

    day_first: dict[str, bool] = dataclasses.field(default_factory=dict)
    has_zone: bool = False
    utc_offset: float | None = 0.0
    placeholders: list[str] = dataclasses.field(default_factory=list)
    last_year: int = _USUAL_LAST_YEAR
    guesses_century: bool = False

    @classmethod
    def infer(cls, values: pd.Series) -> Self | None:
        """Return the format, or None if the values are not dates."""
        if isinstance(values.dtype, pd.CategoricalDtype) or pd.api.types.is_numeric_dtype(values):
            return None
        inferred = cls()
        if pd.api.types.is_datetime64_any_dtype(values):
            times = _from_timestamps(values)
        elif (parsed := inferred._infer_spelling(values)) is not None:
            times = parsed
        else:
            return None
        years, is_short = times.year[times.is_valid], times.is_year_short[times.is_valid]
        inferred.last_year = _last_year(years, is_short, datetime.date.today().year)
        inferred.guesses_century = bool(is_short.any() and is_short.all())

        offsets = times.utc_offset
        if pd.api.types.is_datetime64_any_dtype(values) and values.dt.tz is not None:
            # A winter's rows do not show that the clocks change.
            months = pd.date_range(values.min(), periods=24, freq="30D")
            offsets = np.r_[offsets, _from_timestamps(pd.Series(months)).utc_offset]
        offsets = np.unique(offsets[~np.isnan(offsets)])
        if len(offsets):
            inferred.has_zone = True
            inferred.utc_offset = float(offsets[0]) if len(offsets) == 1 else None
        return inferred

    def read(self, values: pd.Series) -> np.ndarray:
        """Return whole seconds since 1970, with NaN for missing."""
        if pd.api.types.is_datetime64_any_dtype(values):
            times = _from_timestamps(values)
            self._check_century(NumpyOps, times, values, values.name)
            return self._in_utc(NumpyOps, times, ~times.is_valid, values, values.name)
        cells, indices = distinct_texts(values)
        return self._read_texts(NumpyOps, cells, values.name)[indices]

    def _read_texts(self, ops: StringOps, cells: Any, name: str) -> Any:
        texts = ops.fold(cells)
        is_missing = is_among(ops, texts, [*_MISSING, *self.placeholders])
        times = _parse(ops, texts, self.day_first, self.last_year)
        self._check_century(ops, times, cells, name)
        times = self._with_serials(ops, texts, times)
        order = "".join(
            f" Training's dates with {separator!r} were {'day' if is_day else 'month'}-first."
            for separator, is_day in self.day_first.items()
        )
        reason = f"which is not a date. Write it as 2024-12-31.{order}"
        ops.refuse(~times.is_valid & ~is_missing, cells, name, reason)
        reason = "which could be day-first or month-first. Write it as 2024-12-31."
        ops.refuse(times.is_ambiguous, cells, name, reason)
        return self._in_utc(ops, times, is_missing, cells, name)

    def _check_century(self, ops: StringOps, times: _Times, cells: Any, name: str) -> None:
        """Refuse a full year that shows the guess of training's century to be doubtful."""
        if self.guesses_century:
            first, last = self.last_year - 99, self.last_year
            reason = (
                f"and training's two-digit years were read as {first} to {last}. Fit again on "
                "years of four digits."
            )
            is_outside = (times.year < first) | (times.year > last)
            ops.refuse(times.is_valid & is_outside, cells, name, reason)

    def _with_serials(self, ops: StringOps, texts: Any, times: _Times) -> _Times:
        """Read the numbers that a spreadsheet shows for dates that have lost their format."""
        numbers = ops.where(ops.matches(texts, _SERIAL), texts, "nan")
        days = ops.numbers(ops.rewrite(numbers, [(",", ".")])) - _SERIAL_OF_1970
        year = 1970 + days / 365.2425
        is_serial = (year >= self.last_year - 99) & (year < self.last_year + 1)
        wall_clock = ops.where(is_serial, (days * 86_400 + 0.5) // 1, times.wall_clock)
        return times._replace(wall_clock=wall_clock, is_valid=times.is_valid | is_serial)

    def _in_utc(self, ops: StringOps, times: _Times, is_missing: Any, cells: Any, name: str) -> Any:
        """Return the seconds in UTC. Refuse a time whose zone cannot be squared with training's."""
        is_zoned = abs(times.utc_offset) >= 0  # false for NaN, in arrays and tensors alike
        if not self.has_zone:
            reason = "with a time zone, and training's times had none. Write it as they were."
            ops.refuse(abs(times.utc_offset) > 0, cells, name, reason)
        elif self.utc_offset is None:
            reason = "with no time zone, and training's had several offsets. Add its zone."
            ops.refuse(~is_zoned & ~is_missing, cells, name, reason)
        offset = ops.where(is_zoned, times.utc_offset, self.utc_offset or 0.0)
        return ops.where(is_missing, np.nan, times.wall_clock - offset)

    def _infer_spelling(self, values: pd.Series) -> _Times | None:
        """Set `day_first` and `placeholders`. Return the different cells if they are dates."""
        cells, indices = distinct_texts(values)
        texts, counts = NumpyOps.fold(cells), np.bincount(indices, minlength=len(cells))
        # Every date has four digits or a month's name, and this is quicker than parsing.
        if not NumpyOps.matches(texts, r"(?:\D*\d){4}.*|.*[a-z]{3}.*\d\d.*").any():
            return None
        undecided = []
        for separator, patterns in _NUMERIC.items():
            numeric = texts[NumpyOps.matches(texts, f"(?:{'|'.join(patterns)}).*")]
            if not len(numeric):
                continue
            days, months = (
                _parse(NumpyOps, numeric, {separator: first}) for first in (True, False)
            )
            if days.is_valid.sum() != months.is_valid.sum():
                self.day_first[separator] = bool(days.is_valid.sum() > months.is_valid.sum())
            elif separator != "." and (days.wall_clock != months.wall_clock).any():
                undecided.append(separator)

        times = _parse(NumpyOps, texts, self.day_first)
        is_unread = ~times.is_valid & (counts > 0)
        dates, is_serial = counts[times.is_valid].sum(), NumpyOps.matches(texts, _SERIAL)
        if dates > counts[is_serial].sum():
            is_unread &= ~is_serial
        is_stray = is_unread & ~np.isin(texts, _MISSING)
        if not missing.are_placeholders(texts[is_stray]):
            if dates > missing.CLEAR_MAJORITY * counts[is_stray].sum():
                raise missing.stray_error(values.name, "dates", cells[is_stray][0])
            return None
        if times.is_valid.sum() <= len(set(texts[is_stray])):
            return None
        if undecided:
            raise ValueError(
                f"The dates in {values.name!r} could be day-first or month-first. Write them as "
                "2024-12-31."
            )
        missing.warn_of_placeholders(values.name, "dates", cells[is_unread].tolist())
        self.placeholders = hide_names(sorted(set(texts[is_stray])))
        return times


@dataclasses.dataclass
class Timeline(ScaledColumn):
    """A column whose features are a time, and its place in the day, the week and the year."""

    kind = "date"

    @property
    def feature_names(self) -> list[str]:
        return [self.name + suffix for suffix in _PERIODS.values()]

    def format_cell(self, part: int, value: float) -> str:
        seconds, period = self.unscaled(part, value), self.scalings[part][0]
        if period:
            return f"{seconds / period:.0%} through"
        return str(np.datetime64(round(np.clip(seconds, -1e15, 1e15)), "s")).replace("T", " ")


@dataclasses.dataclass
class Date(Timeline, StringColumn, DateFormat):
    """A column of dates, with or without a time and a zone, as text or as pandas timestamps."""

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        if not (date_format := DateFormat.infer(values)):
            return None
        seconds = date_format.read(values)
        scalings = [fit_scaling(seconds, period) for period in _PERIODS]
        return cls(values.name, scalings, **vars(date_format))

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        if pd.api.types.is_datetime64_any_dtype(values):
            return self.scaled(self.read(values))
        return super().encode(values, source)

    def _features(self, ops: StringOps, cells: Any) -> list[Any]:
        return self.scaled(self._read_texts(ops, cells, self.name))


def _from_timestamps(values: pd.Series) -> _Times:
    """Return for a column of a datetime dtype what `_parse` returns for text."""

    def count(naive: pd.Series, unit: str) -> np.ndarray:
        times = naive.to_numpy("datetime64[s]")
        return np.where(
            np.isnat(times), np.nan, times.astype(f"datetime64[{unit}]").astype("int64")
        )

    has_zone = values.dt.tz is not None
    local = values.dt.tz_localize(None) if has_zone else values
    wall_clock, year = count(local, "s"), 1970 + count(local, "Y")
    utc = count(values.dt.tz_convert(None), "s") if has_zone else np.nan
    never = np.zeros(len(values), bool)
    return _Times(wall_clock, wall_clock - utc, ~np.isnan(wall_clock), never, year, never)


def _rules(day_first: dict[str, bool]) -> Rules:
    """Return the rules that rewrite every spelling of a date so that it matches `_FIELDS`."""
    orders = {".": True} | day_first  # no country writes the month first with dots
    numeric = [(each, _ORDERS[orders.get(mark)]) for mark in _NUMERIC for each in _NUMERIC[mark]]
    return [*_SPELLINGS, *numeric]


def _parse(
    ops: StringOps, texts: Any, day_first: dict[str, bool], last_year: int = _USUAL_LAST_YEAR
) -> _Times:
    """Parse folded texts. An invalid one gives the fields of 1 January 1970."""
    texts = ops.rewrite(texts, _rules(day_first))
    is_valid = ops.matches(texts, _FIELDS)
    joined = [(f"^{_FIELDS}$", r"\1;\2;\3;\4;0\5;0\6;0\7;\8;\9")]
    fields = ops.split(ops.rewrite(ops.where(is_valid, texts, "70|1|1"), joined), ";", 9)
    year_text, order, month_text, day_text, *clock, half, zone = fields
    year, day, hour, minute, second = map(ops.numbers, [year_text, day_text, *clock])
    is_year_short = ops.matches(year_text, "..")
    year = ops.where(is_year_short, last_year - (last_year - year) % 100, year)

    month, is_unordered = ops.look_up(month_text, _MONTHS, 0), order == "?"
    is_swapped = is_unordered & (month == 0) & ops.matches(month_text, r"\d+")
    swapped_day = ops.numbers(ops.where(is_swapped, month_text, "0"))
    month, day = ops.where(is_swapped, day, month), ops.where(is_swapped, swapped_day, day)
    is_ambiguous = is_unordered & (day <= 12) & (day != month)

    is_valid &= (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
    is_valid &= _days_since_1970(ops, year, month, day) < _days_since_1970(
        ops, year, month + 1, 1.0
    )
    is_valid &= (hour <= ops.where(half == "", 23.0, 12.0)) & (minute < 60) & (second < 60)
    hour = ops.where(half == "", hour, hour % 12 + ops.where(half == "p", 12.0, 0.0))
    wall_clock = ((_days_since_1970(ops, year, month, day) * 24 + hour) * 60 + minute) * 60 + second
    hhmm = ops.numbers(ops.rewrite(zone, _ZONE_AS_HHMM))
    offset = (abs(hhmm) // 100 * 60 + abs(hhmm) % 100) * ops.where(hhmm < 0, -60.0, 60.0)
    return _Times(wall_clock, offset, is_valid, is_ambiguous & is_valid, year, is_year_short)


def _days_since_1970(ops: StringOps, year: Any, month: Any, day: Any) -> Any:
    """Count the days in the Gregorian calendar. Month 13 is the next year's January."""
    # Counting years from March puts the leap day last.
    year, month = ops.where(month <= 2, year - 1, year), ops.where(month <= 2, month + 9, month - 3)
    years = 365 * year + year // 4 - year // 100 + year // 400
    return years + (153 * month + 2) // 5 + day - 719_469


def _last_year(years: np.ndarray, is_short: np.ndarray, this_year: int) -> int:
    """Return the last of the hundred years in which two-digit years are read.

    Args:
        years: The years of training's dates.
        is_short: Which of them had two digits, and so may be in the wrong century.
        this_year: The current year, which tells the past from the future.
    """
    # 1900 and 9999 stand for "always" and "never".
    full = years[~is_short & (years > 1900) & (years < 2200)]
    if is_short.any():
        # Without a full year to go by, the past is likelier than the future.
        anchor = np.median(full) if len(full) else this_year + _YEARS_IN_USE - 50
        full = _shortest_span(np.r_[years[is_short], full], anchor, this_year)
    if not len(full):
        return _USUAL_LAST_YEAR
    first, latest = int(full.min()), int(full.max())
    last = (first + latest) // 2 + 50 if latest - first < 100 else latest + _YEARS_IN_USE
    if latest <= this_year and first < this_year - _GENERATION:  # as births are
        last = min(last, this_year + _YEARS_IN_USE)
    return min(last, _USUAL_LAST_YEAR) if latest <= _USUAL_LAST_YEAR - _GENERATION else last


def _shortest_span(years: np.ndarray, anchor: float, this_year: int) -> np.ndarray:
    """Return the first and last year of the shortest span with these last two digits.

    The span lies in the century that brings it nearest to `anchor`.
    """
    digits = np.unique(years % 100)
    gaps = np.diff(digits, append=digits[0] + 100)
    if gaps.max() <= _YEARS_IN_USE:  # they go all round the century
        return np.array([this_year - 99, this_year])
    span = digits[gaps.argmax()] - np.array([100 - gaps.max(), 0])
    return span + 100 * np.round((anchor - span.mean()) / 100)
