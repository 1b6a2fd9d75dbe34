"""Columns of ordered categories."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import hidden_names
from keras_boostres.tabular.columns.category_format import CategoryFormat
from keras_boostres.tabular.columns.column import Column
from keras_boostres.tabular.columns.texts import InArrays, InTensors, Texts, distinct_texts


@dataclasses.dataclass
class Ordinal(Column, CategoryFormat):
    """One feature: the value's rank among `levels`, from -1 to 1. An unseen value is missing."""

    kind = "category"

    levels: list[str]

    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        if not getattr(values.dtype, "ordered", False):
            return None
        levels = values.cat.categories
        written = CategoryFormat.of(values, levels)
        cells, indices = distinct_texts(pd.Series(levels, dtype=object))
        return cls(values.name, written.names(InArrays, cells)[indices].tolist(), **vars(written))

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        cells, indices = distinct_texts(values)
        return [self._ranks(InArrays, cells)[indices]]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [self._ranks(InTensors, values)]

    def describe(self) -> str:
        return f"ordered category of {len(self.levels):,} levels"

    def spell(self, part: int, value: float) -> str:
        return hidden_names.shown(self.levels[self._indices(value)])

    def hide_rare_names(self, feature: np.ndarray) -> None:
        counts = np.bincount(self._indices(feature[~np.isnan(feature)]), minlength=len(self.levels))
        self.levels = self._with_rare_hidden(self.levels, counts)

    def _indices(self, ranks: Any) -> Any:
        """Return the index of the last level at or below each rank."""
        return np.maximum(np.searchsorted(self._steps, ranks + 1e-6, "right") - 1, 0)

    @property
    def _steps(self) -> np.ndarray:
        return np.linspace(-1, 1, len(self.levels))

    def _ranks(self, ops: Texts, cells: Any) -> Any:
        ranks = dict(zip(self.levels, self._steps.tolist(), strict=True))
        return hidden_names.look_up(ops, self.names(ops, cells), self.spellings(ranks), np.nan)
