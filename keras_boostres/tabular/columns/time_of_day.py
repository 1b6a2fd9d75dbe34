"""Columns of times of day, and of durations that are written like them."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.column import ScaledColumn, StringColumn, fit_scaling
from keras_boostres.tabular.columns.string_ops import (
    NumpyOps,
    StringOps,
    distinct_texts,
    hide_names,
    is_among,
)
from keras_boostres.trees.frames import IN_MEMORY, Source

_HOUR_ALONE = [(r"^(\d\d?) ?([ap]\.?m\.?)$", r"\1:00\2")]
_TIME = (
    r"(?:(\d+) days?,? )?(\d{1,4})[:h]([0-5]\d)(?::([0-5]\d))?(?:[.,](\d+))?"
    r" ?(?:([ap])\.?m\.?)? ?(?:z|utc|h|uhr)?"
)
# This writes a time as its days, hours, minutes, seconds, fraction and "a" or "p".
_FIELDS = [(f"^{_TIME}$", r"0\1;\2;\3;0\4;0.\5;\6")]


@dataclasses.dataclass
class TimeOfDay(ScaledColumn, StringColumn):
    """A column of cells such as 09:30, 9:30:15 pm or 36:00, read as seconds since midnight.

    Attributes:
        placeholders: Hashes of the column's own words for a missing value.
    """

    kind = "time"

    placeholders: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        if isinstance(values.dtype, pd.CategoricalDtype):
            return None
        cells, indices = distinct_texts(values)
        texts, counts = NumpyOps.fold(cells), np.bincount(indices, minlength=len(cells))
        if not NumpyOps.matches(texts, r".*\d(?:[:h]| ?[ap]).*").any():  # quicker than parsing
            return None
        seconds, is_valid = _parse(NumpyOps, texts)
        is_unread = ~is_valid & (counts > 0)
        is_stray = is_unread & ~np.isin(texts, missing.AMONG_NUMBERS)
        if not missing.are_placeholders(texts[is_stray]):
            if counts[is_valid].sum() > missing.CLEAR_MAJORITY * counts[is_stray].sum():
                raise missing.stray_error(values.name, "times", cells[is_stray][0])
            return None
        if is_valid.sum() <= is_stray.sum():
            return None
        if NumpyOps.matches(texts, r"\d+:\d\d:\d\d.*").any():  # as in 59:30 beside 1:02:10
            is_ambiguous = NumpyOps.matches(texts, r"\d+:\d\d([.,]\d+)?") & (seconds > 24 * 3600)
            reason = "which could be hours or minutes. Write every time as 0:59:30."
            NumpyOps.refuse(is_ambiguous, cells, values.name, reason)
        missing.warn_of_placeholders(values.name, "times", cells[is_unread].tolist())
        scaling = fit_scaling(np.where(is_valid, seconds, np.nan)[indices])
        return cls(values.name, [scaling], hide_names(sorted(set(texts[is_stray]))))

    def format_cell(self, part: int, value: float) -> str:
        minutes, seconds = divmod(max(round(self.unscaled(part, value)), 0), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"

    def _features(self, ops: StringOps, cells: Any) -> list[Any]:
        texts = ops.fold(cells)
        seconds, is_valid = _parse(ops, texts)
        is_missing = is_among(ops, texts, [*missing.AMONG_NUMBERS, *self.placeholders])
        reason = "which is not a time. Write it as 23:59 or 23:59:30."
        ops.refuse(~is_valid & ~is_missing, cells, self.name, reason)
        return self.scaled(ops.where(is_valid, seconds, np.nan))


def _parse(ops: StringOps, texts: Any) -> tuple[Any, Any]:
    """Return each folded text's seconds, and whether it is a time."""
    texts = ops.rewrite(texts, _HOUR_ALONE)
    is_valid = ops.matches(texts, _TIME)
    *fields, half = ops.split(ops.rewrite(ops.where(is_valid, texts, "0:00"), _FIELDS), ";", 6)
    days, hours, minutes, seconds, fraction = map(ops.numbers, fields)
    is_valid &= (half == "") | (hours <= 12)
    hours = ops.where(half == "", hours, hours % 12 + ops.where(half == "p", 12.0, 0.0))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds + fraction, is_valid
