"""Raw columns as one float32 matrix."""

import dataclasses
import re
import warnings
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres.tabular import cells
from keras_boostres.tabular.frames import find_column

MAX_COLUMNS = 2000
MAX_CATEGORIES = 100  # a column keeps its most frequent ones
MAX_CATEGORIES_IN_ALL = 5000
SPARE_CATEGORIES = 64  # for all columns together, to be learnt after `fit`

# A date is also read as its place in the day, the week and the year. 0 is the date itself.
_DATE_PERIODS = {0: "", 86_400: " (day)", 604_800: " (week from Thursday)", 31_556_952: " (year)"}
_IDENTIFIER_NAME = re.compile(r"(^|[\W_])(id|Id|ID|index|key)$|[a-z]I[dD]$")


@dataclasses.dataclass
class Column:
    """A category becomes one feature: 1 + its place in `categories`, or 0 if it is not there.

    A number or date becomes `(value % period - center) / scale` for each of `scalings`, computed
    in float64. Missing values are NaN.
    """

    name: str
    kind: str
    scalings: list[list[float]] = dataclasses.field(default_factory=list)
    categories: list[str] = dataclasses.field(default_factory=list)
    ignores_case: bool = False

    def names_in(self, values: pd.Series) -> pd.Series:
        names = cells.as_names(values)
        return names.str.lower() if self.ignores_case else names

    def numbers_in(self, values: pd.Series) -> np.ndarray:
        return cells.as_seconds(values) if self.kind == "date" else cells.as_numbers(values)

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        if self.kind != "category":
            return self.scaled(self.numbers_in(values))
        names = self.names_in(values)
        return [np.where(names == "", np.nan, pd.Index(self.categories).get_indexer(names) + 1)]

    def scaled(self, numbers: Any) -> list[Any]:
        """Takes a float64 array, or in an export a float64 tensor."""
        return [
            ((numbers % period if period else numbers) - center) / scale
            for period, center, scale in self.scalings
        ]


@dataclasses.dataclass
class ColumnEncoder:
    columns: list[Column]
    spare_categories: int = SPARE_CATEGORIES

    @classmethod
    def fit(cls, table: pd.DataFrame, categorical: Collection[str], has_names: bool) -> Self:
        if table.shape[1] > MAX_COLUMNS:
            raise ValueError(
                f"The table has {table.shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}."
            )
        columns, identifiers = [], []
        for name, values in table.items():
            kind = "category" if name in categorical else cells.infer_kind(values)
            if has_names and name not in categorical and _is_identifier(values, kind):
                identifiers.append(name)
            else:
                columns.append(_fit_column(values, kind))
        if not columns:
            raise ValueError(f"Every column identifies its row, and none is left: {identifiers}.")
        if identifiers:
            warnings.warn(f"Left out, as identifiers of rows: {identifiers}.", stacklevel=2)
        if (count := sum(len(column.categories) for column in columns)) > MAX_CATEGORIES_IN_ALL:
            raise ValueError(
                f"The columns have {count:,} frequent categories in all, and the limit is "
                f"{MAX_CATEGORIES_IN_ALL:,}."
            )
        return cls(columns)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls([Column(**column) for column in stored["columns"]], stored["spare_categories"])

    @property
    def sources(self) -> list[Column]:
        """The column behind each feature."""
        return [column for column, _ in self._scalings]

    @property
    def feature_names(self) -> list[str]:
        return [column.name + _DATE_PERIODS[period] for column, (period, _, _) in self._scalings]

    def spell(self, feature: int, value: float) -> str:
        """An encoded value, as the raw column would show it."""
        column, (period, center, scale) = self._scalings[feature]
        if column.kind == "category":
            return column.categories[int(value) - 1] if 0 < value < np.inf else "other"
        number = center + scale * float(value)
        if column.kind != "date":
            return f"{number:.6g}"
        if period:
            return f"{number / period:.0%} through"
        return str(np.datetime64(round(number), "s")).replace("T", " ")

    @property
    def _scalings(self) -> list[tuple[Column, Any]]:
        return [(c, scaling) for c in self.columns for scaling in c.scalings or [[0, 0, 1]]]

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        features = np.empty((len(table), len(self.sources)), "float32")
        parts = (part for column in self.columns for part in column.encode(_values(table, column)))
        for index, part in enumerate(parts):
            features[:, index] = np.clip(part, -1e30, 1e30)
        return features

    def learn_categories(self, table: pd.DataFrame) -> list[tuple[int, int]]:
        """Add unseen categories, the most frequent first. Returns each one's (feature, code)."""
        unseen = [
            (count, feature, name)
            for feature, column in enumerate(self.sources)
            if column.kind == "category"
            for name, count in column.names_in(_values(table, column)).value_counts().items()
            if name and name not in column.categories
        ]
        learnt = []
        for _, feature, name in sorted(unseen, reverse=True)[: self.spare_categories]:
            categories = self.sources[feature].categories
            categories.append(name)
            learnt.append((feature, len(categories)))
        self.spare_categories -= len(learnt)
        if len(learnt) < len(unseen):
            warnings.warn(
                f"A model has room for {SPARE_CATEGORIES} new categories; further ones count as "
                "rare. Fit again to learn them.",
                stacklevel=2,
            )
        return learnt


def _values(table: pd.DataFrame, column: Column) -> pd.Series:
    return table[find_column(column.name, table.columns)]


def _is_identifier(values: pd.Series, kind: str) -> bool:
    if len(values) < 50 or kind == "date" or values.nunique() < 0.98 * len(values):
        return False
    if kind == "category":
        return True
    numbers = cells.as_numbers(values)
    counts_rows = numbers.min() in (0, 1) and (np.diff(numbers) == 1).all()
    return counts_rows or bool(_IDENTIFIER_NAME.search(values.name) and (numbers % 1 == 0).all())


def _fit_column(values: pd.Series, kind: str) -> Column:
    column = Column(values.name, kind)
    if kind == "category":
        # "Oslo" and "OSLO" are one city, but codes such as "m" and "M" may differ on purpose.
        codes = {name for name in cells.as_names(values).unique() if len(name) <= 2}
        column.ignores_case = len(codes) == len({code.lower() for code in codes})
        counts = column.names_in(values).value_counts().drop("", errors="ignore").sort_index()
        if len(counts) > 10:
            counts = counts[counts >= 3]
        column.categories = sorted(counts.nlargest(MAX_CATEGORIES).index)
        return column
    numbers = column.numbers_in(values)
    numbers = numbers[~np.isnan(numbers)] if not np.isnan(numbers).all() else np.zeros(1)
    for period in _DATE_PERIODS if kind == "date" else [0]:
        low, q1, median, q3, high = np.quantile(
            numbers % period if period else numbers, [0, 0.25, 0.5, 0.75, 1]
        )
        column.scalings.append([period, float(median), float(q3 - q1 or (high - low) / 2 or 1)])
    return column
