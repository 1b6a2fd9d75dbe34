"""The columns of models that were saved in format 1. They must go on reading exactly like this."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pandas.api import types
from pandas.tseries.api import guess_datetime_format
from pyarrow import compute

from keras_boostres._typing import Tensor
from keras_boostres.data.table_files import SEPARATOR
from keras_boostres.tabular.columns.category import Coded
from keras_boostres.tabular.columns.date import Timeline
from keras_boostres.tabular.columns.number import Scaled
from keras_boostres.tabular.columns.string_ops import TensorOps
from keras_boostres.tabular.rare_values import FEW_ROWS

_ISO_DATE = (
    r"^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d)(?:\.\d+)?)?)?"
    r"(?:Z|([+-]\d\d):?(\d\d))?$"
)
_AS_ARROW_LOWERS = [("İ", "i"), ("Σ", "\N{GREEK SMALL LETTER SIGMA}")]
_BLANKS = " \t\r\n"
_MISSING_IN_FILES = [
    "?",
    "NA",
    "N/A",
    "n/a",
    "NULL",
    "null",
    "None",
    "<NA>",
    "#NA",
    "#N/A",
    "#N/A N/A",
]
_MISSING_IN_FILES += [
    sign + word for word in ("NaN", "nan", "1.#IND", "1.#QNAN") for sign in ("", "-")
]


@dataclasses.dataclass
class Number1(Scaled):
    kind = "number"
    served_dtype = "float64"

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return self.scaled(_as_numbers(_as_read(values)))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return self.scaled(values)


@dataclasses.dataclass
class Date1(Timeline):
    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return self.scaled(_as_seconds(_as_read(values)))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        import tensorflow as tf

        dates, missing = tf.strings.strip(values), tf.constant(np.nan, tf.float64)
        return self.scaled(tf.where(dates == "", missing, _tensor_seconds(dates, self.name)))


@dataclasses.dataclass
class Category1(Coded):
    ignores_case: bool

    def names_in(self, values: pd.Series) -> pd.Series:
        names = _as_names(_as_read(values))
        if not self.ignores_case:
            return names
        # Format 1 ran on pandas 3, whose text is Arrow's. Python would lower İ and Σ otherwise.
        lowered = compute.utf8_lower(pyarrow.array(names, pyarrow.large_string()))
        return pd.Series(lowered.to_pylist(), dtype=object)

    def unseen(self, values: pd.Series) -> pd.Series:
        """It cannot hide a name, so it learns none that is rare."""
        counts = super().unseen(values)
        return counts[counts > FEW_ROWS]

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        names = self.names_in(values)
        return [np.where(names == "", np.nan, pd.Index(self.categories).get_indexer(names) + 1)]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        import tensorflow as tf

        names = tf.strings.strip(values)
        lowered = tf.strings.lower(TensorOps.rewrite(names, _AS_ARROW_LOWERS), "utf-8")
        if self.ignores_case:
            names = lowered
        else:
            names = tf.where(tf.strings.regex_full_match(lowered, "true|false"), lowered, names)
        matches = tf.cast(names[:, None] == tf.constant(["", *self.categories]), tf.float64)
        code = tf.linalg.matvec(matches, np.r_[-1.0, np.arange(len(self.categories)) + 1])
        return [tf.where(code < 0, tf.constant(np.nan, tf.float64), code)]


def _as_read(values: pd.Series) -> pd.Series:
    """The reader of text files decided what was missing, and what a comma meant."""
    if SEPARATOR not in values.attrs:
        return values
    read = values.mask(values.isin(_MISSING_IN_FILES))
    if values.attrs[SEPARATOR] == ";":
        return read.str.replace(r"^([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", regex=True)
    return read


def _as_names(column: pd.Series) -> pd.Series:
    """One spelling for each value, whatever its dtype, and "" for a missing one."""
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
    """Whole seconds since 1970. A time with no zone counts as UTC."""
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
    """Each distinct way in which one format reads every cell."""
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
    import tensorflow as tf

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
