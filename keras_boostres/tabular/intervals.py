"""Conformal prediction intervals, scaled by a model of the noise."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_number
from keras_boostres._typing import Config
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.folds import group_splits
from keras_boostres.tabular.rows import Rows
from keras_boostres.trees.forest import pack
from keras_boostres.trees.importing import checked_forest

_FOLDS, _MOST_ROWS = 3, 10_000
_RECENT_ROWS = 500  # whose errors the intervals rest on after an update, at least
_CLEARLY_LARGER = 1.2  # the ratio of two mean errors
_STEPS_A_SPREAD = 50  # to which errors are rounded


@dataclasses.dataclass(frozen=True)
class Intervals:
    """Everything is in the model's units, and for a row's whole exposure.

    Attributes:
        config, weights: Of the trees that predict the size of a row's error, in units of `unit`.
        scores: Held-out errors, each divided by a size predicted without it. They are
            rounded outwards, so that none is a row's exact error.
        can_be_negative: Whether any target has been.
        num_recent: How many of the last `scores` came from small updates, the oldest first.
    """

    config: Config
    weights: list[np.ndarray]
    unit: float
    scores: np.ndarray
    can_be_negative: bool = True
    num_recent: int = 0

    @classmethod
    def fit(
        cls, rows: Rows, predictions: np.ndarray, max_steps: int | None, rng: np.random.Generator
    ) -> Self:
        """`rows` were held out from whatever made `predictions`."""
        chosen = rng.permutation(len(rows))[:_MOST_ROWS]
        rows, predictions = rows[chosen], predictions[chosen].astype(float)
        errors = (rows.y - predictions)[:, 0] * rows.exposure
        unit = float(np.abs(errors).mean()) or 1.0
        # The floor keeps rows that were lucky from claiming no noise at all.
        x, sizes = _inputs(rows.x, rows.exposure, predictions), np.abs(errors) / unit + 0.05

        def trees(train: Any) -> HistGradientBoostingRegressor:
            settings = {
                "max_leaf_nodes": 6,
                "min_samples_leaf": 30,
                "early_stopping": False,
                "random_state": 0,
            }
            model = HistGradientBoostingRegressor(
                "gamma", max_iter=min(40, max_steps or 40), **settings
            )
            return model.fit(x[train], sizes[train])

        expected = np.ones(len(rows))
        for train, held_out in group_splits(rows, rng, _FOLDS):
            expected[held_out] = trees(train).predict(x[held_out])
        layer = pack(checked_forest(trees(slice(None))))
        return cls(
            layer.get_config(), layer.get_weights(), unit, _rounded(errors / unit / expected)
        )

    def updated(
        self, rows: Rows, predictions: np.ndarray, move: float, max_steps: int | None
    ) -> Self:
        """Return intervals that follow the errors of later rows.

        Enough rows replace all that was learnt. The errors of fewer replace the oldest ones.

        Args:
            predictions: Made before the model learnt `rows`, which flatters their errors.
            move: The mean change that learning them made. It holds for other rows too.
        """
        scores = self._scores_of(rows, predictions + move)
        rng = np.random.default_rng(0)
        if len(rows) >= _RECENT_ROWS:
            fresh = self.fit(rows, predictions + move, max_steps, rng)
            return dataclasses.replace(fresh, can_be_negative=self.can_be_negative)
        fitted, recent = np.split(self.scores, [len(self.scores) - self.num_recent])
        earlier = np.r_[rng.permutation(fitted), recent][len(rows) - _RECENT_ROWS :]
        earlier += np.mean(scores - self._scores_of(rows, predictions))
        later = rng.permutation(_rounded(scores, like=np.r_[earlier, scores]))
        num_recent = min(self.num_recent + len(rows), _RECENT_ROWS)
        return dataclasses.replace(self, scores=np.r_[earlier, later], num_recent=num_recent)

    def are_too_narrow_for(self, rows: Rows, predictions: np.ndarray) -> bool:
        """Return whether these rows' errors are clearly larger than those that it has learnt."""
        chance = 2 / math.sqrt(min(len(rows), len(self.scores)))
        sizes = np.abs(self._scores_of(rows, predictions))
        return sizes.mean() > (_CLEARLY_LARGER + chance) * np.abs(self.scores).mean()

    def _scores_of(self, rows: Rows, predictions: np.ndarray) -> np.ndarray:
        """Return each row's error, divided by the size that is expected of it."""
        errors = (rows.y - predictions)[:, 0] * rows.exposure
        return errors / self._sizes(rows.x, rows.exposure, predictions)[:, 0]

    def around(
        self, x: np.ndarray, exposure: np.ndarray, predictions: np.ndarray, coverage: float
    ) -> np.ndarray:
        """`(rows, 2)` distances from the predictions. Each tail holds half of the misses."""
        check_number("coverage", coverage, 0, 1)
        count = len(self.scores)
        outside = math.floor((count + 1) * (1 - coverage) / 2 + 1e-9)
        if not outside:
            raise ValueError(
                f"The {count} held-out rows support a coverage of {(count - 1) / (count + 1):.4g} "
                f"at most. Received: coverage={coverage}."
            )
        quantiles = np.sort(self.scores)[[outside - 1, count - outside]]
        return self._sizes(x, exposure, predictions) * quantiles

    def _sizes(self, x: np.ndarray, exposure: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        layer = TreeEnsemble.from_config(self.config)
        layer.set_weights(self.weights)
        return self.unit * in_chunks(layer, _inputs(x, exposure, predictions))


def _rounded(scores: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    """Sort the scores, and round them away from the median of `like`, or from their own."""
    low, middle, high = np.quantile(scores if like is None else like, [0.1, 0.5, 0.9])
    step = (high - low) / 2 / _STEPS_A_SPREAD or 1e-6
    steps = (np.sort(scores) - middle) / step
    return middle + step * np.sign(steps) * np.ceil(np.abs(steps))


def _inputs(x: np.ndarray, exposure: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    # Missing values get a place of their own, since a column may have nothing else.
    numbers = np.c_[x, exposure, predictions[:, 0] * exposure].astype("float32")
    return np.nan_to_num(numbers, nan=-1e6)
