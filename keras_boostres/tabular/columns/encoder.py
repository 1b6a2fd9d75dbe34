"""The encoder, which turns all the raw columns of a table into one float32 matrix."""

import dataclasses
import itertools
import warnings
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import betabinom

from keras_boostres.tabular.columns import KINDS, Category, Column, Number, Text
from keras_boostres.tabular.columns.number import hash_numbers
from keras_boostres.tabular.columns.rows import Encoded
from keras_boostres.tabular.columns.string_ops import NumpyOps, StringOps
from keras_boostres.trees.frames import (
    IN_MEMORY,
    Source,
    check_width,
    find_column,
    find_columns,
)

MAX_CATEGORIES_IN_ALL = 5000  # each is a float of every row in memory while networks train
LARGEST_FEATURE = 1e30  # features are clipped to this, so that they stay finite in float32
SPARE_CATEGORIES = 64  # the room, in all columns together, for categories learnt after `fit`
# A column can identify rows only if nearly all its values differ, in enough rows to show that.
_IDENTIFIER_DISTINCT_SHARE, _IDENTIFIER_MIN_ROWS = 0.98, 50
_CELLS_PER_BLOCK = 2**22  # bounds the float64 copy that is made of a long table's numbers

# A column has drifted if it has far more gaps, which are missing or unseen values, than expected.
_DRIFT_MIN_ROWS = 3  # one or two odd rows are not worth a warning
_DRIFT_MIN_RISE = 0.1  # a smaller rise, as a share of all rows, does little harm
_DRIFT_SIGNIFICANCE = 1e-4  # low, because every column of every batch is tested
_GAPS = ["missing or unreadable", "rare or unseen"]


@dataclasses.dataclass
class ColumnEncoder:
    """The columns that a model reads.

    Attributes:
        columns: The columns that give features, in order.
        spare_categories: How many more categories `learn_categories` may add.
        gap_rates: For each column, the rates of missing and of rare values that are expected.
        left_out: For each other column of the training table, why it is not read.
        exposure: The column that predictions are proportional to. It is no feature.
        training_rows: How many rows `gap_rates` were estimated on. By default they count as exact.
    """

    columns: list[Column]
    spare_categories: int = SPARE_CATEGORIES
    gap_rates: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    exposure: Number | None = None
    training_rows: int = 1_000_000

    @classmethod
    def fit(
        cls,
        table: pd.DataFrame,
        categorical: Container[str],
        has_names: bool,
        *,
        declared: Mapping[str, Column] | None = None,
        texts: Container[str] = (),
        exposure: str | None = None,
        source: Source = IN_MEMORY,
    ) -> Self:
        """Decide the kind and the format of each column.

        Args:
            table: The training table.
            categorical: The columns to read as categories.
            has_names: Whether the user named the columns. Only then are identifiers left out.
            declared: The columns whose reading an `init_model` has decided.
            texts: The columns to read as text.
            exposure: The column that predictions are proportional to.
            source: What the table's file says of its cells.
        """
        check_width(table.shape[1])
        encoder = cls([], training_rows=len(table))
        declared = declared or {}
        for name, values in table.items():
            if name == exposure:
                encoder.exposure = Number.fit(values, source)
                if encoder.exposure is None:
                    raise ValueError(f"The exposure, {name!r}, must be a column of numbers.")
                continue
            if name in declared:
                column = declared[name]
            elif name in texts:
                column = Text.fit_as_text(values)
            elif name in categorical:
                column = Category.fit(values)
            else:
                column = next(fitted for kind in KINDS if (fitted := kind.fit(values, source)))
            is_wanted = name in categorical or name in declared
            if has_names and not is_wanted and _is_identifier(column, values, source):
                encoder.left_out[name] = "it identifies rows"
            else:
                encoder.columns.append(column)
                feature = column.encode(values, source)[0]
                encoder.gap_rates[name] = _expected_gap_rates(column, feature)

        identifiers = list(encoder.left_out)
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
        """Restore what `to_dict` gave. A field that is absent keeps its default."""
        encoder = cls(
            **{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored}
        )
        encoder.columns = list(map(Column.from_dict, stored["columns"]))
        encoder.exposure = Column.from_dict(stored["exposure"]) if stored.get("exposure") else None
        return encoder

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "columns": [column.to_dict() for column in self.columns],
            "exposure": self.exposure and self.exposure.to_dict(),
        }

    @property
    def inputs(self) -> list[Column]:
        """Every column that a prediction needs. The exposure comes last."""
        return [*self.columns, self.exposure] if self.exposure else self.columns

    @property
    def feature_columns(self) -> list[Column]:
        """The column behind each feature."""
        return [column for column in self.columns for _ in column.feature_names]

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    @property
    def first_features(self) -> dict[str, int]:
        """The index of each column's first feature, by the column's name."""
        starts = itertools.accumulate((len(c.feature_names) for c in self.columns), initial=0)
        return {column.name: start for column, start in zip(self.columns, starts, strict=False)}

    @property
    def key_slots(self) -> dict[int, Column]:
        """The columns that have keys, by the slot (the index in a row's keys) of their first."""
        starts = itertools.accumulate((column.num_keys for column in self.columns), initial=0)
        return {start: c for start, c in zip(starts, self.columns, strict=False) if c.num_keys}

    def encode(
        self,
        table: pd.DataFrame,
        keyed: Collection[str] = (),
        *,
        warn: bool = True,
        source: Source = IN_MEMORY,
    ) -> Encoded:
        """Return the features, keys and exposures of a table's rows.

        Args:
            table: A table that has the columns, in any order.
            keyed: The columns whose keys are needed. The others get keys of 0, and with none
                the rows get no keys at all.
            warn: Whether to warn of columns that have far more gaps than in training.
            source: What the table's file says of its cells.
        """
        starts = self.first_features
        slots = {c.name: slot for slot, c in self.key_slots.items() if c.name in keyed}
        num_keys = sum(column.num_keys for column in self.columns) if keyed else 0
        x = np.empty((len(table), len(self.feature_names)), "float32")
        keys = np.zeros((len(table), num_keys), "int64")

        labels = table.columns.tolist()
        number_columns: list[tuple[Number, str]] = []
        for column, label in zip(self.columns, find_columns(list(starts), labels), strict=True):
            if isinstance(column, Number):
                number_columns.append((column, label))
                continue
            values = table[label]
            for index, feature in enumerate(column.encode(values, source), starts[column.name]):
                x[:, index] = _clip(feature)
            if (slot := slots.get(column.name)) is not None:
                keys[:, slot : slot + column.num_keys] = column.keys(values, source)

        # pandas and NumPy take long for each call, so the numbers are encoded many columns at once.
        width = max(1, _CELLS_PER_BLOCK // max(1, len(table)))
        for start in range(0, len(number_columns), width):
            columns, names = zip(*number_columns[start : start + width], strict=True)
            numbers = _read_numbers(table, columns, names, source)
            _, centers, scales = np.array([column.scalings[0] for column in columns]).T
            x[:, [starts[column.name] for column in columns]] = _clip((numbers - centers) / scales)
            if of_keyed := [index for index, column in enumerate(columns) if column.name in slots]:
                hashes = hash_numbers(numbers[:, of_keyed])
                keys[:, [slots[columns[index].name] for index in of_keyed]] = hashes

        if warn and len(x) >= _DRIFT_MIN_ROWS:
            self._warn_of_drift(x, starts)
        return Encoded(x, keys, self._read_exposure(table, source))

    def check_exposure(self, ops: StringOps, exposure: Any) -> None:
        """Refuse an exposure that is negative, infinite or missing, in Python or in an export."""
        is_bad = ~((exposure >= 0) & (exposure < np.inf))
        ops.refuse(is_bad, exposure, self.inputs[-1].name, "and an exposure must be 0 or more.")

    def format_cell(self, feature: int, value: float) -> str:
        """Return a value of a feature as the raw column would show it."""
        columns = self.feature_columns
        if feature >= len(columns):  # a feature of target encoding
            return f"{value:.3g}"
        column = columns[feature]
        return column.format_cell(feature - self.first_features[column.name], value)

    def replace_cells(self, rows: Encoded, donors: Encoded, is_replaced: np.ndarray) -> Encoded:
        """Return `rows` with some cells taken from `donors`, as if the raw cells had been swapped.

        Args:
            rows: The rows to start from.
            donors: Rows that broadcast against them.
            is_replaced: A mask of shape `(..., len(inputs))`.
        """
        numbers = np.arange(len(self.columns))
        of_x = np.repeat(numbers, [len(column.feature_names) for column in self.columns])
        of_keys = np.repeat(numbers, [column.num_keys for column in self.columns])
        return Encoded(
            np.where(is_replaced[..., of_x], donors.x, rows.x),
            np.where(is_replaced[..., of_keys[: rows.keys.shape[-1]]], donors.keys, rows.keys),
            # Without an exposure column, both sides are all ones.
            np.where(is_replaced[..., -1], donors.exposure, rows.exposure),
        )

    def drop_lone_levels(self, x: np.ndarray, keep_codes: bool) -> None:
        """Apply `Column.drop_lone_levels` to the columns, and in place to the training rows `x`."""
        self.training_rows = len(x)
        for column, index in zip(self.columns, self.first_features.values(), strict=True):
            x[:, index] = column.drop_lone_levels(x[:, index], keep_codes)
            self.gap_rates[column.name] = _expected_gap_rates(column, x[:, index])

    def hide_rare_names(self, x: np.ndarray) -> None:
        """Keep only a hash of each name that few of the training rows `x` have."""
        for column, index in zip(self.columns, self.first_features.values(), strict=True):
            column.hide_rare_names(x[:, index])

    def learn_categories(
        self, table: pd.DataFrame, is_counted: np.ndarray, source: Source = IN_MEMORY
    ) -> list[tuple[int, int]]:
        """Give codes to the unseen categories that several rows have, the most frequent first.

        Args:
            is_counted: Which rows count towards storing a name as it is, and not as a hash.

        Returns:
            The feature and the code of each new category.
        """
        starts, columns = self.first_features, self.feature_columns
        labels = find_columns(list(starts), table.columns.tolist())
        unseen = []
        for column, label in zip(self.columns, labels, strict=True):
            counts = column.count_unseen(table[label], source)
            if len(counts := counts[counts > 1]):
                counted = column.count_unseen(table[label][is_counted], source)
                feature = starts[column.name]
                unseen += [(n, feature, name, counted.get(name, 0)) for name, n in counts.items()]
        added = [
            (feature, columns[feature].add_category(name, rows))
            for _, feature, name, rows in sorted(unseen, reverse=True)[: self.spare_categories]
        ]
        self.spare_categories -= len(added)
        if len(added) < len(unseen):
            warnings.warn(
                f"A model has room for {SPARE_CATEGORIES} new categories; further ones count as "
                "rare. Fit again to learn them.",
                stacklevel=2,
            )
        return added

    def _read_exposure(self, table: pd.DataFrame, source: Source) -> np.ndarray:
        if not self.exposure:
            return np.ones(len(table))
        values = table[find_column(self.exposure.name, table.columns.tolist())]
        exposure = self.exposure.read(values, source)
        self.check_exposure(NumpyOps, exposure)
        return exposure

    def _warn_of_drift(self, x: np.ndarray, starts: dict[str, int]) -> None:
        has_gaps = bool(np.isnan(x).any())
        for column in self.columns:
            is_coded = column.num_codes is not None
            if (has_gaps or is_coded) and (rates := self.gap_rates.get(column.name)):
                feature = x[:, starts[column.name]]
                unseen = np.count_nonzero(feature == 0) if is_coded else 0
                counts = [int(np.count_nonzero(np.isnan(feature))), int(unseen)]
                for gap, count, rate in zip(_GAPS, counts, rates, strict=True):
                    if _has_drifted(count, len(x), rate, self.training_rows):
                        warnings.warn(
                            f"{count / len(x):.0%} of column {column.name!r} is {gap}, against "
                            f"{rate:.0%} expected from training. Check that it is written as it "
                            "was then.",
                            stacklevel=2,
                        )


def _expected_gap_rates(column: Column, feature: np.ndarray) -> list[float]:
    """Return the rates of missing and of rare values in new rows, from training's first feature."""
    counts = np.count_nonzero(np.isnan(feature)), column.count_rare_rows(feature)
    # A small table cannot show that a rate is 0, hence Laplace's rule of succession.
    return [(count + 1) / (len(feature) + 2) for count in counts]


def _has_drifted(gaps: int, rows: int, rate: float, training_rows: int) -> bool:
    """Return whether a batch has far more gaps than `rate` allows, and more than by chance."""
    # The rate must double or, where it is too high for that, get halfway to 1.
    allowed = max(rate + _DRIFT_MIN_RISE, min(2 * rate, (1 + rate) / 2))
    if gaps < _DRIFT_MIN_ROWS or gaps / rows <= allowed:
        return False
    # The beta-binomial distribution allows for the error of the training rate too.
    prior = rate * (training_rows + 2), (1 - rate) * (training_rows + 2)
    return betabinom.pmf(np.arange(gaps, rows + 1), rows, *prior).sum() < _DRIFT_SIGNIFICANCE


def _is_identifier(column: Column, values: pd.Series, source: Source) -> bool:
    if len(values) < _IDENTIFIER_MIN_ROWS:
        return False
    is_distinct = values.nunique() >= _IDENTIFIER_DISTINCT_SHARE * len(values)
    return is_distinct and column.identifies_rows(values, source)


def _read_numbers(
    table: pd.DataFrame, columns: Sequence[Number], labels: Sequence[str], source: Source
) -> np.ndarray:
    """Return what `Number.read` does for each column, taking those of a NumPy dtype together."""
    position_of = {label: position for position, label in enumerate(table.columns.tolist())}
    positions, dtypes = np.array([position_of[label] for label in labels]), table.dtypes.tolist()
    is_read = np.array(
        [isinstance(dtypes[p], np.dtype) and dtypes[p].kind in "iuf" for p in positions]
    )
    numbers = np.empty((len(table), len(columns)), order="F")
    if is_read.any():
        is_whole_table = np.array_equal(positions[is_read], np.arange(len(dtypes)))
        block = table if is_whole_table else table.take(positions[is_read], axis=1)
        numbers[:, is_read] = block.to_numpy("float64")
    # A column that holds an infinite value is read again, so that it can refuse that by name.
    for index in np.flatnonzero(~is_read | np.isinf(numbers).any(axis=0)).tolist():
        numbers[:, index] = columns[index].read(table[labels[index]], source)
    return numbers


def _clip(features: np.ndarray) -> np.ndarray:
    return features.clip(-LARGEST_FEATURE, LARGEST_FEATURE)
