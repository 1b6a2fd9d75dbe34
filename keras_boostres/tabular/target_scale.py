"""Targets that cannot be learnt in their own units."""

import dataclasses
from typing import Any, Self

import numpy as np

from keras_boostres.objectives import Objective

_FAR = 1e3  # spreads from zero, beyond which float32 keeps fewer than four digits of a residual
_SMALLEST, _LARGEST = 1e-6, 1e9  # spreads whose squares stay well inside float32
_UNLIKE = 1.5  # the ratio of spreads from which targets get units of their own


@dataclasses.dataclass
class TargetScale:
    """The model learns `(y - offset) / unit`. For most targets that is y itself.

    Those are shifted or scaled that float32 cannot hold. Several targets of unlike sizes get a
    unit each, because their losses are added up and the largest would drown the others.
    """

    offset: list[float] = dataclasses.field(default_factory=lambda: [0.0])
    unit: float | list[float] = 1.0

    @classmethod
    def fit(cls, y: np.ndarray, objective: Objective) -> Self:
        scale = cls()
        if objective.in_units_of(1.0) is None:
            return scale
        center, spread = np.median(y, axis=0), y.std(axis=0)
        if (is_far := np.abs(center) > _FAR * spread).any():
            scale.offset = np.where(is_far, center, 0).tolist()
        if spread.max() > _UNLIKE * spread.min():
            scale.unit = objective.balancing_units(np.where(spread > 0, spread, 1)).tolist()
        elif spread.max() > 0 and not _SMALLEST < spread.max() < _LARGEST:
            scale.unit = float(2 ** np.round(np.log2(spread.max())))  # which divides exactly
        return scale

    def to_model(self, y: np.ndarray) -> np.ndarray:
        return (y - np.array(self.offset)) / np.array(self.unit)

    def from_model(self, outputs: Any) -> Any:
        """Takes a float64 array or tensor."""
        return outputs * np.array(self.unit) + np.array(self.offset)
