"""Which columns a model's predictions depend on."""

import keras
import numpy as np

from keras_boostres._utils.eager import in_chunks

_ROWS_IN_ALL = 8000


def prediction_shifts(
    model: keras.Model, x: np.ndarray, groups: list[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """The mean change in prediction when each group of features is shuffled, scaled to sum to 1."""
    count = int(np.clip(_ROWS_IN_ALL // len(groups), 8, 256))
    rows, donors = x[rng.integers(len(x), size=(2, count))]
    variants = np.concatenate([rows, *(np.where(group, donors, rows) for group in groups)])
    original, *shuffled = in_chunks(model, variants).reshape(len(groups) + 1, -1).astype(float)
    shifts = np.abs(shuffled - original).mean(axis=1) * [group.any() for group in groups]
    return shifts / (shifts.sum() or 1)
