"""Fits an exit to the model's own logits in closed form, and chooses the exits that pay."""

import dataclasses
from typing import Self

import keras
import numpy as np
from scipy import linalg, optimize, special
from sklearn.linear_model import LogisticRegression

from keras_boostres.exits.calibration import classes_of, exits_taken
from keras_boostres.exits.layers import Exit, Similarities, has_binary_units, margin

_PENALTIES = np.logspace(-3, 2, 11)  # in units of the mean eigenvalue
_MOST_LANDMARKS, _LANDMARKS_A_FEATURE = 1024, 8
_SMALLEST_EIGENVALUE = 1e-3  # dividing by a smaller one would magnify float32's rounding
_ROWS_TO_SHARPEN = 30


@dataclasses.dataclass
class FittedExit:
    """The parts of an `Exit`, and what it predicts for rows that it has not been fitted on.

    Attributes:
        held_out: Each fitting row's logits, from a fit that left that row out.
    """

    similarities: Similarities
    kernel: np.ndarray
    bias: np.ndarray
    slope: float
    offset: float
    activation: str
    held_out: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, targets: np.ndarray, activation: str) -> Self:
        """Regress the model's logits, `targets`, and learn when the result has the same class.

        This is ridge regression with a Gaussian kernel, in Nystrom's approximation.
        """
        similarities, whitening = _similarities_for(features)
        kernel, bias, held_out = ridge(_applied(similarities, features) @ whitening, targets)
        kernel = whitening @ kernel
        scale = temperature_scale(held_out, targets, activation)
        exit = cls(
            similarities, scale * kernel, scale * bias, 1.0, 0.0, activation, scale * held_out
        )
        agrees = (exit.classes(exit.held_out) == exit.classes(targets)).all(axis=1)
        exit.slope, exit.offset = _platt_scaling(exit.scores(exit.held_out), agrees)
        return exit

    def logits(self, features: np.ndarray) -> np.ndarray:
        return _applied(self.similarities, features) @ self.kernel + self.bias

    def scores(self, logits: np.ndarray) -> np.ndarray:
        margins = margin(keras.ops.convert_to_tensor(logits, "float32"), self.activation)
        return self.slope * keras.ops.convert_to_numpy(margins) + self.offset

    def classes(self, logits: np.ndarray) -> np.ndarray:
        is_sigmoid = self.activation == "sigmoid"
        return classes_of(special.expit(logits) if is_sigmoid else logits, self.activation)

    def as_layer(self, logits: np.ndarray, targets: np.ndarray, name: str) -> Exit:
        """Return the layer, with probabilities calibrated on the rows that stop there."""
        is_enough = len(logits) >= _ROWS_TO_SHARPEN
        sharpness = temperature_scale(logits, targets, self.activation) if is_enough else 1.0
        landmarks, units = self.kernel.shape
        layer = Exit(units, self.activation, landmarks, name=name)
        layer.build((None, *self.similarities.centre.shape))
        scalars = map(np.array, [sharpness, self.slope, self.offset])
        layer.set_weights([self.kernel, self.bias, *scalars, *self.similarities.get_weights()])
        return layer


def _similarities_for(features: np.ndarray) -> tuple[Similarities, np.ndarray]:
    """Return the layer for these rows, and the matrix that whitens its outputs."""
    rows, width = features.shape
    centre, spread = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    # Scaling up a feature that hardly varies would only magnify its rounding.
    scale = 1 / (spread + 1e-3 * (np.abs(centre) + spread.mean()) + 1e-12)
    # Each landmark is a random mixture of all rows, so the model holds no row of its data.
    count = min(_MOST_LANDMARKS, rows, _LANDMARKS_A_FEATURE * width)
    mixtures = np.random.default_rng(0).standard_normal((count, rows), "float32") / rows**0.5
    landmarks = mixtures @ (features - centre).astype("float32")

    layer = Similarities(count)
    layer.build((None, width))
    scaled = landmarks * scale
    layer.set_weights([centre, scale, scaled.T, np.square(scaled).sum(axis=1)])
    values, vectors = linalg.eigh(_applied(layer, landmarks + centre), driver="evd")
    is_kept = values > _SMALLEST_EIGENVALUE
    return layer, vectors[:, is_kept] / np.sqrt(values[is_kept])


def _applied(layer: Similarities, features: np.ndarray) -> np.ndarray:
    return keras.ops.convert_to_numpy(layer(features.astype("float32")))


def ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the kernel, the bias and the leave-one-out predictions at the best penalty.

    scikit-learn's `RidgeCV` does the same, but keeps the predictions of every penalty, which is
    too much for a thousand classes.
    """
    mean, target_mean = features.mean(axis=0, dtype=float), targets.mean(axis=0)
    x, y = (features - mean).astype("float32"), (targets - target_mean).astype("float32")
    energies, basis = linalg.eigh(x.T @ x, driver="evd")
    energies, components = energies.clip(0), x @ basis
    squares, projections = np.square(components), components.T @ y

    def errors_at(penalty: float) -> np.ndarray:
        shrinkage = (1 / (energies + penalty)).astype("float32")
        leverages = squares @ shrinkage + 1 / len(x)
        return (y - components @ (shrinkage[:, None] * projections)) / (1 - leverages[:, None])

    penalties = _PENALTIES * (energies.mean() + 1e-6)
    best = min(penalties, key=lambda penalty: np.square(errors_at(penalty)).sum())
    kernel = basis @ (projections / (energies + best)[:, None])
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
