"""Encoded rows, with or without their labels."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np


@dataclasses.dataclass(frozen=True)
class _Arrays:
    """Every field is None, or has one entry a row."""

    x: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: v[rows] for name, v in vars(self).items() if v is not None})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return cls(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in names})


@dataclasses.dataclass(frozen=True)
class Encoded(_Arrays):
    """What the columns give: features, keys for target statistics, and exposures or ones."""

    keys: np.ndarray
    exposure: np.ndarray


@dataclasses.dataclass(frozen=True)
class Rows(Encoded):
    """Labelled rows. Those that members get have their target statistics at the end of `x`.

    Attributes:
        y: `(rows, targets)`, for a unit of exposure.
        groups: Numbers. A group's rows are held out together.
        roles: `(rows, splits)`: each row's part in the splits of the user's `cv`.
    """

    y: np.ndarray
    weights: np.ndarray
    queries: np.ndarray | None = None
    groups: np.ndarray | None = None
    roles: np.ndarray | None = None

    def normalised(self) -> Self:
        return dataclasses.replace(self, weights=self.weights / self.weights.mean())


AnyRows = TypeVar("AnyRows", bound=Encoded)
