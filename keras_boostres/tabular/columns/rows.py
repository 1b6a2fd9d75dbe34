"""The arrays that carry a table's rows from its columns to the members."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np


@dataclasses.dataclass(frozen=True)
class _Arrays:
    """Arrays that are indexed and joined together. Each has an entry for each row, or is None."""

    x: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: v[rows] for name, v in vars(self).items() if v is not None})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all the parts, one part after another."""
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return cls(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in names})


@dataclasses.dataclass(frozen=True)
class Encoded(_Arrays):
    """Rows without labels, as the `ColumnEncoder` gives them.

    Attributes:
        x: The float32 features. The target encoder appends its own before a member reads them.
        keys: Hashes of the rows' levels and words, which the target encoder looks up.
        exposure: What each row's prediction is proportional to. It is 1 if there is no such column.
    """

    keys: np.ndarray
    exposure: np.ndarray


@dataclasses.dataclass(frozen=True)
class Rows(Encoded):
    """Encoded rows with their labels.

    Attributes:
        y: The `(rows, targets)` labels: class numbers, or targets in the model's units and for a
            unit of exposure.
        weights: The product of each row's sample weight, class weight and exposure.
        queries: Each row's query, in a ranker.
        groups: A number for each row's group or query, whose rows are held out together.
        roles: Each row's role in each split of the user's `cv`, as `(rows, splits)`.
    """

    y: np.ndarray
    weights: np.ndarray
    queries: np.ndarray | None = None
    groups: np.ndarray | None = None
    roles: np.ndarray | None = None

    def normalised(self) -> Self:
        """Return the rows with weights whose mean is 1."""
        return dataclasses.replace(self, weights=self.weights / self.weights.mean())


AnyRows = TypeVar("AnyRows", bound=Encoded)
