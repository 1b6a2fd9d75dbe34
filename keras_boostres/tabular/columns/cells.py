"""A column's cells as numbers, dates or category names."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

_DATE = r"(\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|.*[A-Za-z]{3}.*\b\d{4}\b|\d\d?-[A-Za-z]{3}-\d\d\b).*"
_FORMATTED_NUMBER = "[-+]?[$€£]? ?[0-9,.'\\s\u00a0\u202f]*[0-9] ?[%€]?"
_BLANKS = " \t\r\n"


def infer_kind(column: pd.Series) -> str:
    """Whether a column is a "number", a "date" or a "category"."""
    if isinstance(column.dtype, pd.CategoricalDtype) or types.is_bool_dtype(column):
        return "category"
    if types.is_datetime64_any_dtype(column):
        return "date"
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return "number"
    texts = as_names(column)
    texts = texts[texts != ""]
    is_number = pd.to_numeric(texts, errors="coerce").notna()
    if is_number.all():
        return "category" if texts.str.match(r"0\d").any() else "number"  # 01234 is a code
    is_date = texts.str.fullmatch(_DATE)
    if is_date.mean() > 0.9 and _date_readings(texts[is_date]):
        if is_date.all():
            return "date"
        raise _stray_text(column, "dates", texts[~is_date].iloc[0])
    looks_numeric = is_number | texts.str.fullmatch(_FORMATTED_NUMBER)
    if looks_numeric.mean() > 0.95 and texts.nunique() > 20:
        raise _stray_text(column, "numbers", texts[~is_number].iloc[0])
    return "category"


def _stray_text(column: pd.Series, kind: str, text: str) -> ValueError:
    return ValueError(
        f"Column {column.name!r} looks like {kind}, but holds {text!r}. Write plain {kind}, with "
        "missing ones blank, or list the column as categorical."
    )


def as_names(column: pd.Series) -> pd.Series:
    """One spelling for each value, whatever its dtype, and "" for a missing one."""
    codes, values = pd.factorize(column)
    names = np.array([*map(_name, values), ""], object)
    return pd.Series(names[codes], dtype=str)


def as_numbers(column: pd.Series) -> np.ndarray:
    if types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    elif not types.is_numeric_dtype(column):
        texts = as_names(column).replace("", None)
        try:
            column = texts.astype("float64").rename(column.name)
        except ValueError as error:
            raise ValueError(f"Column {column.name!r} must hold numbers: {error}.") from error
    values = column.to_numpy("float64", na_value=np.nan)
    if np.isinf(values).any():
        raise ValueError(f"Column {column.name!r} holds an infinite value. Make it missing.")
    return values


def as_seconds(column: pd.Series) -> np.ndarray:
    """Whole seconds since 1970. A time with no zone counts as UTC."""
    if types.is_datetime64_any_dtype(column):
        dates = pd.to_datetime(column, utc=True)
    else:
        readings = _date_readings(as_names(column))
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
