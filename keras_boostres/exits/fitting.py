"""Fits an exit to the model's own logits in closed form, without letting it learn any one row.

An exit is a ridge regression with few degrees of freedom for its rows, and a kernel of far lower
rank than their number. A row that it would fit by itself is left out.
"""

import numpy as np
from keras import ops
from scipy import linalg, optimize, special

from keras_boostres._outputs import OutputMeaning
from keras_boostres.exits.calibration import ExitLogits
from keras_boostres.exits.classes import as_choices
from keras_boostres.exits.layers import Exit

MIN_FITTING_ROWS = 100
_PENALTIES = np.logspace(-4, 4, 41)  # These are in units of the mean eigenvalue.
# This is for one output. More outputs tell more about a row, by the square root of their number.
_ROWS_PER_DEGREE_OF_FREEDOM = 4
_ROWS_PER_RANK = 16
_MAX_LEVERAGE = 0.5  # This is the weight of a row's own target in its prediction.
_MIN_ROWS_FOR_A_SCALE = 30
_GUESS_SPREAD = 0.5  # This is how far off a slope's first guess may be, as the log of a factor.


def fit_exit(
    summaries: np.ndarray, targets: np.ndarray, meaning: OutputMeaning
) -> tuple[Exit, np.ndarray]:
    """Return an exit for a block, and each row's logits from a fit that left the row out."""
    kernel, bias, held_out, leverages = ridge(summaries, targets)
    if not (is_ordinary := leverages <= _MAX_LEVERAGE).all():
        kernel, bias, refitted, _ = ridge(summaries[is_ordinary], targets[is_ordinary])
        held_out = (summaries @ kernel + bias).astype("float32")
        held_out[is_ordinary] = refitted
    exit = Exit(targets.shape[1], meaning.applied, logits_for=meaning.activation)
    exit.build((None, summaries.shape[1]))
    exit.kernel.assign(kernel)
    exit.bias.assign(bias)
    _fit_slope(exit, held_out[is_ordinary], targets[is_ordinary])
    return exit, held_out


def fit_last_exit(
    outputs: np.ndarray, targets: np.ndarray, meaning: OutputMeaning
) -> tuple[Exit, np.ndarray]:
    """Return the exit that scores the int8 model's own `outputs`, and their logits."""
    exit = Exit(targets.shape[1], meaning.applied, logits_for=meaning.activation, is_last=True)
    exit.build((None, targets.shape[1]))
    logits = logits_at(exit, outputs)
    _fit_slope(exit, logits, targets)
    return exit, logits


def logits_at(exit: Exit, inputs: np.ndarray) -> np.ndarray:
    return np.array(ops.convert_to_numpy(exit.logits(ops.convert_to_tensor(inputs, "float32"))))


def with_score(exit: Exit, logits: np.ndarray) -> ExitLogits:
    return ExitLogits(logits, lambda z: ops.convert_to_numpy(exit.score(ops.convert_to_tensor(z))))


def ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the kernel, the bias, the leave-one-out predictions and the leverages.

    Features are standardised, and the penalty is the best of those that leave few degrees of
    freedom. scikit-learn's `RidgeCV` cannot limit them, and takes too much memory for many classes.
    """
    rows, width = features.shape
    mean = features.mean(axis=0, dtype=float)
    target_mean = targets.mean(axis=0, dtype=float)
    spread = features.std(axis=0, dtype=float)
    # Scaling up a feature that hardly varies would only magnify its rounding.
    scale = 1 / (spread + 1e-3 * (np.abs(mean) + spread.mean()) + 1e-12)
    x = ((features - mean) * scale).astype("float32")
    y = (targets - target_mean).astype("float32")
    rank = min(rows // _ROWS_PER_RANK, y.shape[1])
    if rank < y.shape[1]:  # The kernels of so many classes would span the rows.
        directions = linalg.eigh(y.T @ y, driver="evd")[1][:, -rank:]
        y = y @ directions @ directions.T

    if width <= rows:
        eigenvalues, basis = linalg.eigh(x.T @ x, driver="evd")
        components = x @ basis
    else:
        eigenvalues, basis = linalg.eigh(x @ x.T, driver="evd")
        components = basis * np.sqrt(eigenvalues.clip(0))
    eigenvalues = eigenvalues.clip(0)
    squares = np.square(components)
    projections = components.T @ y

    def fitted(penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals and the leverages."""
        shrinkage = (1 / (eigenvalues + penalty)).astype("float32")
        leverages = np.minimum(squares @ shrinkage + 1 / rows, 1 - 1e-6)
        return y - components @ (shrinkage[:, None] * projections), leverages

    def held_out_error(penalty: float) -> float:
        residuals, leverages = fitted(penalty)
        return np.square(residuals / (1 - leverages[:, None])).sum()

    penalties = _PENALTIES * (eigenvalues.mean() + 1e-6)
    freedom = np.sum(eigenvalues / (eigenvalues + penalties[:, None]), axis=1)
    most_freedom = rows / (_ROWS_PER_DEGREE_OF_FREEDOM * np.sqrt(rank))
    best = min(penalties[freedom <= most_freedom], key=held_out_error)
    residuals, leverages = fitted(best)
    if width <= rows:
        kernel = basis @ (projections / (eigenvalues + best)[:, None])
    else:
        kernel = x.T @ residuals / best
    kernel = kernel * scale[:, None]
    held_out = target_mean + y - residuals / (1 - leverages[:, None])
    return kernel, target_mean - mean @ kernel, held_out.astype("float32"), leverages


def _fit_slope(exit: Exit, logits: np.ndarray, targets: np.ndarray) -> None:
    """Make an exit's score the log-odds that the model agrees with it.

    A good exit disagrees too seldom to show that slope. The size of its errors on the closest calls
    gives a first guess, which the disagreements then correct.
    """
    choices = as_choices(logits, exit.meaning)
    final = as_choices(targets, exit.meaning)
    two_best = np.argsort(choices, axis=2)[..., -2:]
    margins, true_margins = (
        np.diff(np.take_along_axis(each, two_best, axis=2))[..., 0] for each in (choices, final)
    )
    errors = (true_margins - margins)[np.arange(len(margins)), margins.argmin(axis=1)]
    margins = margins.min(axis=1)
    closest = np.argsort(margins)[: max(len(margins) // 10, _MIN_ROWS_FOR_A_SCALE)]
    guess = np.pi / np.sqrt(3 * np.square(errors[closest]).mean() + 1e-12)  # for a logistic curve
    signs = np.where((choices.argmax(axis=2) == final.argmax(axis=2)).all(axis=1), 1, -1)

    def loss(log_factor: float) -> float:
        log_odds = guess * np.exp(log_factor) * margins
        return (log_factor / _GUESS_SPREAD) ** 2 / 2 - special.log_expit(signs * log_odds).sum()

    exit.slope.assign(guess * np.exp(optimize.minimize_scalar(loss, bounds=(-4, 4)).x))


def fit_temperature(exit: Exit, logits: np.ndarray, targets: np.ndarray) -> None:
    """Bring an exit's probabilities closest to the model's, on the rows that stop there."""
    if exit.is_last or len(logits) < _MIN_ROWS_FOR_A_SCALE:
        return
    choices = as_choices(logits.astype(float), exit.meaning)
    wanted = special.softmax(as_choices(targets, exit.meaning), axis=-1)

    def cross_entropy(log_scale: float) -> float:
        return -np.sum(wanted * special.log_softmax(np.exp(log_scale) * choices, axis=-1))

    found = optimize.minimize_scalar(cross_entropy, bounds=(-4, 4), options={"xatol": 1e-3})
    exit.sharpness.assign(np.exp(found.x))
