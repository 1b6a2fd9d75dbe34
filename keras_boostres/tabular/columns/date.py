"""Columns of dates and times."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns.date_format import DateFormat
from keras_boostres.tabular.columns.number import Scaled, scaling_of
from keras_boostres.tabular.columns.texts import InTensors

# A date is also read as its time of day, week and year. 0 is the date itself.
_PERIODS = {0: "", 86_400: " (day)", 604_800: " (week from Thursday)", 31_556_952: " (year)"}


@dataclasses.dataclass
class Timeline(Scaled):
    """The features of seconds since 1970."""

    kind = "date"

    @property
    def feature_names(self) -> list[str]:
        return [self.name + suffix for suffix in _PERIODS.values()]

    def spell(self, part: int, value: float) -> str:
        seconds, period = self.unscaled(part, value), self.scalings[part][0]
        if period:
            return f"{seconds / period:.0%} through"
        return str(np.datetime64(round(np.clip(seconds, -1e15, 1e15)), "s")).replace("T", " ")


@dataclasses.dataclass
class Date(Timeline, DateFormat):
    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        if not (written := DateFormat.of(values)):
            return None
        seconds = written.read(values)
        scalings = [scaling_of(seconds, period) for period in _PERIODS]
        return cls(values.name, scalings, **vars(written))

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return self.scaled(self.read(values))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return self.scaled(self.read_texts(InTensors, values, self.name))
