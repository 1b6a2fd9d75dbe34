"""Columns of categories, with or without an order."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.column import StringColumn
from keras_boostres.tabular.columns.rare_values import FEW_ROWS
from keras_boostres.tabular.columns.string_ops import (
    NumpyOps,
    StringOps,
    TensorOps,
    display_name,
    distinct_texts,
    hash_texts,
    hide_names,
    is_among,
    look_up_names,
)
from keras_boostres.trees.frames import IN_MEMORY, Source

MANY_LEVELS = 30  # with more, a level's target encoding says more than its indicator
MAX_CATEGORIES = 100  # the most frequent levels get a code, and target encoding knows them all
MAX_LEVELS = 20_000_000  # the tables of more would not fit into a SavedModel
# Among more than a few levels, one needs several rows to be worth an indicator.
_FEW_LEVELS, _MIN_ROWS_PER_CATEGORY = 10, 3
# "Oslo" and "OSLO" are one city, but codes as short as "m" and "M" may differ on purpose.
_MAX_CASED_LENGTH = 2

# These remove what a change of dtype adds to a value.
_DTYPE_MARKS = [(r"^(-?\d+)[.,]0$", r"\1"), (r"^(\d{4}-\d\d-\d\d)[ tT]00:00:00$", r"\1")]
# These give a numeral a decimal point, and remove the zeros that do not change its value.
_NUMERALS = [
    (r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2"),
    (r"^(-?)0+(\d+(?:\.\d*)?)$", r"\1\2"),
    (r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0+)$", r"\1\2"),
]
_FULL_STOP = [(r"(\pL)\.$", r"\1")]
_MAY_BE_REWRITTEN = re.compile(r"^-?\d|\.$")  # no other name matches any of those rules
_BOOLEANS = [("false", "true"), ("0", "1"), ("f", "t"), ("no", "yes"), ("n", "y")]
_TRUTH_VALUES = {word for pair in _BOOLEANS for word in pair}


@dataclasses.dataclass(kw_only=True)
class CategoryFormat:
    """How a column writes its categories, and so which cells have the same *name*.

    A name ignores dtype, padding, letter case and Unicode form, unless training needs them to
    tell values apart.

    Attributes:
        cased: The names, in lower case, whose letter case tells values apart, as in m and M.
        keeps_zeros: Whether zeros tell values apart, as in 01 and 1, or 1.1 and 1.10.
        ignores_full_stop: Whether a full stop after a name's last letter makes no difference.
        missing_words: The names that mean a missing value.
    """

    cased: list[str] = dataclasses.field(default_factory=list)
    keeps_zeros: bool = False
    ignores_full_stop: bool = False
    missing_words: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def infer(cls, values: pd.Series, levels: Sequence[Any] = ()) -> Self:
        """Return the format of `values`. `levels` are known to be different categories."""
        cells, indices = distinct_texts(values)
        declared = distinct_texts(pd.Series(levels, dtype=object))[0][:-1]
        exact = set(NumpyOps.fold(np.r_[cells[np.unique(indices)], declared], ignore_case=False))
        codes = [n for n in exact if len(n) <= _MAX_CASED_LENGTH and n.lower() not in ("no", "na")]
        cased = sorted(_differing_in_case(codes) | _differing_in_case(set(declared)))
        inferred = cls(cased=cased, keeps_zeros=True)

        # A rule that would merge two of training's values is left out.
        names = set(inferred.names(NumpyOps, np.array(list(exact), object)))
        merged = NumpyOps.rewrite(np.array(list(names), object), _NUMERALS)
        inferred.keeps_zeros = len(set(merged)) < len(names)
        merged = NumpyOps.rewrite(np.array(list(names), object), _FULL_STOP)
        inferred.ignores_full_stop = len(set(merged)) == len(names)

        categories = names - set(missing.ALWAYS)
        if categories == names:  # then NA is how this column says that a value is missing
            categories -= {"na"}
        categories |= set(NumpyOps.fold(declared)) - {""}
        inferred.missing_words = sorted({*missing.ALWAYS, *missing.UNLESS_A_CATEGORY} - categories)
        return inferred

    def names(self, ops: StringOps, cells: Any) -> Any:
        """Return the name of each cell."""
        names = ops.fold(cells)
        if self.cased:
            is_cased = is_among(ops, names, self.cased)
            names = ops.where(is_cased, ops.fold(cells, ignore_case=False), names)
        if ops is NumpyOps and not any(map(_MAY_BE_REWRITTEN.search, names)):
            return names  # compiling the rules would take longer than all the rest
        numerals = [] if self.keeps_zeros else _NUMERALS
        return ops.rewrite(names, _DTYPE_MARKS + numerals + _FULL_STOP * self.ignores_full_stop)

    def names_in(self, values: pd.Series) -> pd.Series:
        """Return the name in each row."""
        cells, indices = distinct_texts(values)
        return pd.Series(self.names(NumpyOps, cells)[indices], dtype=object)

    def _with_synonyms(self, codes: dict[str, float]) -> dict[str, float]:
        """Add to `codes` the other names that mean the same, and with NaN those of no value."""
        synonyms = dict.fromkeys(self.missing_words, np.nan)
        for no, yes in _BOOLEANS:
            if codes.keys() == {no, yes}:
                synonyms |= {words[0]: codes[no] for words in _BOOLEANS}
                synonyms |= {words[1]: codes[yes] for words in _BOOLEANS}
        for name, code in codes.items():
            if name[1:].startswith("00000") and name.isdecimal() and not int(name[1:]):
                synonyms[f"{int(name):.0e}"] = code  # R writes 100000 as 1e+05
        return synonyms | codes

    def _hide_rare(self, names: list[str], counts: np.ndarray) -> list[str]:
        """Return `names` with those of few rows hidden, and hide `cased`, which is never shown.

        A truth value stays, because it names nobody and its synonyms are found from its text.
        """
        self.cased = hide_names(self.cased)
        return [
            name if count > FEW_ROWS or name in _TRUTH_VALUES else hidden
            for name, hidden, count in zip(names, hide_names(names), counts, strict=True)
        ]


@dataclasses.dataclass
class Category(StringColumn, CategoryFormat):
    """A column whose feature is 1 + the value's index in `categories`, or 0 if it is not there.

    Attributes:
        categories: The names that have a code.
        num_frequent: How many of them, from the first, were frequent enough for an indicator.
        num_levels: How many different values training had.
    """

    kind = "category"

    categories: list[str]
    num_frequent: int
    num_levels: int = 0

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY, levels: Sequence[Any] = ()) -> Self:
        """Return the fitted column, in which each of `levels` has a code however rare it is."""
        column = cls(values.name, [], 0, **vars(CategoryFormat.infer(values, levels)))
        counts = column.count_unseen(values, source).sort_index()
        if len(counts) > MAX_LEVELS:
            raise ValueError(
                f"Column {values.name!r} has {len(counts):,} levels, over the limit of "
                f"{MAX_LEVELS:,}."
            )
        column.num_levels = len(counts)
        if len(counts) > _FEW_LEVELS:
            counts = counts[counts >= _MIN_ROWS_PER_CATEGORY]
        frequent = sorted(counts.nlargest(MAX_CATEGORIES).index)
        declared = set(column.names_in(pd.Series(levels, dtype=object)) if len(levels) else ())
        column.categories = frequent + sorted(declared - {"", *frequent})
        column.num_frequent = len(frequent)
        return column

    def keys(self, values: pd.Series, source: Source = IN_MEMORY) -> np.ndarray:
        def compute(cells: np.ndarray) -> np.ndarray:
            return self._keys(self._levels(NumpyOps, cells)).numpy()

        cells, indices = self._distinct_cells(values, source)
        return self._cached("keys", cells, compute)[indices]

    def keys_tensor(self, values: Tensor) -> Tensor:
        return self._keys(self._levels(TensorOps, values))

    def format_cell(self, part: int, value: float) -> str:
        is_known = 0 < value <= len(self.categories)
        return display_name(self.categories[int(value) - 1]) if is_known else "other"

    def describe(self) -> str:
        return f"category of {self.num_levels or len(self.categories):,} levels"

    @property
    def num_codes(self) -> int:
        return self.num_frequent

    @property
    def num_keys(self) -> int:
        return 1

    @property
    def has_many_levels(self) -> bool:
        return self.num_levels > MANY_LEVELS

    def identifies_rows(self, values: pd.Series, source: Source) -> bool:
        return True

    def count_rare_rows(self, feature: np.ndarray) -> int:
        counts = self._count_rows(feature)[: self.num_frequent]
        needed = _MIN_ROWS_PER_CATEGORY if self.num_levels > _FEW_LEVELS else 2
        if self.num_frequent == MAX_CATEGORIES:
            needed = max(needed, counts.min())
        # A level that has only just enough rows would have no code without any one of them.
        return int(np.count_nonzero(feature == 0) + counts[counts <= needed].sum())

    def count_unseen(self, values: pd.Series, source: Source) -> pd.Series:
        if self.num_levels > MAX_CATEGORIES:  # then target encoding alone learns new levels
            return pd.Series()
        cells, indices = self._distinct_cells(values, source)
        names, counts = self.names(NumpyOps, cells), np.bincount(indices, minlength=len(cells))
        is_unseen = (look_up_names(NumpyOps, names, self._codes(), 0) == 0) & (counts > 0)
        codes, unseen = pd.factorize(names[is_unseen])
        return pd.Series(
            np.bincount(codes, counts[is_unseen]).astype(int), pd.Index(unseen, object)
        )

    def add_category(self, name: str, rows: int) -> int:
        self.categories += self._hide_rare([name], np.array([rows]))
        self._clear_cache()
        return len(self.categories)

    def drop_lone_levels(self, feature: np.ndarray, keep_codes: bool) -> np.ndarray:
        frequent = self.categories[: self.num_frequent]
        shared = list(itertools.compress(frequent, self._count_rows(feature) > 1))
        others = sorted(set(self.categories) - set(shared))
        kept = shared + [name for name in others if keep_codes or name in _TRUTH_VALUES]
        new_codes = np.r_[0, pd.Index(kept).get_indexer(self.categories) + 1]
        self.categories, self.num_frequent = kept, len(shared)
        self._clear_cache()
        return np.where(feature > 0, new_codes[np.nan_to_num(feature).astype(int)], feature)

    def hide_rare_names(self, feature: np.ndarray) -> None:
        self.categories = self._hide_rare(self.categories, self._count_rows(feature))
        self._clear_cache()

    def _features(self, ops: StringOps, cells: Any) -> list[Any]:
        return [look_up_names(ops, self.names(ops, cells), self._codes(), 0)]

    def _codes(self) -> dict[str, float]:
        return self._with_synonyms({name: code for code, name in enumerate(self.categories, 1)})

    def _count_rows(self, feature: np.ndarray) -> np.ndarray:
        """Return how many rows have each of `categories`."""
        codes = np.nan_to_num(feature).astype(int)
        return np.bincount(codes, minlength=len(self.categories) + 1)[1:]

    def _levels(self, ops: StringOps, cells: Any) -> Any:
        """Return each cell's name, with one name for all synonyms and "" for a missing value."""
        names, codes = self.names(ops, cells), self._codes()
        synonyms = collections.defaultdict[str, dict[str, float]](dict)
        for name in codes.keys() - set(self.categories):
            level = "" if np.isnan(codes[name]) else self.categories[int(codes[name]) - 1]
            synonyms[level][name] = 1
        for level, table in synonyms.items():
            names = ops.where(ops.look_up(names, table, 0) > 0, level, names)
        return names

    def _keys(self, levels: Any) -> Tensor:
        return tf.expand_dims(hash_texts(levels), 1)


@dataclasses.dataclass
class Ordinal(StringColumn, CategoryFormat):
    """An ordered pandas category, whose feature is the value's rank among `levels`, from -1 to 1.

    An unseen value has no rank, and so is missing.
    """

    kind = "category"

    levels: list[str]

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        if not getattr(values.dtype, "ordered", False):
            return None
        levels = values.cat.categories
        category_format = CategoryFormat.infer(values, levels)
        names = category_format.names_in(pd.Series(levels, dtype=object))
        return cls(values.name, names.tolist(), **vars(category_format))

    def format_cell(self, part: int, value: float) -> str:
        return display_name(self.levels[self._indices(value)])

    def describe(self) -> str:
        return f"ordered category of {len(self.levels):,} levels"

    def hide_rare_names(self, feature: np.ndarray) -> None:
        counts = np.bincount(self._indices(feature[~np.isnan(feature)]), minlength=len(self.levels))
        self.levels = self._hide_rare(self.levels, counts)
        self._clear_cache()

    def _features(self, ops: StringOps, cells: Any) -> list[Any]:
        ranks = self._with_synonyms(dict(zip(self.levels, self._ranks.tolist(), strict=True)))
        return [look_up_names(ops, self.names(ops, cells), ranks, np.nan)]

    @property
    def _ranks(self) -> np.ndarray:
        return np.linspace(-1, 1, len(self.levels))

    def _indices(self, ranks: Any) -> Any:
        """Return the index of the last level at or below each rank, allowing for rounding."""
        return np.maximum(np.searchsorted(self._ranks, ranks + 1e-6, "right") - 1, 0)


def _differing_in_case(names: Iterable[str]) -> set[str]:
    """Return, folded, those of these distinct names that folding would merge with another."""
    counts = collections.Counter(NumpyOps.fold(np.array(list(names), object)))
    return {name for name, count in counts.items() if count > 1}
