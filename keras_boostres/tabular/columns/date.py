"""Columns of dates and times."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd

from keras_boostres._utils.typing import Tensor
from keras_boostres.tabular.columns import cells
from keras_boostres.tabular.columns.number import Scaled, scaling_of

# A date is also read as its time of day, week and year. 0 is the date itself.
_PERIODS = {0: "", 86_400: " (day)", 604_800: " (week from Thursday)", 31_556_952: " (year)"}
_ISO_DATE = (
    r"^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d)(?:\.\d+)?)?)?"
    r"(?:Z|([+-]\d\d):?(\d\d))?$"
)


@dataclasses.dataclass
class Date(Scaled):
    kind = "date"

    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        if cells.infer_kind(values) != cls.kind:
            return None
        seconds = cells.as_seconds(values)
        return cls(values.name, [scaling_of(seconds, period) for period in _PERIODS])

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        return self.scaled(cells.as_seconds(values))

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        import tensorflow as tf

        dates, missing = tf.strings.strip(values), tf.constant(np.nan, tf.float64)
        return self.scaled(tf.where(dates == "", missing, _seconds(dates, self.name)))

    @property
    def feature_names(self) -> list[str]:
        return [self.name + suffix for suffix in _PERIODS.values()]

    def spell(self, part: int, value: float) -> str:
        seconds, period = self.unscaled(part, value), self.scalings[part][0]
        if period:
            return f"{seconds / period:.0%} through"
        return str(np.datetime64(round(seconds), "s")).replace("T", " ")


def _seconds(dates: Tensor, name: str) -> Tensor:
    import tensorflow as tf

    dates = tf.where(dates == "", "1970-01-01", dates)
    are_dates = tf.reduce_all(tf.strings.regex_full_match(dates, _ISO_DATE))
    check = tf.debugging.Assert(are_dates, [f"{name} needs ISO dates, such as 2024-12-31"])
    with tf.control_dependencies([check]):
        texts = tf.stack(
            [tf.strings.regex_replace(dates, _ISO_DATE, rf"\{i}") for i in range(1, 9)]
        )
    fields = tf.strings.to_number(tf.where(texts == "", "0", texts), tf.float64)
    year, month, day, hour, minute, second, zone_hours, zone_minutes = tf.unstack(fields)
    # Counting years from March puts the leap day last.
    year -= tf.cast(month <= 2, tf.float64)
    days = 365 * year + year // 4 - year // 100 + year // 400 - 719_469
    days += (153 * ((month + 9) % 12) + 2) // 5 + day
    west = tf.strings.regex_full_match(texts[6], "-.*")
    zone = 60 * zone_hours + tf.where(west, -zone_minutes, zone_minutes)
    return ((days * 24 + hour) * 60 + minute - zone) * 60 + second
