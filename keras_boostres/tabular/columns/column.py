"""What every kind of column does, and the parts that several kinds share."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns.string_ops import NumpyOps, StringOps, TensorOps, distinct_texts
from keras_boostres.trees.frames import IN_MEMORY, Source

# A column remembers its results for this many cells: enough for the levels of most categories,
# and a few megabytes at most.
_MAX_CACHED_CELLS = 2048


@dataclasses.dataclass
class Column:
    """How one raw column becomes features, in pandas and in an export.

    `fit` makes every decision, and stores it in the fields. Those and the name of the class are
    saved with the model as JSON. A saved column that lacks a field gets its default, so `fit` must
    set any new field, and no default may change.

    A column may also have *keys*: hashes of its level and of its words, from which target
    encoding makes further features.

    Attributes:
        kind: What an export's schema calls it: "number", "date", "time", "category" or "text".
        served_dtype: What an export takes: "float64" or "string".
    """

    kind: ClassVar[str]
    served_dtype: ClassVar[str] = "string"
    _classes: ClassVar[dict[str, type["Column"]]] = {}

    name: str

    def __init_subclass__(cls) -> None:
        Column._classes[cls.__name__] = cls

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:
        """Return the fitted column, or None if the values are not of this kind."""
        raise NotImplementedError

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        """Return one float64 vector for each feature, with NaN for a missing value."""
        raise NotImplementedError

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        """Do what `encode` does, in standard TensorFlow ops, to a vector of `served_dtype`."""
        raise NotImplementedError

    def keys(self, values: pd.Series, source: Source = IN_MEMORY) -> np.ndarray:
        """Return the `(rows, num_keys)` keys. A text that has fewer words is filled up with 0."""
        raise NotImplementedError

    def keys_tensor(self, values: Tensor) -> Tensor:
        """Do what `keys` does, in standard TensorFlow ops."""
        raise NotImplementedError

    def format_cell(self, part: int, value: float) -> str:
        """Return a value of the feature number `part` as the raw column would show it."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return how the column is read, in the words of `summary`."""
        return self.kind

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    @property
    def num_codes(self) -> int | None:
        """How many categories get an indicator, or None if the feature is a quantity.

        The feature of a category is a code from 1, with 0 for any rare or unseen value.
        """
        return None

    @property
    def num_keys(self) -> int:
        """How many keys a cell has: one for its level, then one for each of its words."""
        return 0

    @property
    def has_many_levels(self) -> bool:
        """Whether the column is target-encoded, whatever the targets are."""
        return False

    def identifies_rows(self, values: pd.Series, source: Source) -> bool:
        """Return whether these values, which nearly all differ, only tell the rows apart."""
        return False

    def count_rare_rows(self, feature: np.ndarray) -> int:
        """Return how many training rows would have the code 0 had they been held out."""
        return 0

    def count_unseen(self, values: pd.Series, source: Source) -> pd.Series:
        """Return how many rows have each value to which `add_category` could give a code."""
        return pd.Series()

    def add_category(self, name: str, rows: int) -> int:
        """Give a code to a value that so many `rows` have, and return the code."""
        raise NotImplementedError

    def drop_lone_levels(self, feature: np.ndarray, keep_codes: bool) -> np.ndarray:
        """Take the indicator from each level of one row, whose weights would learn its target.

        Args:
            feature: The column's first feature, in the training rows.
            keep_codes: Whether those levels must still be told apart.

        Returns:
            `feature`, as the column encodes it from now on.
        """
        return feature

    def hide_rare_names(self, feature: np.ndarray) -> None:
        """Keep only a hash of each name that few training rows have, given their first feature."""

    def to_dict(self) -> dict[str, Any]:
        return {"class": type(self).__name__, **dataclasses.asdict(self)}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> Any:
        """Restore what `to_dict` gave. A field that is absent keeps its default."""
        kind = Column._classes[stored["class"]]
        names = stored.keys() & {field.name for field in dataclasses.fields(kind)}
        return kind(**{name: stored[name] for name in names})


@dataclasses.dataclass
class StringColumn(Column):
    """A column that reads its cells as strings, with one parser for Python and for the export.

    Parsing is slow, so Python parses each different cell once, and remembers the result.
    """

    def __post_init__(self) -> None:
        self._clear_cache()

    def encode(self, values: pd.Series, source: Source = IN_MEMORY) -> list[np.ndarray]:
        def parse(cells: np.ndarray) -> np.ndarray:
            return np.column_stack(self._features(NumpyOps, cells))

        cells, indices = self._distinct_cells(values, source)
        return [feature[indices] for feature in self._cached("features", cells, parse).T]

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        return self._features(TensorOps, values)

    def _features(self, ops: StringOps, cells: Any) -> list[Any]:
        """Return one vector for each feature. A cell's result must depend on that cell alone."""
        raise NotImplementedError

    def _distinct_cells(self, values: pd.Series, source: Source) -> tuple[np.ndarray, np.ndarray]:
        return distinct_texts(values)

    def _cached(
        self, what: str, cells: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return `compute(cells)`, which has a row for each cell, computing only the new rows."""
        if len(cells) > _MAX_CACHED_CELLS:
            return compute(cells)
        known = self._cache.get(what, {})
        if new := [cell for cell in cells if cell not in known]:
            if len(known) + len(new) > _MAX_CACHED_CELLS:
                known, new = {}, list(cells)
            # The dictionary is replaced and never changed, since another thread may be reading it.
            known = known | dict(zip(new, compute(np.array(new, object)), strict=True))
            self._cache[what] = known
        return np.array([known[cell] for cell in cells])

    def _clear_cache(self) -> None:
        """Forget the remembered results. Whatever changes a field must call this."""
        self._cache: dict[str, dict[str, np.ndarray]] = {}


@dataclasses.dataclass
class ScaledColumn(Column):
    """A column whose features are `(number % period - center) / scale`, computed in float64.

    Attributes:
        scalings: The period, center and scale of each feature. A period of 0 stands for none.
    """

    scalings: list[list[float]]

    def scaled(self, numbers: Any) -> list[Any]:
        """Return the features of an array of numbers or, in an export, of a tensor."""
        return [
            ((numbers % period if period else numbers) - center) / scale
            for period, center, scale in self.scalings
        ]

    def unscaled(self, part: int, value: float) -> float:
        """Return the number behind a value of the feature number `part`."""
        _, center, scale = self.scalings[part]
        return center + scale * float(value)

    def format_cell(self, part: int, value: float) -> str:
        return f"{self.unscaled(part, value):.6g}"


def fit_scaling(numbers: np.ndarray, period: int = 0) -> list[float]:
    """Return one of a `ScaledColumn`'s scalings: the period, the median and the spread."""
    numbers = numbers[~np.isnan(numbers)] if not np.isnan(numbers).all() else np.zeros(1)
    low, q1, median, q3, high = np.quantile(
        numbers % period if period else numbers, [0, 0.25, 0.5, 0.75, 1]
    )
    return [period, float(median), float(q3 - q1 or (high - low) / 2 or 1)]
