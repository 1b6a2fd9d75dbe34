"""Raw columns as one float32 matrix."""

import dataclasses
import itertools
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres.data.frames import check_width, find_column, find_columns, rounded_again
from keras_boostres.tabular.columns import KINDS, Category, Column, Number, Text, drift
from keras_boostres.tabular.columns.string_ops import NumpyOps, StringOps
from keras_boostres.tabular.rows import Encoded

MAX_CATEGORIES_IN_ALL = 5000
LARGEST_FEATURE = 1e30
SPARE_CATEGORIES = 64  # for all columns together, to be learnt after `fit`


@dataclasses.dataclass
class ColumnEncoder:
    """The columns that a model reads.

    Attributes:
        gap_rates: Each column's rates of missing and of unseen values in training.
        left_out: Why each other column of the training table is not read.
        exposure: The column that predictions are proportional to. It is no feature.
        rounds_long_integers: Whether it knows integers beside nulls only as the nearest floats.
    """

    columns: list[Column]
    spare_categories: int = SPARE_CATEGORIES
    gap_rates: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    exposure: Number | None = None
    rounds_long_integers: bool = False

    def __post_init__(self) -> None:
        self.known_cells: dict[Any, Any] = {}  # what `encoded_row` has worked out

    @classmethod
    def fit(
        cls,
        table: pd.DataFrame,
        categorical: Mapping[str, Sequence[Any]],
        has_names: bool,
        *,
        texts: Container[str] = (),
        exposure: str | None = None,
    ) -> Self:
        """`categorical` names columns of categories, each with the levels that it must keep."""
        check_width(table.shape[1])
        encoder, identifiers = cls([]), []
        for name, values in table.items():
            if name == exposure:
                encoder.exposure = Number.fit(values)
                if encoder.exposure is None:
                    raise ValueError(f"The exposure, {name!r}, must be a column of numbers.")
                continue
            if name in texts:
                column: Column = Text.of_words(values)
            elif name in categorical:
                column = Category.fit(values, categorical[name])
            else:
                column = next(fitted for kind in KINDS if (fitted := kind.fit(values)))
            if has_names and name not in categorical and _is_identifier(column, values):
                identifiers.append(name)
                encoder.left_out[name] = "it identifies rows"
            else:
                encoder.columns.append(column)
                encoder.gap_rates[name] = drift.gap_rates(column, column.encode(values)[0])
        if not encoder.columns:
            raise ValueError(f"Every column identifies its row, and none is left: {identifiers}.")
        if identifiers:
            warnings.warn(f"Left out, as identifiers of rows: {identifiers}.", stacklevel=2)
        if (count := sum(c.num_codes or 0 for c in encoder.columns)) > MAX_CATEGORIES_IN_ALL:
            raise ValueError(
                f"The columns have {count:,} frequent categories in all, and the limit is "
                f"{MAX_CATEGORIES_IN_ALL:,}."
            )
        return encoder

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        encoder = cls(**stored)
        encoder.columns = list(map(Column.from_dict, stored["columns"]))
        encoder.exposure = Column.from_dict(stored["exposure"]) if stored.get("exposure") else None
        return encoder

    def to_dict(self) -> dict[str, Any]:
        columns = [column.to_dict() for column in self.columns]
        return {
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)},
            "columns": columns,
            "exposure": self.exposure and self.exposure.to_dict(),
        }

    @property
    def inputs(self) -> list[Column]:
        """Every column that a prediction needs."""
        return [*self.columns, self.exposure] if self.exposure else self.columns

    @property
    def first_features(self) -> dict[str, int]:
        return {
            column.name: index for index, column in reversed([*enumerate(self.feature_columns)])
        }

    @property
    def key_slots(self) -> dict[int, Column]:
        """The columns that have keys, by their first slot."""
        starts = itertools.accumulate((column.num_keys for column in self.columns), initial=0)
        return {start: c for start, c in zip(starts, self.columns, strict=False) if c.num_keys}

    @property
    def feature_columns(self) -> list[Column]:
        """The column behind each feature."""
        return [column for column in self.columns for _ in column.feature_names]

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    def format_cell(self, feature: int, value: float) -> str:
        """An encoded value, as the raw column would show it."""
        if feature >= len(self.feature_columns):  # a target statistic
            return f"{value:.3g}"
        column = self.feature_columns[feature]
        return column.format_cell(feature - self.feature_columns.index(column), value)

    def transform(self, table: pd.DataFrame, *, warn: bool = True) -> np.ndarray:
        features, index = np.empty((len(table), len(self.feature_columns)), "float32"), 0
        for column, values in self._beside(table):
            parts = column.encode(values)
            if warn and column.name in self.gap_rates:
                drift.warn_of_drift(column, parts[0], self.gap_rates[column.name])
            for part in parts:
                features[:, index], index = part.clip(-LARGEST_FEATURE, LARGEST_FEATURE), index + 1
        return features

    def encode(self, table: pd.DataFrame, keyed: Container[str], *, warn: bool = True) -> Encoded:
        """Columns that are not among `keyed` get keys of 0."""
        if len(table) == 1 and not table.attrs:  # they say how a file writes its numbers
            return _encode_row(self, table, keyed)
        keys = [
            column.keys(values)
            if column.name in keyed
            else np.zeros((len(table), column.num_keys), "int64")
            for column, values in (self._beside(table) if keyed else ())
        ]
        all_keys = np.hstack(keys) if keys else np.zeros((len(table), 0), "int64")
        return Encoded(self.transform(table, warn=warn), all_keys, self.exposures(table))

    def exposures(self, table: pd.DataFrame) -> np.ndarray:
        if not self.exposure:
            return np.ones(len(table))
        exposure = self.exposure.read(table[find_column(self.exposure.name, list(table))])
        self.check_exposure(NumpyOps, exposure)
        return exposure

    def check_exposure(self, ops: StringOps, exposure: Any) -> None:
        is_bad = ~((exposure >= 0) & (exposure < np.inf))
        ops.refuse(is_bad, exposure, self.inputs[-1].name, "and an exposure must be 0 or more.")

    def replace_cells(self, rows: Encoded, donors: Encoded, is_given: np.ndarray) -> Encoded:
        """`rows`, with the donors' cells where `is_given`, of shape `(..., inputs)`, says so."""
        numbers = np.arange(len(self.columns))
        of_x = np.repeat(numbers, [len(column.feature_names) for column in self.columns])
        of_keys = np.repeat(numbers, [column.num_keys for column in self.columns])
        return Encoded(
            np.where(is_given[..., of_x], donors.x, rows.x),
            np.where(is_given[..., of_keys[: rows.keys.shape[-1]]], donors.keys, rows.keys),
            np.where(is_given[..., -1], donors.exposure, rows.exposure),  # all ones, if it is none
        )

    def drop_lone_levels(self, x: np.ndarray, keep_codes: bool) -> None:
        """Apply `Column.drop_lone_levels` to the columns, and in place to the training rows `x`."""
        for column, feature in self._with_first_features(x):
            feature[:] = column.drop_lone_levels(feature, keep_codes)
            self.gap_rates[column.name] = drift.gap_rates(column, feature)

    def hide_rare_names(self, x: np.ndarray) -> None:
        """Keep only a hash of each name that few of the training rows `x` have."""
        for column, feature in self._with_first_features(x):
            column.hide_rare_names(feature)

    def learn_categories(self, table: pd.DataFrame) -> list[tuple[int, int]]:
        """Add the unseen categories of several rows, the most frequent first.

        Returns:
            Each one's (feature, code).
        """
        sources = self.feature_columns
        unseen = [
            (count, sources.index(column), name)
            for column, values in self._beside(table)
            for name, count in column.unseen(values).items()
            if count > 1
        ]
        learnt = [
            (feature, sources[feature].learn(name, count))
            for count, feature, name in sorted(unseen, reverse=True)[: self.spare_categories]
        ]
        self.spare_categories -= len(learnt)
        self.known_cells.clear()
        if len(learnt) < len(unseen):
            warnings.warn(
                f"A model has room for {SPARE_CATEGORIES} new categories; further ones count as "
                "rare. Fit again to learn them.",
                stacklevel=2,
            )
        return learnt

    def _with_first_features(self, x: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        first_features = self.first_features
        return ((column, x[:, first_features[column.name]]) for column in self.columns)

    def _beside(self, table: pd.DataFrame) -> Iterator[tuple[Column, pd.Series]]:
        names = find_columns([column.name for column in self.columns], list(table.columns))
        for column, name in zip(self.columns, names, strict=True):
            yield column, rounded_again(table[name]) if self.rounds_long_integers else table[name]


def _is_identifier(column: Column, values: pd.Series) -> bool:
    is_distinct = len(values) >= 50 and values.nunique() >= 0.98 * len(values)
    return is_distinct and column.identifies_rows(values)


_MOST_CELLS = 8192  # that an encoder remembers
_PLAIN = (str, int, float, bool, type(None), type(pd.NA))


def _encode_row(encoder: ColumnEncoder, table: pd.DataFrame, keyed: Container[str]) -> Encoded:
    """What `encoder.encoded` gives for a table of one row."""
    names = table.columns.tolist()
    cells = dict(zip(names, zip(table.to_numpy(object)[0], table.dtypes, strict=True), strict=True))
    features, keys = list[float](), list[int]()
    found = find_columns([column.name for column in encoder.columns], names)
    for column, name in zip(encoder.columns, found, strict=True):
        (cell, dtype), is_keyed = cells[name], column.name in keyed
        encoded = column.encode_cell(cell, is_keyed)
        if encoded is None:
            # As text, so that NaN equals NaN. A float32 is spelt with fewer digits.
            memo = (column.name, is_keyed, type(cell), str(cell), dtype.kind, dtype.type)
            encoded = encoder.known_cells.get(memo) or _as_a_column(column, table[name], is_keyed)
            if isinstance(cell, _PLAIN):
                if len(encoder.known_cells) >= _MOST_CELLS:
                    encoder.known_cells.clear()
                encoder.known_cells[memo] = encoded
        features += encoded[0]
        keys += encoded[1] if is_keyed else [0] * column.num_keys
    x = np.array([features]).clip(-LARGEST_FEATURE, LARGEST_FEATURE).astype("float32")
    return Encoded(x, np.array([keys if keyed else []], "int64"), encoder.exposures(table))


def _as_a_column(column: Column, values: pd.Series, is_keyed: bool) -> tuple[list[Any], list[int]]:
    keys = column.keys(values)[0].tolist() if is_keyed else []
    return [part[0] for part in column.encode(values)], keys
