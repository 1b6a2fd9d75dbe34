"""Each column's part in a prediction, by sampled Shapley values."""

from collections.abc import Callable, Iterator

import numpy as np

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.rows import Encoded

_STEPS_A_ROW, _FEWEST_DONORS = 240, 4
_CELLS_AT_ONCE = 4_000_000


class Shapley:
    """Walks from background rows to a row, a column at a time, in a random order and its reverse.

    The steps of a walk add up to the change in the prediction, and every row takes the same walks.

    Attributes:
        baseline: The mean prediction of the background, for each output.
    """

    def __init__(
        self, predict: Callable[[Encoded], np.ndarray], encoder: ColumnEncoder, background: Encoded
    ) -> None:
        self.predict, self.encoder = predict, encoder
        columns = len(encoder.inputs)
        count = min(max(_STEPS_A_ROW // (2 * columns), _FEWEST_DONORS), len(background))
        ranks = np.random.default_rng(0).permuted(np.tile(np.arange(columns), (count, 1)), axis=1)
        self.ranks = np.r_[ranks, columns - 1 - ranks]
        self.donors = background[np.tile(np.arange(count), 2)]
        self.starts = predict(self.donors)
        self.baseline = predict(background).mean(axis=0)
        # Exact values average to 0 over the background, so any mean is the few donors' bias.
        self.bias = np.mean([*self._walks(background)], axis=0)

    def values(self, rows: Encoded, outputs: np.ndarray) -> np.ndarray:
        """`(rows, columns)`, for each row's one output."""
        return np.array(
            [(each - self.bias)[:, o] for each, o in zip(self._walks(rows), outputs, strict=True)]
        )

    def _walks(self, rows: Encoded) -> Iterator[np.ndarray]:
        """Each row's `(columns, outputs)` mean steps."""
        walks, columns = self.ranks.shape
        # After step s of a walk, the columns of a later rank are still the donor's.
        is_given = self.ranks[:, None] > np.arange(columns)[:, None]
        size = max(_CELLS_AT_ONCE // (walks * columns * (rows.x.shape[1] + rows.keys.shape[1])), 1)
        for start in range(0, len(rows), size):
            part = rows[start : start + size][:, None, None]
            points = self.encoder.replace_cells(part, self.donors[:, None], is_given)
            predictions = self._predict_changed(points)
            starts = np.broadcast_to(self.starts[:, None], predictions[:, :, :1].shape)
            steps = np.diff(predictions, axis=2, prepend=starts)
            yield from np.take_along_axis(steps, self.ranks[None, :, :, None], 2).mean(axis=1)

    def _predict_changed(self, points: Encoded) -> np.ndarray:
        """Of `(rows, walks, steps)` points. Where a row has its donor's value, nothing moves."""
        is_new = np.ones(points.exposure.shape, bool)
        x = points.x.view("int32")  # so that NaN equals NaN
        is_new[..., 1:] = (
            (x[:, :, 1:] != x[:, :, :-1]).any(-1)
            | (points.keys[:, :, 1:] != points.keys[:, :, :-1]).any(-1)
            | (np.diff(points.exposure) != 0)
        )
        return self.predict(points[is_new])[is_new.cumsum().reshape(is_new.shape) - 1]
