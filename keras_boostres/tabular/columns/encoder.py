"""Raw columns as one float32 matrix."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns import KINDS, Category, Column
from keras_boostres.tabular.frames import find_column

MAX_COLUMNS = 2000
MAX_CATEGORIES_IN_ALL = 5000
SPARE_CATEGORIES = 64  # for all columns together, to be learnt after `fit`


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
            column = Category.fit(values) if name in categorical else _fit_column(values)
            if has_names and name not in categorical and _is_identifier(column, values):
                identifiers.append(name)
            else:
                columns.append(column)
        if not columns:
            raise ValueError(f"Every column identifies its row, and none is left: {identifiers}.")
        if identifiers:
            warnings.warn(f"Left out, as identifiers of rows: {identifiers}.", stacklevel=2)
        if (count := sum(column.num_codes or 0 for column in columns)) > MAX_CATEGORIES_IN_ALL:
            raise ValueError(
                f"The columns have {count:,} frequent categories in all, and the limit is "
                f"{MAX_CATEGORIES_IN_ALL:,}."
            )
        return cls(columns)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        kinds, columns = {kind.kind: kind for kind in KINDS}, []
        for fields in stored["columns"]:
            kind = kinds[fields["kind"]]
            names = [field.name for field in dataclasses.fields(kind)]
            columns.append(kind(**{name: fields[name] for name in names}))
        return cls(columns, stored["spare_categories"])

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "columns": [column.to_dict() for column in self.columns]}

    @property
    def sources(self) -> list[Column]:
        """The column behind each feature."""
        return [column for column in self.columns for _ in column.feature_names]

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    def spell(self, feature: int, value: float) -> str:
        """An encoded value, as the raw column would show it."""
        column = self.sources[feature]
        return column.spell(feature - self.sources.index(column), value)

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
            for name, count in column.unseen(_values(table, column)).items()
        ]
        learnt = [
            (feature, self.sources[feature].learn(name))
            for _, feature, name in sorted(unseen, reverse=True)[: self.spare_categories]
        ]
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


def _fit_column(values: pd.Series) -> Column:
    return next(column for kind in KINDS if (column := kind.fit(values)))


def _is_identifier(column: Column, values: pd.Series) -> bool:
    is_distinct = len(values) >= 50 and values.nunique() >= 0.98 * len(values)
    return is_distinct and column.identifies_rows(values)
