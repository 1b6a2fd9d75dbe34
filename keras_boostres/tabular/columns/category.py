"""Columns of categories."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd

from keras_boostres._utils.typing import Tensor
from keras_boostres.tabular.columns import cells
from keras_boostres.tabular.columns.column import Column

MAX_CATEGORIES = 100  # a column keeps its most frequent ones


@dataclasses.dataclass
class Category(Column):
    """One feature: 1 + the value's index in `categories`, or 0 if it is not there."""

    kind = "category"

    categories: list[str]
    ignores_case: bool

    @classmethod
    def fit(cls, values: pd.Series) -> Self:
        # "Oslo" and "OSLO" are one city, but codes such as "m" and "M" may differ on purpose.
        codes = {name for name in cells.as_names(values).unique() if len(name) <= 2}
        column = cls(values.name, [], len(codes) == len({code.lower() for code in codes}))
        counts = column.unseen(values).sort_index()
        if len(counts) > 10:
            counts = counts[counts >= 3]
        column.categories = sorted(counts.nlargest(MAX_CATEGORIES).index)
        return column

    def names_in(self, values: pd.Series) -> pd.Series:
        names = cells.as_names(values)
        return names.str.lower() if self.ignores_case else names

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        names = self.names_in(values)
        return [np.where(names == "", np.nan, pd.Index(self.categories).get_indexer(names) + 1)]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        import tensorflow as tf

        names = tf.strings.strip(values)
        lowered = tf.strings.lower(names, "utf-8")
        if self.ignores_case:
            names = lowered
        else:
            names = tf.where(tf.strings.regex_full_match(lowered, "true|false"), lowered, names)
        matches = tf.cast(names[:, None] == tf.constant(["", *self.categories]), tf.float64)
        code = tf.linalg.matvec(matches, np.r_[-1.0, np.arange(len(self.categories)) + 1])
        return [tf.where(code < 0, tf.constant(np.nan, tf.float64), code)]

    @property
    def num_codes(self) -> int:
        return len(self.categories)

    def spell(self, part: int, value: float) -> str:
        return self.categories[int(value) - 1] if 0 < value < np.inf else "other"

    def identifies_rows(self, values: pd.Series) -> bool:
        return True

    def unseen(self, values: pd.Series) -> pd.Series:
        return self.names_in(values).value_counts().drop(["", *self.categories], errors="ignore")

    def learn(self, name: str) -> int:
        self.categories.append(name)
        return len(self.categories)
