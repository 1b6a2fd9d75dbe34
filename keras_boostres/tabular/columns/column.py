"""The base of every kind of column."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor

MANY_LEVELS = 30  # with more, a level's target statistics say more than its indicator


@dataclasses.dataclass
class Column:
    """How one raw column becomes features, in pandas and in an export. Missing values are NaN.

    `fit` decides everything. The fields, and the class's name, are saved with the model as JSON.

    Attributes:
        kind: What an export's schema calls it: "number", "date", "category" or "text".
        served_dtype: What an export takes: "float64" or "string".
    """

    kind: ClassVar[str]
    served_dtype: ClassVar[str] = "string"
    _classes: ClassVar[dict[str, type["Column"]]] = {}

    name: str

    def __init_subclass__(cls) -> None:
        Column._classes[cls.__name__] = cls

    @classmethod
    def fit(cls, values: pd.Series) -> Self | None:
        """The column, if `values` are of this kind."""
        raise NotImplementedError

    def encode(self, values: pd.Series) -> list[np.ndarray]:
        """One float64 array a feature."""
        raise NotImplementedError

    def encode_tensor(self, values: Tensor) -> list[Tensor]:
        """`encode`, in standard TensorFlow ops, of a vector of `served_dtype`."""
        raise NotImplementedError

    def encode_cell(self, cell: Any, is_keyed: bool) -> tuple[list[float], list[int]] | None:
        """One cell's features, and its keys if asked, where that is quick without pandas."""
        return None

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    @property
    def num_codes(self) -> int | None:
        """If its feature is a code from 1, with 0 for all else: how many codes get an indicator."""
        return None

    @property
    def num_keys(self) -> int:
        """Its slots for target statistics: one for its level, then any for its words."""
        return 0

    @property
    def has_many_levels(self) -> bool:
        """Whether it gets target statistics, whatever the targets are."""
        return False

    def keys(self, values: pd.Series) -> np.ndarray:
        """`(rows, num_keys)` hashes, with 0 for no word."""
        raise NotImplementedError

    def keys_tensor(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def describe(self) -> str:
        """How it is read, for `summary`."""
        return self.kind

    def format_cell(self, part: int, value: float) -> str:
        """A value of its feature number `part`, as the raw column would show it."""
        raise NotImplementedError

    def identifies_rows(self, values: pd.Series) -> bool:
        """Given values that are nearly all different."""
        return False

    def unseen(self, values: pd.Series) -> pd.Series:
        """The counts of the values that `learn` could give a code."""
        return pd.Series()

    def learn(self, name: str, rows: int) -> int:
        """Give a value of so many `rows` a code of its own, and return that."""
        raise NotImplementedError

    def drop_lone_levels(self, feature: np.ndarray, keep_codes: bool) -> np.ndarray:
        """Take the indicator from each level of one row, whose weights would learn its target.

        Args:
            feature: The column's first, in the training rows.
            keep_codes: Whether those levels must still be told apart.

        Returns:
            `feature`, as the column encodes it from now on.
        """
        return feature

    def hide_rare_names(self, feature: np.ndarray) -> None:
        """Keep only a hash of each name that few rows have, given their first `feature`."""

    def to_dict(self) -> dict[str, Any]:
        return {"class": type(self).__name__, **dataclasses.asdict(self)}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> Any:
        """Restore what `to_dict` gave. A field that is absent keeps its default."""
        kind = Column._classes[stored["class"]]
        names = stored.keys() & {field.name for field in dataclasses.fields(kind)}
        return kind(**{name: stored[name] for name in names})
