"""Columns of numbers, and columns that had no value in training."""

import dataclasses
import re
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.column import Column, ScaledColumn, fit_scaling
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.string_ops import NumpyOps, StringOps, TensorOps, distinct_texts
from keras_boostres.trees.frames import IN_MEMORY, Source, words_of_name

# Whole numbers may be codes, as postcodes are, if they repeat: they have fewer different values
# than this share of the rows.
_MAX_DISTINCT_SHARE = 0.6
_MIN_CODES = 6  # trees and networks tell fewer values apart without target encoding
_LARGEST_CODE = 2.0**52  # shifted to be positive, codes up to this stay exact in a float64

# These match the words of a column's name, in lower case and joined by blanks.
_IDENTIFIER_NAME = re.compile(r"\b(id|key)$|^id\b|^(row )?index$|^unnamed 0$")
_ROW_NUMBER_NAME = re.compile(
    r"\b(index|idx|no|nr|num|number|row|rowid|rownum|rownames|record|serial|sn|sno|obs|case)\b"
    r"|^(|s n|column 1|[a-z]+id)$"
)
_TIME_NAME = re.compile(
    r"\b(t|time|timestep|date|(second|minute|hour|day|week|month|quarter|year|period|step|cycle)s?)\b"
)


@dataclasses.dataclass
class Number(ScaledColumn, NumberFormat):
    """A column of quantities. An export takes the numbers themselves, in the column's unit.

    Attributes:
        may_be_codes: Whether it holds whole numbers that repeat. It then has a key, and target
            encoding decides from the targets whether to use that.
    """

    kind = "number"
    served_dtype = "float64"

    may_be_codes: bool = False

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        if not (number_format := NumberFormat.infer(values, source)):
            return None
        numbers = number_format.read(values, source)
        if _are_long_codes(values, numbers):
            return None
        distinct = pd.unique(numbers[~np.isnan(numbers)])
        repeats = _MIN_CODES <= len(distinct) < _MAX_DISTINCT_SHARE * len(numbers)
        may_be_codes = repeats and not (distinct % 1).any()
        return cls(values.name, [fit_scaling(numbers)], may_be_codes, **vars(number_format))

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        return self.scaled(self.read(values, source))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        if not self.takes_infinity:
            reason = "which is infinite. Make it missing."
            TensorOps.refuse(abs(values) == np.inf, values, self.name, reason)
        return self.scaled(values)

    @property
    def num_keys(self) -> int:
        return int(self.may_be_codes)

    def keys(self, values: pd.Series, source: Source = IN_MEMORY) -> np.ndarray:
        return hash_numbers(self.read(values, source))[:, None]

    def keys_tensor(self, values: Tensor) -> Tensor:
        return _hash_codes(tf.cast(_as_codes(TensorOps, values), tf.int64))[:, None]

    def identifies_rows(self, values: pd.Series, source: Source) -> bool:
        """Go by the name too, since 1, 2, 3 and so on may be days or doses as well as rows."""
        numbers, name = self.read(values, source), " ".join(words_of_name(self.name))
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


@dataclasses.dataclass
class Empty(Column):
    """A column that is always missing, since the model has learnt nothing of any of its values."""

    kind = "number"
    served_dtype = "float64"

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        for part in (values.iloc[:10], values):  # the first rows rule out most columns quickly
            if not missing.is_one_of(part, missing.IN_EMPTY_ROWS).all():
                return None
        warnings.warn(f"Column {values.name!r} is empty, so the model ignores it.", stacklevel=2)
        return cls(values.name)

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        return [np.full(len(values), np.nan)]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return [values * np.nan]

    def describe(self) -> str:
        return "empty, and ignored"

    def format_cell(self, part: int, value: float) -> str:
        return "missing"


def hash_numbers(numbers: np.ndarray) -> np.ndarray:
    """Return the key of each number in an array of any shape."""
    indices, distinct = pd.factorize(numbers.ravel(), use_na_sentinel=False)
    keys = _hash_codes(_as_codes(NumpyOps, distinct).astype("int64"))
    return keys[indices].reshape(numbers.shape)


def _are_long_codes(values: pd.Series, numbers: np.ndarray) -> bool:
    """Return whether these are integers too long for a float64, which repeat or would merge."""
    if not (abs(numbers) >= _LARGEST_CODE).any() or pd.api.types.is_float_dtype(values):
        return False
    cells = NumpyOps.fold(distinct_texts(values[~np.isnan(numbers)])[0][:-1])
    # Times in nanoseconds are as long, but round.
    if not NumpyOps.matches(cells, r"-?\d+").all() or NumpyOps.matches(cells, r".*000").all():
        return False
    return len(np.unique(numbers)) < _MAX_DISTINCT_SHARE * len(numbers)


def _as_codes(ops: StringOps, numbers: Any) -> Any:
    """Shift whole numbers to 2 or more. A missing value becomes 0, and any other number 1."""
    is_small = abs(numbers) < _LARGEST_CODE
    is_code = is_small & (ops.where(is_small, numbers, 0.0) // 1 == numbers)
    return ops.where(is_code, numbers + (_LARGEST_CODE + 2), ops.where(numbers <= np.inf, 1.0, 0.0))


def _hash_codes(codes: Any) -> Any:
    """Return keys of 60 bits, by arithmetic that ONNX has too, and that never overflows."""
    keys = 0 * codes
    for prime in (1_073_741_789, 1_073_741_783):
        mixed = (codes % prime * 741_103_597 + 12_345) % prime
        keys = keys * 2**30 + mixed * mixed % prime * mixed % prime
    return keys + 1
