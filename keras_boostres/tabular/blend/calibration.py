"""Temperatures for probabilities."""

import numpy as np
import scipy.optimize
from scipy.special import softmax

from keras_boostres.tabular.rows import Rows


def choose_temperature(probabilities: np.ndarray, rows: Rows) -> float:
    def loss(log_temperature: float) -> float:
        logits = np.log(probabilities + 1e-12) / np.exp(log_temperature)
        # Drawn towards 1 by a prior that weighs as much as a few rows.
        return log_loss(rows, softmax(logits, axis=1)) + 2 * log_temperature**2 / len(rows)

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-1, 2)).x))


def log_loss(rows: Rows, probabilities: np.ndarray) -> float:
    right = probabilities[np.arange(len(rows)), rows.y[:, 0].astype(int)]
    return np.average(-np.log(right + 1e-12), weights=rows.weights)
