"""How the cells of a table become the numbers and labels that imported trees were fitted on.

The rules are those of every other column. But the trees declare each column's kind and its labels,
and they say nothing of how its numbers were written.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns.category import Category, Ordinal
from keras_boostres.tabular.columns.number import Number
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.string_ops import NumpyOps
from keras_boostres.trees.categories import codes_by_label
from keras_boostres.trees.frames import Source

_GROUPED_DIGITS = r"-?[1-9]\d{0,2}(?:[.,'\s]\d{3})+"
_HIDING_SCALE = 2.0**64  # divided by this, numbers are all 0 to a network, and yet keep their order


def read_numbers(values: pd.Series, source: Source) -> np.ndarray:
    """Return float64 numbers. A cell such as 2.509 is refused unless its file shows its meaning."""
    if source.separator == ";":  # such files are written with either decimal mark
        source = source._replace(separator=None)
    unknown = NumberFormat(decimal_mark=None, follows_file=True, takes_infinity=True)
    return unknown.read(values, source)


def read_codes(values: pd.Series, labels: Sequence[Any], source: Source) -> np.ndarray:
    """Return the position of each cell's label, or -1 if it is missing or, with a warning, unseen.

    A cell is the label that it equals, or else the only one of its name, as 01067 is 1067.
    """
    if values.dtype == object and pd.api.types.infer_dtype(labels) == "integer":
        is_grouped = values.astype(str).str.fullmatch(_GROUPED_DIGITS).to_numpy(bool)
        if is_grouped.any():
            values = values.copy()
            values[is_grouped] = read_numbers(values[is_grouped], source)
    if source.separator:  # the blanks that follow a separator are not read
        stripped = {label.lstrip(" ") for label in map(str, labels) if label.startswith(" ")}
        reason = "which the trees know both with and without a blank before it. Use Parquet."
        is_doubtful = values.isin(stripped & set(labels)).to_numpy()
        NumpyOps.refuse(is_doubtful, values, values.name, reason)
    with warnings.catch_warnings(action="ignore"):  # its warning would count the respelt cells
        exact = codes_by_label(values, labels)
    known = pd.Series(labels, dtype=object)
    category = Category.fit(known, levels=labels)
    (names,) = category.encode(values, source)
    unique = pd.Series(category.encode(known)[0]).dropna().drop_duplicates(keep=False)
    alike = pd.Series(unique.index, unique).reindex(names, fill_value=-1)
    codes = np.where(np.isnan(exact), alike, exact).astype(int)
    if len(unseen := values[(codes < 0) & ~np.isnan(names)].unique()):
        warnings.warn(
            f"Column {values.name!r} holds categories that the trees do not know, such as "
            f"{list(map(str, unseen[:3]))}. The trees take them as missing.",
            stacklevel=2,
        )
    return codes


def number_column(values: pd.Series, source: Source) -> Number:
    """Return the column that gives an estimator the numbers which its trees take."""
    numbers = pd.Series(read_numbers(values, source), name=values.name)
    finite = numbers.mask(np.isinf(numbers))
    column = Number.fit(finite)
    assert column is not None
    column.takes_infinity = True
    if finite.nunique() <= 1:  # the trees know its other values, and no network can learn them
        column.scalings[0][2] = _HIDING_SCALE
    return column


def labelled_column(
    values: pd.Series, labels: Sequence[Any], source: Source, *, is_ordered: bool
) -> Category | Ordinal:
    """Return the column that gives an estimator the labels which its trees take."""
    known = pd.Series(labels, dtype=object, name=values.name)
    # Spelt as their labels, the cells cannot make the column tell 01067 from 1067.
    respelt = known.reindex(read_codes(values, labels, source)).set_axis(values.index)
    respelt = respelt.mask(respelt.isna(), values.to_numpy(object))
    ordered = known.astype(pd.CategoricalDtype(known, ordered=True))
    column = Ordinal.fit(ordered) if is_ordered else Category.fit(respelt, levels=labels)
    assert column is not None
    (actual,), (wanted,) = column.encode(values), column.encode(respelt)
    is_misread = ~np.isclose(actual, wanted, rtol=0, equal_nan=True)
    reason = "which an estimator does not read as the trees' label. Write that as in training."
    NumpyOps.refuse(is_misread, values, values.name, reason)
    if (is_merged := column.names_in(known).duplicated(keep=False)).any():
        raise ValueError(
            f"The trees tell apart {known[is_merged].tolist()[:4]} in {values.name!r}, which an "
            "estimator reads as one category. Merge such labels, and fit the trees again."
        )
    return column
