"""Columns of categories."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import missing, string_ops
from keras_boostres.tabular.columns.column import MANY_LEVELS, Column
from keras_boostres.tabular.columns.string_ops import (
    NumpyOps,
    StringOps,
    TensorOps,
    distinct_texts,
    hashed,
)
from keras_boostres.tabular.rare_values import FEW_ROWS

# What a change of dtype adds to a value.
_DTYPE_MARKS = [(r"^(-?\d+)[.,]0$", r"\1"), (r"^(\d{4}-\d\d-\d\d)[ tT]00:00:00$", r"\1")]
_NUMERALS = [
    (r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2"),
    (r"^(-?)0+(\d+(?:\.\d*)?)$", r"\1\2"),
    (r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0+)$", r"\1\2"),
]
_FULL_STOP = [(r"(\pL)\.$", r"\1")]
_BOOLEANS = [("false", "true"), ("0", "1"), ("f", "t"), ("no", "yes"), ("n", "y")]
TRUTH_VALUES = {word for pair in _BOOLEANS for word in pair}


@dataclasses.dataclass(kw_only=True)
class CategoryFormat:
    """Names ignore dtype, padding, letter case and Unicode form, unless training needs them.

    Attributes:
        cased: The names, in lower case, whose letter case tells values apart, as in m and M.
        keeps_zeros: Whether zeros do, as in 01 and 1, or 1.1 and 1.10.
        ignores_full_stop: Whether a full stop after a name's last letter makes no difference.
        missing_words: The names that mean a missing value.
    """

    cased: list[str] = dataclasses.field(default_factory=list)
    keeps_zeros: bool = False
    ignores_full_stop: bool = False
    missing_words: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, values: pd.Series, levels: Sequence[Any] = ()) -> Self:
        """`levels` are known to differ from each other, and not to be missing."""
        cells, indices = distinct_texts(values)
        declared = distinct_texts(pd.Series(levels, dtype=object))[0][:-1]
        exact = set(NumpyOps.fold(np.r_[cells[np.unique(indices)], declared], ignore_case=False))
        # "Oslo" and "OSLO" are one city, but codes such as "m" and "M" may differ on purpose.
        codes = [name for name in exact if len(name) <= 2 and name.lower() not in ("no", "na")]
        written = cls(
            cased=sorted({*_repeated(codes), *_repeated(set(declared))}), keeps_zeros=True
        )
        names = set(written.names(NumpyOps, np.array(list(exact), object)))
        merged = NumpyOps.rewrite(np.array(list(names), object), _NUMERALS)
        written.keeps_zeros = len(set(merged)) < len(names)
        merged = NumpyOps.rewrite(np.array(list(names), object), _FULL_STOP)
        written.ignores_full_stop = len(set(merged)) == len(names)

        categories = names - set(missing.ALWAYS)
        if categories == names:  # then NA is how this column says that a value is missing
            categories -= {"na"}
        categories |= set(NumpyOps.fold(declared)) - {""}
        written.missing_words = sorted({*missing.ALWAYS, *missing.UNLESS_A_CATEGORY} - categories)
        return written

    def names(self, ops: StringOps, cells: Any) -> Any:
        names = ops.fold(cells)
        if self.cased:
            is_cased = string_ops.is_among(ops, names, self.cased)
            names = ops.where(is_cased, ops.fold(cells, ignore_case=False), names)
        numerals = [] if self.keeps_zeros else _NUMERALS
        return ops.rewrite(names, _DTYPE_MARKS + numerals + _FULL_STOP * self.ignores_full_stop)

    def spellings(self, codes: dict[str, float]) -> dict[str, float]:
        """`codes`, and those of the other names that mean the same or nothing."""
        others = dict.fromkeys(self.missing_words, np.nan)
        for no, yes in _BOOLEANS:
            if codes.keys() == {no, yes}:
                others |= {words[0]: codes[no] for words in _BOOLEANS}
                others |= {words[1]: codes[yes] for words in _BOOLEANS}
        for name, code in codes.items():
            if name[1:].startswith("00000") and name.isdecimal() and not int(name[1:]):
                others[f"{int(name):.0e}"] = code  # R writes 100000 as 1e+05
        return others | codes

    def _with_rare_hidden(self, names: list[str], counts: np.ndarray) -> list[str]:
        """Hide those of the `names` that few rows have, and `cased`, which is never shown.

        A truth value names nobody, and its other spellings are found from its text.
        """
        self.cased = string_ops.hide(self.cased)
        return [
            name if count > FEW_ROWS or name in TRUTH_VALUES else hidden
            for name, hidden, count in zip(names, string_ops.hide(names), counts, strict=True)
        ]


def _repeated(names: Any) -> list[str]:
    folded = pd.Series(NumpyOps.fold(np.array(list(names), object)))
    return folded[folded.duplicated()].tolist()


MAX_CATEGORIES = 100  # the most frequent get a code; target statistics know them all
MAX_LEVELS = 20_000_000


@dataclasses.dataclass
class Coded(Column):
    """One feature: 1 + the value's index in `categories`, or 0 if it is not there."""

    kind = "category"

    categories: list[str]

    def names_in(self, values: pd.Series) -> pd.Series:
        raise NotImplementedError

    def format_cell(self, part: int, value: float) -> str:
        is_known = 0 < value <= len(self.categories)
        return string_ops.shown(self.categories[int(value) - 1]) if is_known else "other"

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
        return pd.Series(self.names(NumpyOps, cells)[indices], dtype=object)

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        cells, indices = distinct_texts(values)
        return [self._codes(NumpyOps, cells)[indices]]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [self._codes(TensorOps, values)]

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
        return self._keys(self._levels(NumpyOps, cells)).numpy()[indices]

    def keys_tensor(self, values: Tensor) -> Tensor:
        return self._keys(self._levels(TensorOps, values))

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

    def _levels(self, ops: StringOps, cells: Any) -> Any:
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

    def _codes(self, ops: StringOps, cells: Any) -> Any:
        codes: dict[str, float] = {name: code for code, name in enumerate(self.categories, 1)}
        return string_ops.look_up(ops, self.names(ops, cells), self.spellings(codes), 0)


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
        return cls(values.name, written.names(NumpyOps, cells)[indices].tolist(), **vars(written))

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        cells, indices = distinct_texts(values)
        return [self._ranks(NumpyOps, cells)[indices]]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [self._ranks(TensorOps, values)]

    def describe(self) -> str:
        return f"ordered category of {len(self.levels):,} levels"

    def format_cell(self, part: int, value: float) -> str:
        return string_ops.shown(self.levels[self._indices(value)])

    def hide_rare_names(self, feature: np.ndarray) -> None:
        counts = np.bincount(self._indices(feature[~np.isnan(feature)]), minlength=len(self.levels))
        self.levels = self._with_rare_hidden(self.levels, counts)

    def _indices(self, ranks: Any) -> Any:
        """Return the index of the last level at or below each rank."""
        return np.maximum(np.searchsorted(self._steps, ranks + 1e-6, "right") - 1, 0)

    @property
    def _steps(self) -> np.ndarray:
        return np.linspace(-1, 1, len(self.levels))

    def _ranks(self, ops: StringOps, cells: Any) -> Any:
        ranks = dict(zip(self.levels, self._steps.tolist(), strict=True))
        return string_ops.look_up(ops, self.names(ops, cells), self.spellings(ranks), np.nan)
