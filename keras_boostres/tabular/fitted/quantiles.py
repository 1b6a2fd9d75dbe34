"""Conformal quantiles of a regression's target, from the errors on held-out rows.

A quantile is `prediction + scale(row) * shape(level, prediction)`. A few small trees predict the
scale of a row's error. The shape is an order statistic of the scaled errors of rows with similar
predictions, so it follows a skewed target, and two levels cannot cross.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.stats
from sklearn.ensemble import HistGradientBoostingRegressor

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._typing import Config
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.columns.rare_values import FEW_ROWS
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import QuantileConfig
from keras_boostres.tabular.folds import group_splits
from keras_boostres.trees.forest import pack
from keras_boostres.trees.importing import checked_forest

DEFAULT_LEVELS = (0.1, 0.5, 0.9)
_EXPOSURE_POWER = 0.5
_RECENT_ROWS = 500  # after an update, the quantiles rest on at least so many errors
_CLEARLY_LARGER = 1.2  # the ratio of two mean errors
_ROUNDING_STEPS = 50  # between the errors' median and their outer deciles
_ROWS_A_GROUP, _MAX_GROUPS = 250, 8  # of rows that have a shape of their own
_MISSING = -1e6  # has a place of its own among the trees' inputs, since a column may be all missing


class Outcomes(NamedTuple):
    """Rows, with one target and its prediction in the user's units and for whole exposures."""

    rows: Rows
    y: np.ndarray
    predicted: np.ndarray

    def select(self, chosen: np.ndarray) -> "Outcomes":
        return Outcomes(self.rows[chosen], self.y[chosen], self.predicted[chosen])

    def draw_by_weight(self) -> np.ndarray:
        """Return indices in proportion to the sample weights, as many as the rows are worth.

        Rows of unequal weights are worth fewer than their number: Kish's effective sample size.
        """
        weights = self.rows.weights / self.rows.exposure
        count = round(weights.sum() ** 2 / np.sum(weights**2))
        return np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(count) + 0.5) / count)


@dataclasses.dataclass(frozen=True)
class ErrorDistribution:
    """The distribution of one target about its prediction.

    Attributes:
        errors: Held-out errors, each divided by a scale that was predicted without it. They are
            rounded, so that none is a row's exact error.
        positions: For each error, the mean prediction of many rows like its own; NaN if unknown.
        unit: The mean size of an error.
        bounds: The least and the greatest value that the target can take.
        tree_config: With `tree_weights`, the trees that predict a row's scale in units of `unit`.
        input_scaling: The offset and the unit in which those trees read a prediction.
        constrained: The features that have monotone constraints. The trees then read neither those
            nor the prediction.
        exposure_power: An error grows with this power of the exposure, as that of a sum does.
        num_recent: How many of the last `errors` came from small updates, the oldest first.
    """

    errors: np.ndarray
    positions: np.ndarray
    unit: float
    bounds: list[float]
    tree_config: Config
    tree_weights: list[np.ndarray]
    input_scaling: list[float]
    constrained: list[int]
    exposure_power: float
    num_recent: int = 0

    @classmethod
    def fit(
        cls,
        held_out: Outcomes,
        bounds: list[float],
        constrained: list[int],
        config: QuantileConfig,
        rng: np.random.Generator,
    ) -> Self:
        """Learn from rows that were held out from the model that predicted them."""
        held_out = held_out.select(rng.permutation(len(held_out.y))[: config.max_rows])
        rows, y, predicted = held_out
        errors = (y - predicted) / rows.exposure**_EXPOSURE_POWER
        unit = float(np.abs(errors).mean()) or 1.0
        scaling = [float(np.mean(predicted / rows.exposure)), unit]
        inputs = _tree_inputs(np, rows.x, rows.exposure, predicted, scaling)
        inputs[:, [*constrained, -1] if constrained else []] = 0  # so that no tree splits on them
        layer, scales = _fit_scale_trees(inputs, np.abs(errors) / unit, rows, config, rng)
        drawn = held_out.draw_by_weight()
        return cls(
            _rounded((errors / unit / scales)[drawn]),
            _blurred_positions(predicted)[drawn],
            unit,
            bounds,
            layer.get_config(),
            layer.get_weights(),
            scaling,
            constrained,
            _EXPOSURE_POWER,
        )

    @functools.cached_property
    def trees(self) -> TreeEnsemble:
        """The layer that predicts a row's scale."""
        layer = TreeEnsemble.from_config(self.tree_config)
        layer.set_weights(self.tree_weights)
        return layer

    def quantiles(
        self, x: Any, exposure: Any, predicted: Any, levels: Sequence[float], xp: Any = np
    ) -> Any:
        """Return `(rows, levels)` quantiles, from the model's features and its predictions.

        Args:
            xp: NumPy, or in an export `tf.experimental.numpy`, with tensors for arrays.
        """
        if not self.supports(levels):
            least = self._least_level
            raise ValueError(
                f"The {len(self.errors):,} held-out rows support levels from {least:.3g} to "
                f"{1 - least:.4g}, which is a coverage of {1 - 2 * least:.4g} at most. "
                f"Received levels from {min(levels):.4g} to {max(levels):.6g}."
            )
        centres, shapes = self._shapes(levels)
        scales = self._scales(x, exposure, predicted, xp)[:, None]
        # The distances from the prediction to the quantiles, if it lay at each group's centre.
        distances = [scales * shape for shape in shapes]
        if self.constrained:  # then a quantile must never fall as the prediction rises
            for group, gap in enumerate(np.diff(centres), 1):
                distances[group] = xp.maximum(distances[group], distances[group - 1] - gap)
        # Interpolating as a sum of non-negative terms keeps the levels' order in spite of rounding.
        passed = _clip(xp, (predicted[:, None] - centres[:-1]) / np.diff(centres), 0, 1)
        ones = xp.ones_like(predicted[:, None])
        weights = xp.concatenate([ones, passed], 1) - xp.concatenate([passed, 0 * ones], 1)
        distance = xp.sum(weights[:, :, None] * xp.stack(distances, 1), 1)
        return _clip(xp, predicted[:, None] + distance, *self.bounds)

    def supports(self, levels: Sequence[float]) -> bool:
        """Return whether every group of errors is large enough to reach out to these levels."""
        return min(*levels, 1 - max(levels)) + 1e-9 >= self._least_level

    def renewed(self, recent: Outcomes, config: QuantileConfig) -> Self:
        """Return a distribution of these rows' errors alone. Few rows keep the old scale trees."""
        rng, bounds = np.random.default_rng(0), self.widened(recent.y).bounds
        if len(recent.y) >= _RECENT_ROWS:
            return self.fit(recent, bounds, self.constrained, config, rng)
        recent = recent.select(rng.permutation(len(recent.y)))
        drawn = recent.draw_by_weight()
        return dataclasses.replace(
            self,
            errors=_rounded(self._scaled_errors(recent)[drawn]),
            positions=_blurred_positions(recent.predicted)[drawn],
            bounds=bounds,
            num_recent=0,
        )

    def updated(self, before: Outcomes, shift: float, config: QuantileConfig) -> Self:
        """Return a distribution in which an update's errors replace the oldest ones.

        Args:
            before: Predicted before the model learnt these rows, which flatters their errors.
            shift: The mean change that learning them made. It holds for other rows too.
        """
        before = before.select(np.random.default_rng(0).permutation(len(before.y)))
        after = before._replace(predicted=before.predicted + shift * before.rows.exposure)
        drawn = before.draw_by_weight()
        if (count := len(drawn)) >= _RECENT_ROWS:
            return self.renewed(after, config)
        before, after = before.select(drawn), after.select(drawn)
        new = self._scaled_errors(after)
        kept = np.arange(len(self.errors))
        # The errors of `fit` may be stored in order of size.
        np.random.default_rng(0).shuffle(kept[: len(kept) - self.num_recent])
        kept = kept[count - _RECENT_ROWS :]
        old = self.errors[kept] + np.mean(new - self._scaled_errors(before))
        known = np.unique(self.positions)  # new rows take the nearest, so that none shows its own
        nearest = known[np.abs(after.predicted[:, None] - known).argmin(axis=1)]
        return dataclasses.replace(
            self,
            errors=np.r_[old, _rounded(new, like=np.r_[old, new])],
            positions=np.r_[self.positions[kept], nearest],
            num_recent=min(self.num_recent + count, _RECENT_ROWS),
        )

    def widened(self, y: np.ndarray) -> Self:
        """Return the distribution without any bound that these targets break."""
        (low, high), slack = self.bounds, 1e-6 * self.unit
        if y.min() < low - slack:
            low = 0.0 if y.min() >= 0 else -math.inf
        return dataclasses.replace(self, bounds=[low, math.inf if y.max() > high + slack else high])

    def is_too_narrow_for(self, outcomes: Outcomes) -> bool:
        """Return whether these rows' errors are clearly larger than those that it has learnt."""
        by_chance = 2 / math.sqrt(min(len(outcomes.y), len(self.errors)))
        size = np.abs(self._scaled_errors(outcomes)).mean()
        return size > (_CLEARLY_LARGER + by_chance) * np.abs(self.errors).mean()

    def _scaled_errors(self, outcomes: Outcomes) -> np.ndarray:
        rows, y, predicted = outcomes
        return (y - predicted) / self._scales(rows.x, rows.exposure, predicted, np)

    def _scales(self, x: Any, exposure: Any, predicted: Any, xp: Any) -> Any:
        inputs = _tree_inputs(xp, x, exposure, predicted, self.input_scaling)
        relative = in_chunks(self.trees, inputs) if xp is np else self.trees(inputs)
        return self.unit * xp.asarray(relative[:, 0], "float64") * exposure**self.exposure_power

    @functools.cached_property
    def _groups(self) -> list[np.ndarray]:
        """A mask for each group of errors that has a shape of its own, by rising prediction."""
        count = len(self.errors)
        num_groups = np.clip(count // _ROWS_A_GROUP, 1, _MAX_GROUPS)
        groups = (scipy.stats.rankdata(np.nan_to_num(self.positions)) - 1) * num_groups // count
        return [groups == group for group in np.unique(groups)]

    @property
    def _least_level(self) -> float:
        """The chance that a new error lies below all those of the smallest group."""
        return 1 / (1 + min(map(np.count_nonzero, self._groups)))

    def _shapes(self, levels: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's mean prediction, and the `(groups, levels)` scaled errors."""
        centres = np.array([np.nan_to_num(self.positions)[group].mean() for group in self._groups])
        # Conformal prediction rounds outwards, but in several small groups that would add up.
        outwards = len(self._groups) == 1
        shapes = [_order_statistics(self.errors[group], levels, outwards) for group in self._groups]
        return centres, np.array(shapes)


def target_bounds(y: np.ndarray, *, are_totals: bool) -> list[float]:
    """Return the least and the greatest value that a target can take, judged by these values.

    A target is taken to keep its sign, and to stay a fraction if it has been one. It is a
    percentage if many rows crowd below 100, and it ends wherever many rows pile up on its extreme,
    as ratings and capped amounts do.

    Args:
        are_totals: Whether they grow with an exposure, and so are bounded by zero alone.
    """
    least, greatest = float(y.min()), float(y.max())
    low = 0.0 if least >= 0 else -math.inf
    high = 0.0 if greatest <= 0 and least < 0 else math.inf
    if are_totals:
        return [low, high]
    if least >= 0 and greatest <= 1 and (y % 1).any():
        high = 1.0
    elif least >= 0 and greatest <= 100 and np.count_nonzero(y > 97) > FEW_ROWS:
        high = 100.0
    is_piled = [np.count_nonzero(y == extreme) > FEW_ROWS for extreme in (least, greatest)]
    return [least if is_piled[0] else low, greatest if is_piled[1] else high]


def check_levels(levels: Any) -> list[float]:
    """Return quantile levels as a list, or raise ValueError."""
    values = np.ravel(levels)
    if not len(values) or values.dtype.kind not in "fiu" or not ((values > 0) & (values < 1)).all():
        raise ValueError(
            f"Quantile levels must lie between 0 and 1, as in [0.1, 0.5, 0.9]. Received: {levels}."
        )
    return values.astype(float).tolist()


def _fit_scale_trees(
    inputs: np.ndarray,
    sizes: np.ndarray,
    rows: Rows,
    config: QuantileConfig,
    rng: np.random.Generator,
) -> tuple[TreeEnsemble, np.ndarray]:
    """Return trees that predict the errors' sizes, and each row's size as other rows predict it."""

    def fit(train: Any) -> HistGradientBoostingRegressor:
        trees = HistGradientBoostingRegressor(
            "gamma",
            max_iter=config.scale_trees,
            max_leaf_nodes=config.max_leaves,
            min_samples_leaf=config.min_leaf_rows,
            early_stopping=False,
            random_state=0,
        )
        return trees.fit(inputs[train], sizes[train] + config.scale_floor)

    scales = np.ones(len(rows))
    for train, held_out in group_splits(rows, rng, config.folds):
        scales[held_out] = fit(train).predict(inputs[held_out])
    return pack(checked_forest(fit(slice(None)))), scales


def _tree_inputs(xp: Any, x: Any, exposure: Any, predicted: Any, scaling: list[float]) -> Any:
    offset, unit = scaling
    extra = xp.stack([exposure, (predicted - offset * exposure) / unit], 1)
    inputs = xp.concatenate([x, xp.asarray(extra, "float32")], 1)
    return xp.where(xp.isnan(inputs), np.float32(_MISSING), inputs)


def _clip(xp: Any, values: Any, low: float, high: float) -> Any:
    """Clip float64 values. TensorFlow's `clip` broadcasts with an op that ONNX lacks."""
    return xp.minimum(xp.maximum(values, np.float64(low)), np.float64(high))


def _order_statistics(errors: np.ndarray, levels: Sequence[float], outwards: bool) -> np.ndarray:
    """Return, of the two errors beside each level, the nearer one or the one further out."""
    places = (len(errors) + 1) * np.asarray(levels)
    outer = np.where(np.less(levels, 0.5), np.floor(places + 1e-9), np.ceil(places - 1e-9))
    ranks = outer if outwards else np.round(places)
    return np.sort(errors)[ranks.astype(int).clip(1, len(errors)) - 1]


def _blurred_positions(predicted: np.ndarray) -> np.ndarray:
    """Replace each prediction with the mean of its bin, which holds more than a few rows."""
    count = len(predicted)
    num_bins = np.clip(count // (2 * FEW_ROWS), 1, 3 * _MAX_GROUPS)
    ranks = predicted.argsort(kind="stable").argsort()
    bins = ranks * num_bins // count
    return (np.bincount(bins, predicted) / np.bincount(bins))[bins]


def _rounded(errors: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    """Round errors in steps that suit the spread of `like`, or their own."""
    low, middle, high = np.quantile(errors if like is None else like, [0.1, 0.5, 0.9])
    step = (high - low) / 2 / _ROUNDING_STEPS or 1e-6
    return middle + step * np.round((errors - middle) / step)
