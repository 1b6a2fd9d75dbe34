"""What a model predicts: its classes or its numbers, and the units in which it learns them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.number_format import NumberFormat

MAX_CLASSES = 1000
# Further from zero than this many standard deviations, float32 keeps under four digits of an error.
_MAX_OFFSET = 1e3
_MIN_SPREAD, _MAX_SPREAD = 1e-6, 1e9  # the squares of these stay well inside float32
_MAX_SPREAD_RATIO = 1.5  # between two targets that share a unit


@dataclasses.dataclass
class TargetScale:
    """The model learns `(y - offset) / unit`. For most targets that is y itself.

    A target is shifted or scaled if float32 cannot hold it. Several targets of unlike sizes get a
    unit each, because their losses are added up and the largest would drown the others.
    """

    offset: list[float] = dataclasses.field(default_factory=lambda: [0.0])
    unit: float | list[float] = 1.0

    @classmethod
    def fit(cls, y: np.ndarray, objective: Objective) -> Self:
        """Choose the scale of `(rows, targets)` values, if the objective allows other units."""
        scale = cls()
        if objective.in_units_of(1.0) is None:
            return scale
        center, spread = np.median(y, axis=0), y.std(axis=0)
        if (is_far := np.abs(center) > _MAX_OFFSET * spread).any():
            scale.offset = np.where(is_far, center, 0).tolist()
        if spread.max() > _MAX_SPREAD_RATIO * spread.min():
            scale.unit = objective.balancing_units(np.where(spread > 0, spread, 1)).tolist()
        elif spread.max() > 0 and not _MIN_SPREAD < spread.max() < _MAX_SPREAD:
            scale.unit = float(2 ** np.round(np.log2(spread.max())))  # which divides exactly
        return scale

    def to_model(self, y: np.ndarray) -> np.ndarray:
        """Return targets in the units in which the model learns them."""
        return (y - np.array(self.offset)) / np.array(self.unit)

    def from_model(self, outputs: Any) -> Any:
        """Return a float64 array or tensor of the model's outputs in the targets' own units."""
        return outputs * np.array(self.unit) + np.array(self.offset)


@dataclasses.dataclass(frozen=True)
class Targets:
    """All that `fit` inferred from `y`.

    Attributes:
        name: The name of the target's column, if it had one.
        classes: A classifier's sorted labels, or None.
        class_weights: The weight of a row of each class, or None.
        count: The number of targets of a regression, or None if there is no such check.
        columns: The names of several targets that came in a DataFrame, or None.
        scale: Converts from the user's units to the model's.
        number_format: How the file that the model was fitted on wrote the target.
    """

    name: Any = None
    classes: np.ndarray | None = None
    class_weights: np.ndarray | None = None
    count: int | None = None
    columns: list[str] | None = None
    scale: TargetScale = dataclasses.field(default_factory=TargetScale)
    number_format: NumberFormat = dataclasses.field(default_factory=NumberFormat)

    @classmethod
    def of_classes(cls, y: Any, classes: Any, class_weight: Any) -> Self:
        """Find a classifier's classes in `y`, unless `classes` lists them."""
        found = np.unique(_as_labels(y if classes is None else classes))
        if found.dtype.kind == "f":
            check_classification_targets(check_array(found, ensure_2d=False, input_name="y"))
        if not 2 <= len(found) <= MAX_CLASSES:
            raise ValueError(
                f"A classifier needs from 2 to {MAX_CLASSES:,} classes. The target has "
                f"{len(found):,} class{'es' * (len(found) != 1)}, starting {found[:3].tolist()}."
            )
        labels, weights = _as_labels(y), np.ones(len(found))
        if isinstance(class_weight, Mapping):  # it also weighs the classes that `y` lacks
            labels = found
        is_present = np.isin(found, labels)
        weights[is_present] = compute_class_weight(
            class_weight, classes=found[is_present], y=labels[np.isin(labels, found)]
        )
        return cls(getattr(y, "name", None), found, weights)

    def encode(self, y: Any) -> np.ndarray:
        """Return checked `(rows, targets)` numbers: the user's own, or the classes' positions."""
        if self.classes is None:
            if self.columns and isinstance(y, pd.DataFrame):
                named = y.rename(columns=str)
                y = named[self.columns] if set(named) == set(self.columns) else y
            numbers = as_numbers(y)
            if self.count not in (None, numbers.shape[1]):
                raise ValueError(
                    f"The model has {self.count} target{'s' * (self.count != 1)}. "
                    f"Received y of shape {numbers.shape}."
                )
            return numbers
        labels = _as_labels(y)
        codes = pd.Index(self.classes).get_indexer(labels)
        if (codes < 0).any():
            raise ValueError(
                f"The label {labels[codes < 0].tolist()[0]!r} is not among the model's classes, "
                f"{self.classes[:20].tolist()}."
            )
        return codes[:, None].astype(float)

    def weights_of(self, encoded: np.ndarray) -> np.ndarray:
        """Return the class weight of each row of encoded targets."""
        if self.class_weights is None:
            return np.ones(len(encoded))
        return self.class_weights[encoded[:, 0].astype(int)]

    def totals(self, rates: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Return the model's targets or predictions in the user's units, for whole exposures."""
        return self.scale.from_model(rates) * exposure[:, None]


def as_numbers(y: Any) -> np.ndarray:
    """Return a regression's targets as a finite `(rows, targets)` matrix."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    targets = check_array(y, dtype=float, ensure_2d=False, input_name="y")
    return targets.reshape(len(targets), -1)


def _as_labels(y: Any) -> np.ndarray:
    labels = column_or_1d(y if y is None else np.asarray(y), warn=True)
    # In a list of strings, NumPy would turn NaN into the label "nan".
    if missing := pd.isna(np.array(y, object) if isinstance(y, list | tuple) else labels).sum():
        raise ValueError(f"The target is missing (NaN) in {missing} rows.")
    return labels
