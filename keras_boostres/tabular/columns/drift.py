"""Whether a column has far more missing or unseen values than it had in training."""

import warnings

import numpy as np
from scipy.stats import binom

from keras_boostres.tabular.columns.column import Column

_FEWEST_ROWS, _SMALLEST_RISE, _CHANCE = 3, 0.1, 1e-4


def gap_rates(column: Column, feature: np.ndarray) -> list[float]:
    """The rates of missing and of unseen values. A small table cannot show either to be 0."""
    return ((_gaps(column, feature) + 1) / (len(feature) + 2)).tolist()


def warn_of_drift(column: Column, feature: np.ndarray, usual_rates: list[float]) -> None:
    words, rows = ["missing or unreadable", "rare or unseen"], len(feature)
    for word, count, usual in zip(words, _gaps(column, feature), usual_rates, strict=True):
        is_far = count / rows > max(usual + _SMALLEST_RISE, min(2 * usual, (1 + usual) / 2))
        if is_far and count >= _FEWEST_ROWS and binom.sf(count - 1, rows, usual) < _CHANCE:
            warnings.warn(
                f"{count / rows:.0%} of column {column.name!r} is {word}, against {usual:.0%} in "
                "training. Check that it is written as it was then.",
                stacklevel=2,
            )


def _gaps(column: Column, feature: np.ndarray) -> np.ndarray:
    unseen = 0 if column.num_codes is None else np.count_nonzero(feature == 0)
    return np.array([np.count_nonzero(np.isnan(feature)), unseen])
