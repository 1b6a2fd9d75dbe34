"""Columns of categories."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import hidden_names
from keras_boostres.tabular.columns.category_format import TRUTH_VALUES, CategoryFormat
from keras_boostres.tabular.columns.column import MANY_LEVELS, Column
from keras_boostres.tabular.columns.texts import InArrays, InTensors, Texts, distinct_texts, hashed

MAX_CATEGORIES = 100  # the most frequent get a code; target statistics know them all
MAX_LEVELS = 20_000_000


@dataclasses.dataclass
class Coded(Column):
    """One feature: 1 + the value's index in `categories`, or 0 if it is not there."""

    kind = "category"

    categories: list[str]

    def names_in(self, values: pd.Series) -> pd.Series:
        raise NotImplementedError

    def spell(self, part: int, value: float) -> str:
        is_known = 0 < value <= len(self.categories)
        return hidden_names.shown(self.categories[int(value) - 1]) if is_known else "other"

    def unseen(self, values: pd.Series) -> pd.Series:
        return self.names_in(values)[self.encode(values)[0] == 0].value_counts()

    def learn(self, name: str, rows: int) -> int:
        self.categories.append(name)
        return len(self.categories)


@dataclasses.dataclass
class Category(Coded, CategoryFormat):
    """The first `num_frequent` categories were frequent in training, of its `num_levels`."""

    num_frequent: int
    num_levels: int = 0

    @classmethod
    def fit(cls, values: pd.Series, levels: Sequence[Any] = ()) -> Self:
        """Each of `levels` gets a code, however rare it is."""
        column = cls(values.name, [], 0, **vars(CategoryFormat.of(values, levels)))
        counts = column.unseen(values).sort_index()
        if len(counts) > MAX_LEVELS:
            raise ValueError(
                f"Column {values.name!r} has {len(counts):,} levels, over the limit of "
                f"{MAX_LEVELS:,}."
            )
        column.num_levels = len(counts)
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

    @property
    def num_keys(self) -> int:
        return 1

    @property
    def has_many_levels(self) -> bool:
        return self.num_levels > MANY_LEVELS

    def keys(self, values: pd.Series) -> np.ndarray:
        cells, indices = distinct_texts(values)
        return self._keys(self._levels(InArrays, cells)).numpy()[indices]

    def keys_tensor(self, values: Tensor) -> Tensor:
        return self._keys(self._levels(InTensors, values))

    def unseen(self, values: pd.Series) -> pd.Series:
        """Where most levels have no code, the statistics alone learn new ones."""
        return super().unseen(values[: 0 if self.num_levels > MAX_CATEGORIES else None])

    def learn(self, name: str, rows: int) -> int:
        (stored,) = self._with_rare_hidden([name], np.array([rows]))
        return super().learn(stored, rows)

    def drop_lone_levels(self, feature: np.ndarray, keep_codes: bool) -> np.ndarray:
        frequent = self.categories[: self.num_frequent]
        shared = list(itertools.compress(frequent, self._counts(feature) > 1))
        others = sorted(set(self.categories) - set(shared))
        kept = shared + [name for name in others if keep_codes or name in TRUTH_VALUES]
        new_codes = np.r_[0, pd.Index(kept).get_indexer(self.categories) + 1]
        self.categories, self.num_frequent = kept, len(shared)
        return np.where(feature > 0, new_codes[np.nan_to_num(feature).astype(int)], feature)

    def hide_rare_names(self, feature: np.ndarray) -> None:
        self.categories = self._with_rare_hidden(self.categories, self._counts(feature))

    def describe(self) -> str:
        return f"category of {self.num_levels or len(self.categories):,} levels"

    def identifies_rows(self, values: pd.Series) -> bool:
        return True

    def _counts(self, feature: np.ndarray) -> np.ndarray:
        """Count the rows of each of `categories`."""
        codes = np.nan_to_num(feature).astype(int)
        return np.bincount(codes, minlength=len(self.categories) + 1)[1:]

    def _levels(self, ops: Texts, cells: Any) -> Any:
        """Each cell's one name, with "" for missing."""
        names = self.names(ops, cells)
        codes = self.spellings({name: code for code, name in enumerate(self.categories, 1)})
        aliases = collections.defaultdict[str, dict[str, float]](dict)
        for name in codes.keys() - set(self.categories):
            aliases["" if np.isnan(codes[name]) else self.categories[int(codes[name]) - 1]][
                name
            ] = 1
        for level, alike in aliases.items():
            names = ops.where(ops.look_up(names, alike, 0) > 0, level, names)
        return names

    def _keys(self, levels: Any) -> Tensor:
        import tensorflow as tf

        return tf.expand_dims(hashed(levels), 1)

    def _codes(self, ops: Texts, cells: Any) -> Any:
        codes: dict[str, float] = {name: code for code, name in enumerate(self.categories, 1)}
        return hidden_names.look_up(ops, self.names(ops, cells), self.spellings(codes), 0)
