"""Columns of categories."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._utils.typing import Tensor
from keras_boostres.tabular.columns.category_format import CategoryFormat
from keras_boostres.tabular.columns.column import Column
from keras_boostres.tabular.columns.texts import InArrays, InTensors, Texts, distinct_texts

MAX_CATEGORIES = 100  # a column keeps its most frequent ones


@dataclasses.dataclass
class Coded(Column):
    """One feature: 1 + the value's index in `categories`, or 0 if it is not there."""

    kind = "category"

    categories: list[str]

    def names_in(self, values: pd.Series) -> pd.Series:
        raise NotImplementedError

    def spell(self, part: int, value: float) -> str:
        return self.categories[int(value) - 1] if 0 < value <= len(self.categories) else "other"

    def unseen(self, values: pd.Series) -> pd.Series:
        return self.names_in(values)[self.encode(values)[0] == 0].value_counts()

    def learn(self, name: str) -> int:
        self.categories.append(name)
        return len(self.categories)


@dataclasses.dataclass
class Category(Coded, CategoryFormat):
    """The first `num_frequent` categories were frequent in training."""

    num_frequent: int

    @classmethod
    def fit(cls, values: pd.Series, levels: Sequence[Any] = ()) -> Self:
        """Each of `levels` gets a code, however rare it is."""
        column = cls(values.name, [], 0, **vars(CategoryFormat.of(values, levels)))
        counts = column.unseen(values).sort_index()
        if len(counts) > 10:
            counts = counts[counts >= 3]
        frequent = sorted(counts.nlargest(MAX_CATEGORIES).index)
        declared = set(column.names_in(pd.Series(levels, dtype=object))) - {"", *frequent}
        column.categories, column.num_frequent = frequent + sorted(declared), len(frequent)
        return column

    def names_in(self, values: pd.Series) -> pd.Series:
        cells, indices = distinct_texts(values)
        return pd.Series(self.names(InArrays, cells)[indices], dtype=object)

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        cells, indices = distinct_texts(values)
        return [self._codes(InArrays, cells)[indices]]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [self._codes(InTensors, values)]

    @property
    def num_codes(self) -> int:
        return self.num_frequent

    def identifies_rows(self, values: pd.Series) -> bool:
        return True

    def _codes(self, ops: Texts, cells: Any) -> Any:
        codes: dict[str, float] = {name: code for code, name in enumerate(self.categories, 1)}
        return ops.look_up(self.names(ops, cells), self.spellings(codes), 0)
