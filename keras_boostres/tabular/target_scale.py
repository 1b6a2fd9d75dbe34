"""Targets that float32 cannot hold as they are."""

import dataclasses
from typing import Any, Self

import numpy as np

from keras_boostres.objectives import Objective

_FAR = 1e3  # spreads from zero, beyond which float32 keeps fewer than four digits of a residual
_SMALLEST, _LARGEST = 1e-6, 1e9  # spreads whose squares stay well inside float32


@dataclasses.dataclass
class TargetScale:
    """The model learns `(y - offset) / unit`. For most targets that is y itself."""

    offset: list[float] = dataclasses.field(default_factory=lambda: [0.0])
    unit: float = 1.0

    @classmethod
    def fit(cls, y: np.ndarray, objective: Objective) -> Self:
        scale = cls()
        if objective.in_units_of(1.0) is None:
            return scale
        center, spread = np.median(y, axis=0), y.std(axis=0)
        if (is_far := np.abs(center) > _FAR * spread).any():
            scale.offset = np.where(is_far, center, 0).tolist()
        if spread.max() > 0 and not _SMALLEST < spread.max() < _LARGEST:
            scale.unit = float(2 ** np.round(np.log2(spread.max())))  # which divides exactly
        return scale

    def to_model(self, y: np.ndarray) -> np.ndarray:
        return (y - np.array(self.offset)) / self.unit

    def from_model(self, outputs: Any) -> Any:
        """Takes a float64 array or tensor."""
        return outputs * self.unit + np.array(self.offset)
