"""Fits exits to the model's own logits in closed form, and keeps those that save time."""

import dataclasses
from typing import NamedTuple, Self

import keras
import numpy as np
from scipy import linalg, optimize, special
from sklearn.linear_model import LogisticRegression

from keras_boostres.exits.calibration import (
    LOG_ODDS,
    Guarantee,
    Limit,
    activation_of,
    classes_of,
    exits_taken,
    logits_of,
    lowest_threshold,
    mistakes_allowed,
    mistakes_of,
)
from keras_boostres.exits.layers import Exit, Similarities, has_binary_units, margin
from keras_boostres.exits.rows import StageOutputs

MIN_FITTING_ROWS = 100
_PENALTIES = np.logspace(-3, 2, 11)  # in units of the mean eigenvalue
_MAX_LANDMARKS, _LANDMARKS_PER_FEATURE = 1024, 8
_MIN_EIGENVALUE = 1e-3  # dividing by a smaller one would magnify float32's rounding
_MIN_ROWS_FOR_TEMPERATURE = 30


class Exits(NamedTuple):
    """One layer for each early block, the positions of those in use, and their threshold."""

    layers: list[Exit]
    kept: list[int]
    threshold: float
    guarantee: Guarantee


def fit_exits(fitting: StageOutputs, calibration: StageOutputs, limit: Limit) -> Exits:
    """Fit an exit to each block, keep those that save time, and calibrate their threshold.

    Args:
        fitting: The outputs of stages that alternate between a block and its summary.
        calibration: The same for other rows.
        limit: The share of mistakes that the threshold may make.
    """
    activation = activation_of(np.r_[fitting.outputs, calibration.outputs])
    targets = logits_of(fitting.outputs, activation)
    exits = [FittedExit.fit(x, targets, activation) for x in _summaries(fitting)]

    # The exits are chosen before the calibration rows are looked at, or the bound would not hold.
    costs = measured_costs(fitting)
    scores, classes = _scores_and_classes(exits, [exit.held_out for exit in exits])
    differs = mistakes_of(classes, classes_of(fitting.outputs, activation), None)
    rate = (mistakes_allowed(len(calibration), limit.share) + 1) / len(calibration)
    likely_threshold = lowest_threshold(scores, differs, LOG_ODDS, rate * len(fitting))
    kept = costs.paying_exits(scores, likely_threshold)

    logits = [exit.logits(x) for exit, x in zip(exits, _summaries(calibration), strict=True)]
    new_scores, classes = _scores_and_classes(exits, logits)
    final = classes_of(calibration.outputs, activation)
    threshold, guarantee = limit.calibrate(
        new_scores[:, kept], classes[:, kept], final, calibration.labels, LOG_ODDS
    )
    if costs.mean_time(new_scores, threshold, kept) >= costs.mean_time(new_scores, threshold, []):
        kept, guarantee = [], dataclasses.replace(guarantee, mistakes=0)

    # Temperature scaling changes no class, so it may use every row.
    taken = np.array([*kept, -1])[exits_taken(np.r_[scores, new_scores][:, kept], threshold)]
    targets = np.r_[targets, logits_of(calibration.outputs, activation)]
    layers = []
    for index, exit in enumerate(exits):
        stops, seen = taken == index, np.r_[exit.held_out, logits[index]]
        layers.append(exit.as_layer(seen[stops], targets[stops], f"exit_{index + 1}"))
    return Exits(layers, kept, threshold, guarantee)


def _summaries(seen: StageOutputs) -> list[np.ndarray]:
    return [summary for (summary,) in seen.results[1::2]]


def _scores_and_classes(
    exits: list["FittedExit"], logits: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(rows, exits)` scores and `(rows, exits, ...)` classes, from each exit's logits."""
    pairs = list(zip(exits, logits, strict=True))
    scores = np.stack([exit.scores(z) for exit, z in pairs], axis=1)
    return scores, np.stack([exit.classes(z) for exit, z in pairs], axis=1)


@dataclasses.dataclass
class FittedExit:
    """The parts of an `Exit`, and what it predicts for rows that it has not been fitted on.

    Attributes:
        slope: With `offset`, it turns a margin into the log-odds that the model agrees.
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
        """Regress the model's logits, `targets`, and learn how often the classes then agree.

        This is ridge regression with a Gaussian kernel, in Nystrom's approximation.
        """
        similarities, whitening = _similarities_for(features)
        kernel, bias, held_out = ridge(
            _similarities_of(similarities, features) @ whitening, targets
        )
        kernel = whitening @ kernel
        scale = temperature_scale(held_out, targets, activation)
        exit = cls(
            similarities, scale * kernel, scale * bias, 1.0, 0.0, activation, scale * held_out
        )
        agrees = (exit.classes(exit.held_out) == exit.classes(targets)).all(axis=1)
        exit.slope, exit.offset = _platt_scaling(exit.scores(exit.held_out), agrees)
        return exit

    def logits(self, features: np.ndarray) -> np.ndarray:
        return _similarities_of(self.similarities, features) @ self.kernel + self.bias

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Return the log-odds that the whole model gives each row the same class."""
        margins = margin(keras.ops.convert_to_tensor(logits, "float32"), self.activation)
        return self.slope * keras.ops.convert_to_numpy(margins) + self.offset

    def classes(self, logits: np.ndarray) -> np.ndarray:
        is_sigmoid = self.activation == "sigmoid"
        return classes_of(special.expit(logits) if is_sigmoid else logits, self.activation)

    def as_layer(self, logits: np.ndarray, targets: np.ndarray, name: str) -> Exit:
        """Return the layer, with probabilities calibrated on the rows that stop there."""
        is_enough = len(logits) >= _MIN_ROWS_FOR_TEMPERATURE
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
    count = min(_MAX_LANDMARKS, rows, _LANDMARKS_PER_FEATURE * width)
    mixtures = np.random.default_rng(0).standard_normal((count, rows), "float32") / rows**0.5
    landmarks = mixtures @ (features - centre).astype("float32")

    layer = Similarities(count)
    layer.build((None, width))
    scaled = landmarks * scale
    layer.set_weights([centre, scale, scaled.T, np.square(scaled).sum(axis=1)])
    values, vectors = linalg.eigh(_similarities_of(layer, landmarks + centre), driver="evd")
    is_kept = values > _MIN_EIGENVALUE
    return layer, vectors[:, is_kept] / np.sqrt(values[is_kept])


def _similarities_of(layer: Similarities, features: np.ndarray) -> np.ndarray:
    return keras.ops.convert_to_numpy(layer(features.astype("float32")))


def ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the kernel, the bias and the leave-one-out predictions at the best penalty.

    scikit-learn's `RidgeCV` does the same, but keeps the predictions of every penalty, which is
    too much for a thousand classes.
    """
    mean, target_mean = features.mean(axis=0, dtype=float), targets.mean(axis=0)
    x, y = (features - mean).astype("float32"), (targets - target_mean).astype("float32")
    eigenvalues, basis = linalg.eigh(x.T @ x, driver="evd")
    eigenvalues, components = eigenvalues.clip(0), x @ basis
    squares, projections = np.square(components), components.T @ y

    def errors_at(penalty: float) -> np.ndarray:
        shrinkage = (1 / (eigenvalues + penalty)).astype("float32")
        leverages = squares @ shrinkage + 1 / len(x)
        return (y - components @ (shrinkage[:, None] * projections)) / (1 - leverages[:, None])

    penalties = _PENALTIES * (eigenvalues.mean() + 1e-6)
    best = min(penalties, key=lambda penalty: np.square(errors_at(penalty)).sum())
    kernel = basis @ (projections / (eigenvalues + best)[:, None])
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


def measured_costs(seen: StageOutputs) -> Costs:
    """Return the times that the stages took, less what it took to start a stage for each block.

    In the final model, blocks with no exit between them run as one stage. The quickest summary
    shows what starting a stage costs.
    """
    blocks, exits = seen.seconds[::2], seen.seconds[1::2]
    return Costs(np.maximum(blocks - exits.min(), blocks / 2), exits)
