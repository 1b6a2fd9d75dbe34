"""The columns of models that were saved in an earlier format, which must go on reading as they did.

A class's name ends in the last format that it stands for, and is stored in any file that is saved
from such a model.
"""

import dataclasses
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pandas.api import types
from pandas.tseries.api import guess_datetime_format
from pyarrow import compute

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import Category, Column, Ordinal, Text
from keras_boostres.tabular.columns.column import ScaledColumn
from keras_boostres.tabular.columns.date import Timeline
from keras_boostres.tabular.columns.rare_values import FEW_ROWS
from keras_boostres.tabular.columns.string_ops import TensorOps, distinct_texts
from keras_boostres.trees.frames import IN_MEMORY, Source, holds_python_integers

_ISO_DATE = (
    r"^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d)(?:\.\d+)?)?)?"
    r"(?:Z|([+-]\d\d):?(\d\d))?$"
)
_AS_ARROW_LOWERS = [("İ", "i"), ("Σ", "\N{GREEK SMALL LETTER SIGMA}")]
_BLANKS = " \t\r\n"
_MISSING_IN_FILES = ["?", "NA", "N/A", "n/a", "NULL", "null", "None", "<NA>"]
_MISSING_IN_FILES += ["#NA", "#N/A", "#N/A N/A"]
_MISSING_IN_FILES += [
    sign + word for word in ("NaN", "nan", "1.#IND", "1.#QNAN") for sign in ("", "-")
]


class _RoundsLongIntegers:
    """Up to format 3, long integers beside a null were known only as the nearest floats."""

    def _distinct_cells(self, values: pd.Series, source: Source) -> tuple[np.ndarray, np.ndarray]:
        return distinct_texts(_round_again(values, source))


class Category3(_RoundsLongIntegers, Category):
    pass


class Ordinal3(_RoundsLongIntegers, Ordinal):
    pass


class Text3(_RoundsLongIntegers, Text):
    pass


@dataclasses.dataclass
class Number1(ScaledColumn):
    """Format 1 read plain numbers only."""

    kind = "number"
    served_dtype = "float64"

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        return self.scaled(_as_numbers(_as_read(values, source)))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return self.scaled(values)


@dataclasses.dataclass
class Date1(Timeline):
    """Format 1 took the order of day and month from each batch, and served only ISO dates."""

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        return self.scaled(_as_seconds(_as_read(values, source)))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        dates, missing = tf.strings.strip(values), tf.constant(np.nan, tf.float64)
        return self.scaled(tf.where(dates == "", missing, _tensor_seconds(dates, self.name)))


@dataclasses.dataclass
class Category1(Column):
    """Format 1 ignored nothing in a category but the blanks around it and its letter case."""

    kind = "category"

    categories: list[str]
    ignores_case: bool

    def format_cell(self, part: int, value: float) -> str:
        return self.categories[int(value) - 1] if 0 < value <= len(self.categories) else "other"

    def add_category(self, name: str, rows: int) -> int:
        self.categories.append(name)
        return len(self.categories)

    def _names_in(self, values: pd.Series, source: Source) -> pd.Series:
        names = _as_names(_as_read(values, source))
        if not self.ignores_case:
            return names
        # Format 1 ran on pandas 3, whose text is Arrow's. Python would lower İ and Σ otherwise.
        lowered = compute.utf8_lower(pyarrow.array(names, pyarrow.large_string()))
        return pd.Series(lowered.to_pylist(), dtype=object)

    def count_unseen(self, values: pd.Series, source: Source) -> pd.Series:
        """Leave out the rare values, since this format cannot hide a name."""
        counts = self._names_in(values, source)[self.encode(values, source)[0] == 0].value_counts()
        return counts[counts > FEW_ROWS]

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        names = self._names_in(values, source)
        return [np.where(names == "", np.nan, pd.Index(self.categories).get_indexer(names) + 1)]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        names = tf.strings.strip(values)
        lowered = tf.strings.lower(TensorOps.rewrite(names, _AS_ARROW_LOWERS), "utf-8")
        if self.ignores_case:
            names = lowered
        else:
            names = tf.where(tf.strings.regex_full_match(lowered, "true|false"), lowered, names)
        matches = tf.cast(names[:, None] == tf.constant(["", *self.categories]), tf.float64)
        code = tf.linalg.matvec(matches, np.r_[-1.0, np.arange(len(self.categories)) + 1])
        return [tf.where(code < 0, tf.constant(np.nan, tf.float64), code)]


def _round_again(values: pd.Series, source: Source) -> pd.Series:
    """Return a column as pandas would have made it, with floats for integers beside a null."""
    if source.has_restored_integers and values.hasnans and holds_python_integers(values):
        return values.astype("float64")
    return values


def _as_read(values: pd.Series, source: Source) -> pd.Series:
    """Return a column as format 1's reader gave it, with its missing values and decimal points."""
    if source.separator is None:
        return _round_again(values, source)
    read = values.mask(values.isin(_MISSING_IN_FILES))
    if source.separator == ";":
        return read.str.replace(r"^([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", regex=True)
    return read


def _as_names(column: pd.Series) -> pd.Series:
    """Return one spelling for each value, whatever its dtype, and "" for a missing one."""
    codes, values = pd.factorize(column)
    names = np.array([*map(_name, values), ""], object)
    return pd.Series(names[codes], dtype=object)


def _as_numbers(column: pd.Series) -> np.ndarray:
    if types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    elif not types.is_numeric_dtype(column):
        texts = _as_names(column).replace("", "nan")
        try:
            column = texts.astype("float64").rename(column.name)
        except ValueError as error:
            raise ValueError(f"Column {column.name!r} must hold numbers: {error}.") from error
    values = column.to_numpy("float64", na_value=np.nan)
    if np.isinf(values).any():
        raise ValueError(f"Column {column.name!r} holds an infinite value. Make it missing.")
    return values


def _as_seconds(column: pd.Series) -> np.ndarray:
    """Return whole seconds since 1970. A time with no zone counts as UTC."""
    if types.is_datetime64_any_dtype(column):
        dates = pd.to_datetime(column, utc=True)
    else:
        readings = _date_readings(_as_names(column))
        if len(readings) != 1:
            cause = "could be day-first or month-first" if readings else "are not in one format"
            raise ValueError(f"The dates in {column.name!r} {cause}. Write them as 2024-12-31.")
        dates = readings[0]
    return np.floor((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy("float64"))


def _name(value: Any) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))  # a missing value turns a column of integers into floats
    name = str(value).strip(_BLANKS)
    return name.lower() if name.lower() in ("true", "false") else name


def _date_readings(texts: pd.Series) -> list[pd.Series]:
    """Return each distinct way in which one format reads every cell."""
    first = next((text for text in texts if text), "")
    formats = ["ISO8601"]
    if not first[:4].isdigit():
        with warnings.catch_warnings(action="ignore"):  # that `dayfirst` was only a hint
            formats = [guess_datetime_format(first, dayfirst) or "ISO8601" for dayfirst in (0, 1)]
        formats += ["%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y"]
    readings: list[pd.Series] = []
    for spelling in formats:
        dates = pd.to_datetime(texts, format=spelling, utc=True, errors="coerce")
        if (dates.notna() == (texts != "")).all() and not any(map(dates.equals, readings)):
            readings.append(dates)
    return readings


def _tensor_seconds(dates: Tensor, name: str) -> Tensor:
    dates = tf.where(dates == "", "1970-01-01", dates)
    are_dates = tf.reduce_all(tf.strings.regex_full_match(dates, _ISO_DATE))
    check = tf.debugging.Assert(are_dates, [f"{name} needs ISO dates, such as 2024-12-31"])
    with tf.control_dependencies([check]):
        texts = tf.stack(
            [tf.strings.regex_replace(dates, _ISO_DATE, rf"\{i}") for i in range(1, 9)]
        )
    fields = tf.strings.to_number(tf.where(texts == "", "0", texts), tf.float64)
    year, month, day, hour, minute, second, zone_hours, zone_minutes = tf.unstack(fields)
    # Counting years from March puts the leap day last.
    year -= tf.cast(month <= 2, tf.float64)
    days = 365 * year + year // 4 - year // 100 + year // 400 - 719_469
    days += (153 * ((month + 9) % 12) + 2) // 5 + day
    west = tf.strings.regex_full_match(texts[6], "-.*")
    zone = 60 * zone_hours + tf.where(west, -zone_minutes, zone_minutes)
    return ((days * 24 + hour) * 60 + minute - zone) * 60 + second
