"""Columns that had no value in training."""

import dataclasses
import warnings
from typing import Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.column import Column
from keras_boostres.tabular.columns.texts import InArrays, distinct_texts


@dataclasses.dataclass
class Empty(Column):
    """Always missing: the model has learnt nothing of any value that arrives later."""

    kind = "number"
    served_dtype = "float64"

    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        words = [*missing.ALWAYS, "na"]
        cells = (distinct_texts(part.dropna())[0] for part in (values.iloc[:100], values))
        if not all(np.isin(InArrays.fold(texts), words).all() for texts in cells):
            return None
        warnings.warn(f"Column {values.name!r} is empty, so the model ignores it.", stacklevel=2)
        return cls(values.name)

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return [np.full(len(values), np.nan)]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [values * np.nan]

    def describe(self) -> str:
        return "empty, and ignored"

    def spell(self, part: int, value: float) -> str:
        return "missing"
