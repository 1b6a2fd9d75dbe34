"""Columns of numbers."""

import dataclasses
import re
import sys
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.column import Column
from keras_boostres.tabular.columns.number_format import WHOLE, NumberFormat
from keras_boostres.tabular.columns.string_ops import NumpyOps, StringOps, TensorOps, distinct_texts

# These match the words of a column's name, in lower case and joined by blanks.
_IDENTIFIER_NAME = re.compile(r"\b(id|key)$|^id\b|^(row )?index$|^unnamed 0$")
_ROW_NUMBER_NAME = re.compile(
    r"\b(index|idx|no|nr|num|number|row|rowid|rownum|rownames|record|serial|sn|sno|obs|case)\b"
    r"|^(|s n|column 1|[a-z]+id)$"
)
_TIME_NAME = re.compile(
    r"\b(t|time|timestep|date|(second|minute|hour|day|week|month|quarter|year|period|step|cycle)s?)\b"
)
_FEWEST_CODES, _LARGEST_CODE = 6, 2.0**52


@dataclasses.dataclass
class Scaled(Column):
    """A feature is `(number % period - center) / scale`, in float64, for each of `scalings`."""

    scalings: list[list[float]]

    def scaled(self, numbers: Any) -> list[Any]:
        """Takes an array, or in an export a tensor."""
        return [
            ((numbers % period if period else numbers) - center) / scale
            for period, center, scale in self.scalings
        ]

    def unscaled(self, part: int, value: float) -> float:
        _, center, scale = self.scalings[part]
        return center + scale * float(value)

    def format_cell(self, part: int, value: float) -> str:
        return f"{self.unscaled(part, value):.6g}"


def scaling_of(numbers: np.ndarray, period: int = 0) -> list[float]:
    numbers = numbers[~np.isnan(numbers)] if not np.isnan(numbers).all() else np.zeros(1)
    low, q1, median, q3, high = np.quantile(
        numbers % period if period else numbers, [0, 0.25, 0.5, 0.75, 1]
    )
    return [period, float(median), float(q3 - q1 or (high - low) / 2 or 1)]


@dataclasses.dataclass
class Number(Scaled, NumberFormat):
    """An export takes the numbers themselves, in the column's unit.

    Attributes:
        may_be_codes: Whether it is whole numbers that repeat, as postcodes and products do.
    """

    kind = "number"
    served_dtype = "float64"

    may_be_codes: bool = False

    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        if not (written := NumberFormat.of(values)):
            return None
        numbers = written.read(values)
        if _are_long_codes(values, numbers):
            return None
        distinct = pd.unique(numbers[~np.isnan(numbers)])
        repeats = _FEWEST_CODES <= len(distinct) < 0.6 * len(numbers) and not (distinct % 1).any()
        return cls(values.name, [scaling_of(numbers)], repeats, **vars(written))

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return self.scaled(self.read(values))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        TensorOps.refuse(abs(values) == np.inf, values, self.name, "an infinite value.")
        return self.scaled(values)

    def encode_cell(self, cell: Any, is_keyed: bool) -> tuple[list[float], list[int]] | None:
        if isinstance(cell, str) and re.fullmatch(WHOLE, cell, re.ASCII):
            cell = int(cell)
        if type(cell) not in (int, float) or abs(cell) > sys.float_info.max:
            return None
        keys = _keys_of(np.array([cell], float))[0].tolist() if is_keyed else []
        return self.scaled(float(cell)), keys

    @property
    def num_keys(self) -> int:
        return int(self.may_be_codes)

    def keys(self, values: pd.Series) -> np.ndarray:
        return _keys_of(self.read(values))

    def keys_tensor(self, values: Tensor) -> Tensor:
        import tensorflow as tf

        return _hashed(tf.cast(_as_code(TensorOps, values), tf.int64))

    def identifies_rows(self, values: pd.Series) -> bool:
        """Go by the name too, since 1, 2, 3 and so on may be days or doses as well as rows."""
        numbers = self.read(values)
        words = re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", self.name).lower())
        name = " ".join(words)
        if _TIME_NAME.search(name) or (numbers % 1 != 0).any():
            return False
        if _IDENTIFIER_NAME.search(name):
            return True
        if numbers[0] not in (0, 1) or (np.diff(numbers) != 1).any():
            return False
        if _ROW_NUMBER_NAME.search(name):
            return True
        warnings.warn(
            f"Column {self.name!r} counts up with the rows, and is read as a quantity. Drop it if "
            "it only numbers them.",
            stacklevel=2,
        )
        return False


def _are_long_codes(values: pd.Series, numbers: np.ndarray) -> bool:
    """Return whether these are integers that repeat or would merge, too long for a float64."""
    if not (abs(numbers) >= _LARGEST_CODE).any() or pd.api.types.is_float_dtype(values):
        return False
    cells = NumpyOps.fold(distinct_texts(values[~np.isnan(numbers)])[0][:-1])
    # Times in nanoseconds are as long, but round.
    if not NumpyOps.matches(cells, r"-?\d+").all() or NumpyOps.matches(cells, r".*000").all():
        return False
    return len(np.unique(numbers)) < 0.6 * len(numbers)


def _keys_of(numbers: np.ndarray) -> np.ndarray:
    return _hashed(_as_code(NumpyOps, numbers).astype("int64"))


def _as_code(ops: StringOps, numbers: Any) -> Any:
    """Whole numbers from 2; 0 if it is missing, and 1 if it can be no code."""
    is_code = (abs(numbers) < _LARGEST_CODE) & (numbers // 1 == numbers)
    return ops.where(is_code, numbers + (_LARGEST_CODE + 2), ops.where(numbers <= np.inf, 1.0, 0.0))


def _hashed(codes: Any) -> Any:
    """`(rows, 1)` keys of 60 bits, by arithmetic that ONNX has too, and that never overflows."""
    keys = 0 * codes
    for prime in (1_073_741_789, 1_073_741_783):
        mixed = (codes % prime * 741_103_597 + 12_345) % prime
        keys = keys * 2**30 + mixed * mixed % prime * mixed % prime
    return keys[:, None] + 1


@dataclasses.dataclass
class Empty(Column):
    """Always missing: the model has learnt nothing of any value that arrives later."""

    kind = "number"
    served_dtype = "float64"

    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        words = [*missing.ALWAYS, "na"]
        cells = (distinct_texts(part.dropna())[0] for part in (values.iloc[:100], values))
        if not all(np.isin(NumpyOps.fold(texts), words).all() for texts in cells):
            return None
        warnings.warn(f"Column {values.name!r} is empty, so the model ignores it.", stacklevel=2)
        return cls(values.name)

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return [np.full(len(values), np.nan)]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [values * np.nan]

    def describe(self) -> str:
        return "empty, and ignored"

    def format_cell(self, part: int, value: float) -> str:
        return "missing"
