"""The members that scikit-learn grows and that are then imported: boosted trees and extra trees."""

import dataclasses
import functools
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from keras import ops
from sklearn import ensemble

from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import BoostingConfig, ExtraTreesConfig, clip
from keras_boostres.tabular.members.member import Trained, ValidationRun
from keras_boostres.tabular.task.budget import REFIT_TIME, Budget
from keras_boostres.tabular.task.monotone import make_monotone
from keras_boostres.tabular.task.task import Task
from keras_boostres.trees.forest import Forest, pack
from keras_boostres.trees.importing import checked_forest

# scikit-learn 1.6, which hosted notebooks ship, cannot stop on given rows.
_TAKES_VALIDATION = (
    "X_val" in inspect.signature(ensemble.HistGradientBoostingRegressor.fit).parameters
)
_BINS = 255  # the number of bins in scikit-learn's histograms
_NEARLY_ALL = 0.92  # trees that have seen this share of the rows are not grown again
_TREES_A_BINNING = 16  # so many trees take about as long to grow as the rows take to bin


@dataclasses.dataclass(frozen=True)
class BoostedTrees:
    """Histogram gradient boosting, which finds the axis-aligned rules that networks miss.

    Attributes:
        slowdown: Divides the learning rate, and multiplies the patience.
        on_levels: Whether it splits on the levels of categories that are also target-encoded.
    """

    is_network: ClassVar[bool] = False

    name: str
    config: BoostingConfig
    max_rounds: int
    slowdown: float = 1.0
    on_levels: bool = False

    @property
    def patience(self) -> int:
        return round(self.config.patience * self.slowdown)

    def describe(self) -> str:
        rate = self.config.learning_rate / self.slowdown
        return (
            f"up to {self.max_rounds} rounds of {self.config.max_leaves} leaves, at rate {rate:g}"
        )

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        scores, best_rounds = [], []
        for (train, held_out), part in zip(task.folds, budget.split(len(task.folds)), strict=True):
            start = time.monotonic()
            fitted, best = self._grow(task, train, held_out, self.max_rounds, part)
            seconds = time.monotonic() - start
            best_rounds.append(best)
            scores.append(
                _raw_scores(task, held_out, functools.partial(_after_round, fitted, best))
            )
        rounds_used = float(np.mean(best_rounds))

        def finish(weights: np.ndarray, budget: Budget) -> Trained:
            if _should_refit(task, seconds, budget):
                rounds = min(round(self.config.refit_rounds * rounds_used), self.max_rounds)
                forest = checked_forest(
                    self._grow(task, task.rows, task.rows[:0], rounds, budget)[0]
                )
            else:
                forest = checked_forest(fitted)
                forest.trees = forest.trees[: best_rounds[-1] * fitted.n_trees_per_iteration_]
            layer = as_member_layer(task, forest)
            if task.monotonic.any():
                make_monotone(layer, task.monotonic)
            return Trained([layer])

        return ValidationRun(np.concatenate(scores), finish, rounds_used if len(held_out) else None)

    def _grow(
        self, task: Task, train: Rows, held_out: Rows, rounds: int, budget: Budget
    ) -> tuple[Any, int]:
        """Return a booster and its best round. `held_out` or the budget may stop it early."""
        train = _with_needed_labels(task, train)
        weights = train.weights if np.ptp(train.weights) else None
        x, y = self._features(task, train, is_weighted=weights is not None), train.y[:, 0]
        validation = {}
        if len(held_out) and _TAKES_VALIDATION:
            rows = held_out if task.objective.num_classes else _with_needed_labels(task, held_out)
            validation = {"X_val": rows.x, "y_val": rows.y[:, 0], "sample_weight_val": rows.weights}
        booster = self._booster(task, len(train), stops_early=bool(validation))

        # scikit-learn cannot stop at a deadline, nor in version 1.6 on given rows. In those cases
        # the booster grows a few rounds first, and then doubles their number while that pays.
        done, target = 0, rounds
        if math.isfinite(budget.deadline):
            target = math.ceil(_TREES_A_BINNING / max((task.objective.num_classes or 1) - 1, 1))
        elif len(held_out) and not validation:
            target = 3 * self.patience
        while True:
            start, target = time.monotonic(), min(target, rounds)
            booster.set_params(max_iter=target).fit(x, y, weights, **validation)
            best = _best_round(task, booster, held_out)
            pace = (target - done) / max(time.monotonic() - start, 1e-6)
            affordable = 0.8 * pace * budget.seconds_left
            has_ended = booster.n_iter_ < target or best <= target - self.patience
            # Each call bins the rows again, so a few more rounds would cost as much as many.
            if has_ended or target == rounds or affordable < (target - done) / 2:
                budget.advance(1)
                return booster, best
            done, target = target, target + math.ceil(min(target, affordable))

    def _features(self, task: Task, train: Rows, *, is_weighted: bool) -> np.ndarray:
        """Return training features that let the trees split only where they should."""
        is_hidden = np.isnan(train.x).all(axis=0)  # scikit-learn cannot bin such a column
        is_hidden[[] if self.on_levels else task.many_levelled] = True
        x = np.where(is_hidden, np.float32(0), train.x)
        for feature in task.level_encodings:
            x[:, feature] = _in_even_bins(x[:, feature], self.config.encoding_bins)
        return _on_quantiles(x) if is_weighted else x

    def _booster(self, task: Task, rows: int, *, stops_early: bool) -> Any:
        """Return scikit-learn's unfitted booster for so many training rows."""
        config, is_classifier = self.config, bool(task.objective.num_classes)
        kind = ensemble.HistGradientBoostingRegressor
        kind = ensemble.HistGradientBoostingClassifier if is_classifier else kind
        encoded_share = len(task.target_encodings) / task.rows.x.shape[1]
        shares = [config.max_features, config.max_encoded_features]
        return kind(
            learning_rate=config.learning_rate / self.slowdown,
            max_leaf_nodes=config.max_leaves,
            min_samples_leaf=clip(rows // 40, config.rows_a_leaf),
            l2_regularization=config.l2,
            max_features=float(np.interp(encoded_share, [0, 1], shares)),
            categorical_features=task.categorical or None,
            monotonic_cst=task.monotonic if task.monotonic.any() else None,
            early_stopping=stops_early,
            n_iter_no_change=self.patience,
            warm_start=True,
            random_state=int(task.rng.integers(2**31)),
            **task.objective.tree_loss or {},
        )


@dataclasses.dataclass(frozen=True)
class ExtraTrees:
    """Deep trees with random thresholds, which are smoother than boosted ones and err elsewhere."""

    is_network: ClassVar[bool] = False
    name: ClassVar[str] = "extra_trees"

    config: ExtraTreesConfig
    num_trees: int

    def describe(self) -> str:
        return f"{self.num_trees} trees"

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        scores = []
        for train, held_out in task.folds:
            start = time.monotonic()
            fitted = self._grow(task, train)
            seconds = time.monotonic() - start
            predict = getattr(fitted, "predict_proba", fitted.predict)
            scores.append(_raw_scores(task, held_out, predict))
        budget.advance(1)

        def finish(weights: np.ndarray, budget: Budget) -> Trained:
            final = self._grow(task, task.rows) if _should_refit(task, seconds, budget) else fitted
            budget.advance(1)
            return Trained([as_member_layer(task, checked_forest(final))])

        return ValidationRun(np.concatenate(scores), finish)

    def _grow(self, task: Task, train: Rows) -> Any:
        train = _with_needed_labels(task, task.sample(train, self.config.max_rows))
        is_classifier, width = bool(task.objective.num_classes), train.x.shape[1]
        kind = ensemble.ExtraTreesClassifier if is_classifier else ensemble.ExtraTreesRegressor
        forest = kind(
            self.num_trees,
            max_features=min(max(math.isqrt(width), self.config.min_features), width),
            min_samples_leaf=2,  # a leaf of one row would store that row's target
            random_state=int(task.rng.integers(2**31)),
        )
        return forest.fit(train.x, train.y[:, 0], train.weights)


def as_member_layer(task: Task, forest: Forest) -> TreeEnsemble:
    """Import trees. In a regression, they are made to give standardised scores as networks do."""
    if task.objective.num_classes:
        return pack(forest)
    trees_averaged = len(forest.trees) if forest.link == "mean" else 1
    # Trees with one value in a leaf take turns over the targets.
    turns = len(task.scale) // forest.trees[0].values.shape[1]
    for index, tree in enumerate(forest.trees):
        scale = task.scale if turns == 1 else task.scale[index % turns]
        tree.values = tree.values / (scale * trees_averaged)
    forest.baseline, forest.link = (forest.baseline - task.baseline) / task.scale, "linear"
    return pack(forest)


def _should_refit(task: Task, seconds: float, budget: Budget) -> bool:
    """Return whether growing trees again on all the rows will help, and fits in the time left.

    Args:
        seconds: The time that they took on one fold.
    """
    # What a user's `cv` holds out may be few rows, but the latest.
    has_cv = task.rows.roles is not None
    missed_much = has_cv or len(task.folds[-1].train) < _NEARLY_ALL * len(task.rows)
    return task.has_unused_rows and missed_much and budget.seconds_left > REFIT_TIME * seconds


def _best_round(task: Task, booster: Any, held_out: Rows) -> int:
    """Return the round of the least loss on the held-out rows, or without any, the last."""
    if not len(held_out):
        return booster.n_iter_
    if _TAKES_VALIDATION:
        return max(int(np.argmax(booster.validation_score_)), 1)
    y, losses = ops.convert_to_tensor(held_out.y, "float32"), []
    for predicted in _staged_predictions(booster, held_out.x):
        scores = ops.convert_to_tensor(_as_scores(task, predicted)[:, 0], "float32")
        losses.append(ops.convert_to_numpy(task.objective.value(y, scores)) @ held_out.weights)
    return int(np.argmin(losses)) + 1


def _staged_predictions(booster: Any, x: np.ndarray) -> Iterator[np.ndarray]:
    return getattr(booster, "staged_predict_proba", booster.staged_predict)(x)


def _after_round(booster: Any, number: int, x: np.ndarray) -> np.ndarray:
    return next(itertools.islice(_staged_predictions(booster, x), number - 1, None))


def _raw_scores(task: Task, rows: Rows, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the raw scores that scikit-learn's `predict` gives the rows, which may be none."""
    if not len(rows):
        return np.empty((0, 1, task.objective.num_outputs))
    return _as_scores(task, predict(rows.x))


def _as_scores(task: Task, predicted: np.ndarray) -> np.ndarray:
    """Return scikit-learn's predictions as the objective's `(rows, 1, outputs)` raw scores."""
    predicted = predicted.reshape(len(predicted), 1, -1)
    return predicted if task.objective.link_name == "identity" else np.log(predicted + 1e-12)


def _with_needed_labels(task: Task, rows: Rows) -> Rows:
    """Add a row of almost no weight for each label that scikit-learn needs and the rows lack.

    Its trees predict only the classes that they meet, and refuse counts that are all 0.
    """
    if task.objective.num_classes:
        absent = np.setdiff1d(np.arange(task.objective.num_classes), rows.y)
    else:
        absent = np.ones(int(task.objective.link_name == "exponential" and not rows.y.any()))
    if not len(absent):
        return rows
    extra = rows[np.zeros(len(absent), int)]
    extra = dataclasses.replace(extra, y=absent[:, None], weights=np.full(len(absent), 1e-6))
    return Rows.joined([rows, extra])


def _in_even_bins(values: np.ndarray, bins: int) -> np.ndarray:
    """Replace each value with the middle of one of a few bins of equal width."""
    low, high = np.quantile(values, [0.002, 0.998])
    step = (high - low) / bins or 1
    return low + step * (np.clip((values - low) // step, 0, bins - 1) + 0.5)


def _on_quantiles(x: np.ndarray) -> np.ndarray:
    """Replace each value with the nearest of its column's quantiles, which become the bins.

    scikit-learn's own quantiles of weighted rows take ten times as long as the trees.
    """
    x = x.copy()
    for column in x.T:
        known = ~np.isnan(column)
        if len(np.unique(column[known])) > _BINS:
            levels = (np.arange(_BINS) + 0.5) / _BINS
            centres = np.unique(np.quantile(column[known], levels, method="nearest"))
            edges = (centres[1:].astype(float) + centres[:-1]) / 2
            column[known] = centres[np.searchsorted(edges, column[known])]
    return x
