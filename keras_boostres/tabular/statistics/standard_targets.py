import dataclasses
from typing import Self

import numpy as np

from keras_boostres.tabular.rows import Rows

MOST_TARGETS = 32
_FURTHEST = 20  # standard deviations


@dataclasses.dataclass(frozen=True)
class StandardTargets:
    """Labels as centred, scaled columns: the targets, or indicators of some `classes`."""

    classes: list[int]
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, rows: Rows, classes: list[int]) -> Self:
        columns = _columns(rows, classes)
        center = np.average(columns, 0, rows.weights)
        variance = np.average((columns - center) ** 2, 0, rows.weights)
        # Classes share a scale, or a rare one's few rows would stand out most.
        scale = np.sqrt(np.full_like(variance, variance.max()) if classes else variance)
        return cls(classes, center, np.where(scale > 0, scale, 1))

    def __call__(self, rows: Rows) -> np.ndarray:
        standard = (_columns(rows, self.classes) - self.center) / self.scale
        return standard.clip(-_FURTHEST, _FURTHEST)


def leading_classes(rows: Rows, num_classes: int | None) -> list[int]:
    """The second of two, and otherwise the most frequent first."""
    if num_classes in (None, 2):
        return [1] if num_classes else []
    counts = np.bincount(rows.y[:, 0].astype(int))
    return np.argsort(-counts, kind="stable")[:MOST_TARGETS].tolist()


def _columns(rows: Rows, classes: list[int]) -> np.ndarray:
    return (rows.y == classes if classes else rows.y[:, :MOST_TARGETS]).astype(float)
