"""Which columns a model's predictions depend on."""

from collections.abc import Callable

import numpy as np

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.rows import Encoded

_ROWS_IN_ALL = 8000


def prediction_shifts(
    predict: Callable[[Encoded], np.ndarray],
    encoder: ColumnEncoder,
    table: Encoded,
    rng: np.random.Generator,
) -> dict[str, float]:
    """The mean change in prediction when each column is shuffled, scaled to sum to 1."""
    columns = len(encoder.inputs)
    count = int(np.clip(_ROWS_IN_ALL // columns, 8, 256))
    rows, donors = (table[chosen] for chosen in rng.integers(len(table), size=(2, count)))
    masks = np.eye(columns + 1, columns, -1, bool)
    variants = Encoded.joined([encoder.replace_cells(rows, donors, mask) for mask in masks])
    original, *shuffled = predict(variants).reshape(columns + 1, -1)
    shifts = np.abs(shuffled - original).mean(axis=1)
    return {c.name: s for c, s in zip(encoder.inputs, shifts / (shifts.sum() or 1), strict=True)}
