"""Fits an exit to the model's own logits in closed form, and chooses the exits that pay."""

import dataclasses
from typing import Self

import keras
import numpy as np
from scipy import linalg, optimize, special
from sklearn.linear_model import LogisticRegression

from keras_boostres.exits.guarantee import exits_taken
from keras_boostres.exits.layers import has_binary_units, margin
from keras_boostres.exits.outputs import classes_of

_PENALTIES = np.logspace(-4, 2, 13)  # in units of the mean eigenvalue
_ROWS_TO_SHARPEN = 30


@dataclasses.dataclass
class FittedExit:
    """The weights of an `Exit`, and what it predicts for rows that it has not been fitted on.

    Attributes:
        held_out: Each fitting row's logits, from a fit that left that row out.
    """

    kernel: np.ndarray
    bias: np.ndarray
    slope: float
    offset: float
    activation: str
    held_out: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, targets: np.ndarray, activation: str) -> Self:
        """Regress the model's logits, `targets`, and learn when the result has the same class."""
        kernel, bias, held_out = ridge(features, targets)
        scale = temperature_scale(held_out, targets, activation)
        exit = cls(scale * kernel, scale * bias, 1.0, 0.0, activation, scale * held_out)
        agrees = (exit.classes(exit.held_out) == exit.classes(targets)).all(axis=1)
        exit.slope, exit.offset = _platt_scaling(exit.scores(exit.held_out), agrees)
        return exit

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def scores(self, logits: np.ndarray) -> np.ndarray:
        margins = margin(keras.ops.convert_to_tensor(logits, "float32"), self.activation)
        return self.slope * keras.ops.convert_to_numpy(margins) + self.offset

    def classes(self, logits: np.ndarray) -> np.ndarray:
        is_sigmoid = self.activation == "sigmoid"
        return classes_of(special.expit(logits) if is_sigmoid else logits, self.activation)

    def weights(self, logits: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
        """Return the layer's weights, with probabilities calibrated on the rows that stop there."""
        is_enough = len(logits) >= _ROWS_TO_SHARPEN
        sharpness = temperature_scale(logits, targets, self.activation) if is_enough else 1.0
        return [self.kernel, self.bias, *map(np.array, [sharpness, self.slope, self.offset])]


def ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the kernel, the bias and the leave-one-out predictions at the best penalty.

    scikit-learn's `RidgeCV` does the same, but keeps the predictions of every penalty, which is
    too much for a thousand classes, and takes several times as long.
    """
    mean, target_mean = features.mean(axis=0, dtype=float), targets.mean(axis=0)
    spread = features.std(axis=0, dtype=float)
    # Scaling up a feature that hardly varies would only magnify its rounding.
    scale = spread + 1e-3 * (np.abs(mean) + spread.mean()) + 1e-12
    x, y = ((features - mean) / scale).astype("float32"), targets - target_mean
    rows, width = x.shape

    if is_wide := width > rows:  # decompose whichever Gram matrix is smaller
        energies, basis = linalg.eigh(x @ x.T, driver="evd")
        components = basis * np.sqrt(energies.clip(0))
    else:
        energies, basis = linalg.eigh(x.T @ x, driver="evd")
        components = x @ basis
    squares, projections = np.square(components), components.T @ y.astype("float32")

    def errors_at(penalty: float) -> np.ndarray:
        shrinkage = (1 / (energies.clip(0) + penalty)).astype("float32")
        leverages = squares @ shrinkage + 1 / rows
        return (y - components @ (shrinkage[:, None] * projections)) / (1 - leverages[:, None])

    penalties = _PENALTIES * (energies.mean() + 1e-6)
    best = min(penalties, key=lambda penalty: np.square(errors_at(penalty)).sum())
    shrinkage = 1 / (energies.clip(0) + best)[:, None]
    if is_wide:
        kernel = x.T @ (basis @ (shrinkage * (basis.T @ y)))
    else:
        kernel = basis @ (shrinkage * projections)
    kernel = kernel / scale[:, None]
    return kernel, target_mean - mean @ kernel, targets - errors_at(best)


def temperature_scale(logits: np.ndarray, targets: np.ndarray, activation: str) -> float:
    """Return the factor that brings the logits' probabilities closest to those of `targets`."""
    if has_binary_units(logits.shape[1], activation):
        logits, targets = (np.stack([z, np.zeros_like(z)], -1) for z in (logits, targets))
    wanted = special.softmax(targets, axis=-1)

    def cross_entropy(log_scale: float) -> float:
        return -np.sum(wanted * special.log_softmax(np.exp(log_scale) * logits, axis=-1))

    found = optimize.minimize_scalar(cross_entropy, bounds=(-4, 4), options={"xatol": 1e-3})
    return float(np.exp(found.x))


def _platt_scaling(margins: np.ndarray, agrees: np.ndarray) -> tuple[float, float]:
    """Fit the log-odds of agreement, to targets that stay short of 0 and 1 as Platt's do."""
    targets = np.where(agrees, 1 - 1 / (agrees.sum() + 2), 1 / ((~agrees).sum() + 2))
    unit = margins.std() + 1e-12
    fitted = LogisticRegression(C=100).fit(
        np.tile(margins / unit, 2)[:, None],
        np.repeat([True, False], len(margins)),
        sample_weight=np.r_[targets, 1 - targets],
    )
    return float(fitted.coef_[0, 0] / unit), float(fitted.intercept_[0])


@dataclasses.dataclass(frozen=True)
class Costs:
    """The seconds that a row takes in each block, and in the exit after each block but the last."""

    blocks: np.ndarray
    exits: np.ndarray

    def mean_time(self, scores: np.ndarray, threshold: float, kept: list[int]) -> float:
        """Return a row's mean time with only the `kept` exits, from `(rows, exits)` scores."""
        depth = np.cumsum(self.blocks)
        overheads = np.cumsum(np.r_[self.exits[kept], 0])
        times = np.r_[depth[kept], depth[-1]] + overheads
        return float(times[exits_taken(scores[:, kept], threshold)].mean())

    def paying_exits(self, scores: np.ndarray, threshold: float) -> list[int]:
        """Drop exits one at a time, for as long as one costs more than it saves."""
        kept = np.flatnonzero(np.isfinite(self.exits)).tolist()
        while kept:
            fewer = ([each for each in kept if each != dropped] for dropped in kept)
            best = min(fewer, key=lambda exits: self.mean_time(scores, threshold, exits))
            if self.mean_time(scores, threshold, best) > self.mean_time(scores, threshold, kept):
                break
            kept = best
        return kept
