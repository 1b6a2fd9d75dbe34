"""The columns of a file that steer training, and are not features."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from keras_boostres.data.frames import find_column, find_columns, source_of
from keras_boostres.tabular.columns import Category
from keras_boostres.tabular.columns.date import DateFormat
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.odd_rows import place


@dataclasses.dataclass
class SideColumns:
    """The time stays a feature too."""

    drop: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    weight_format: NumberFormat | None = None  # that of the first rows read

    def left_out(self, table: pd.DataFrame) -> dict[str, str]:
        """Why each is."""
        reasons = dict.fromkeys(self.drop, "it was dropped")
        reasons |= {self.weight: "it is the weight"} if self.weight else {}
        reasons |= {self.group: "it is the group"} if self.group else {}
        return dict(zip(find_columns(list(reasons), list(table)), reasons.values(), strict=True))

    def weights(self, table: pd.DataFrame) -> np.ndarray | None:
        if self.weight is None:
            return None
        values = _column(table, self.weight)
        self.weight_format = (
            self.weight_format or NumberFormat.infer(values, source_of(values)) or NumberFormat()
        )
        return _complete(self.weight_format.read(values, source_of(values)), values)

    def weights_if_any(self, table: pd.DataFrame) -> np.ndarray | None:
        """Return the weights of a table that need not have their column, as a validation file."""
        try:
            find_columns([self.weight] if self.weight else [], list(table))
        except ValueError:
            return None
        return self.weights(table)

    def groups(self, table: pd.DataFrame) -> np.ndarray | None:
        if self.group is None:
            return None
        values = _column(table, self.group)
        column = Category.fit(values)
        _complete(column.encode(values)[0], values)
        return column.keys(values)[:, 0]

    def times(self, table: pd.DataFrame) -> np.ndarray | None:
        if self.time is None:
            return None
        values = _column(table, self.time)
        if numbers := NumberFormat.infer(values, source_of(values)):
            return _complete(numbers.read(values, source_of(values)), values)
        if not (written := DateFormat.infer(values)):
            raise ValueError(f"The time column, {values.name!r}, must hold dates or numbers.")
        return _complete(written.read(values), values)


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    return table[find_column(name, list(table))]


def _complete(numbers: np.ndarray, values: pd.Series) -> np.ndarray:
    if (is_missing := np.isnan(numbers)).any():
        where = place(values, int(is_missing.argmax()))
        raise ValueError(f"Column {values.name!r} is missing in {where} of the table.")
    return numbers
