"""Which rows are held out."""

import numpy as np

from keras_boostres.tabular.task import Rows

MIN_ROWS = 20  # fewer cannot spare any
_FOLDS, _ENOUGH_ROWS, _MOST_ROWS = 4, 1200, 6000


def validation_folds(
    rows: Rows, by_class: bool, rng: np.random.Generator, folds: int = _FOLDS
) -> list[np.ndarray]:
    """Masks of held-out rows: one for a large table, and up to four for a small one."""
    if len(rows) < MIN_ROWS:
        return []
    order = rng.permutation(len(rows))
    if by_class:
        order = order[np.argsort(rows.y[order, 0], kind="stable")]
    folds = max(folds, len(rows) // _MOST_ROWS)
    fold_of = np.empty(len(rows), int)
    fold_of[order] = np.arange(len(rows)) % folds
    if by_class:  # every class must stay among the training rows
        _, first_rows, counts = np.unique(rows.y, return_index=True, return_counts=True)
        fold_of[first_rows[counts == 1]] = -1
    needed = min(_FOLDS, -(-_ENOUGH_ROWS * folds // len(rows)))
    return [mask for fold in range(needed) if (mask := fold_of == fold).any()]
