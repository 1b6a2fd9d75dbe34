"""Boosted trees as a member."""

import inspect
import math
import time
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members.forest import SMALL_TABLE
from keras_boostres.tabular.members.imported import ImportedMember, with_every_class
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task
from keras_boostres.trees.importing import checked_forest

_MAX_TREES, _PATIENCE, _BINS = 2000, 20, 255
_STATISTIC_STEPS = 8
_TREES_A_BINNING = 16  # that take about as long to grow
_FEW_CLASSES, _CLEAR, _MANY_TARGETS = 4, 0.25, 35_000
_SHALLOW = {
    "max_leaf_nodes": 8,
    "l2_regularization": 30,
    "min_samples_leaf": 40,
    "max_features": 0.2,
}
_DEEP = {"max_leaf_nodes": 96, "l2_regularization": 3, "min_samples_leaf": 8, "max_features": 0.25}
# From scikit-learn 1.7.
_TAKES_VALIDATION = "X_val" in inspect.signature(HistGradientBoostingRegressor.fit).parameters


class BoostedTreesMember(ImportedMember):
    """scikit-learn's histogram boosting, which finds the axis-aligned rules that networks miss."""

    name = "boosted_trees"
    cost = 1.0

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.best_rounds = list[int]()
        # A Newton step in log(mean) is (y - mean) / mean, which overshoots a large count. LightGBM
        # damps it, and scikit-learn does not, so take more and smaller steps.
        self.slowness = 2.5 if (task.objective.tree_loss or {}).get("loss") == "poisson" else 1
        self.patience = round(_PATIENCE * self.slowness)

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        objective = task.objective
        if objective.num_classes:
            suits = len(np.unique(task.rows.y)) == objective.num_classes
        else:
            suits = objective.num_outputs == 1
        return cls(task) if suits and objective.tree_loss else None

    @property
    def hidden_features(self) -> list[int]:
        return self.task.many_levelled

    @property
    def most_rounds(self) -> int:
        most = int(self.slowness * _MAX_TREES) // max(self.task.objective.num_classes or 1, 2)
        return min(most, self.task.max_steps or _MAX_TREES)

    @property
    def is_clear(self) -> bool:
        return self.clarity() > _CLEAR

    def clarity(self, trees_a_round: int = 1) -> float:
        """0 if its trials soon fitted noise, and 1 if they went on gaining for long."""
        rounds = np.mean(self.best_rounds or [self.most_rounds])
        if rounds > self.most_rounds - self.patience:
            return 1.0
        return float(np.interp(trees_a_round * rounds / self.slowness, [100, 400], [0, 1]))

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        rows = with_every_class(self.task, rows)
        rounds = self.most_rounds
        if validation is None and self.best_rounds:
            rounds = round(1.15 * np.mean(self.best_rounds))  # more rows bear more trees
        weights = rows.weights if np.ptp(rows.weights) else None
        can_stop = validation is not None and _TAKES_VALIDATION
        fitted, arguments = self._estimator(len(rows), can_stop), {"sample_weight": weights}
        if validation is not None and can_stop:
            held_out = (validation.x, validation.y[:, 0], validation.weights)
            arguments |= dict(zip(["X_val", "y_val", "sample_weight_val"], held_out, strict=True))
        is_hidden = np.isnan(rows.x).all(axis=0)  # scikit-learn cannot bin such a column
        is_hidden[self.hidden_features] = True
        x = np.where(is_hidden, np.float32(0), rows.x)
        for feature in self.task.level_statistics:
            x[:, feature] = _in_even_steps(x[:, feature])
        if weights is not None:
            x = _on_quantiles(x)

        # Add rounds, at most as many again, for as long as they fit in the time and help.
        first = -(-_TREES_A_BINNING // max((self.task.objective.num_classes or 1) - 1, 1))
        done, target = 0, min(rounds, first) if np.isfinite(budget.deadline) else rounds
        if validation is not None and not can_stop:
            target = min(target, 3 * self.patience)
        while True:
            start = time.monotonic()
            fitted.set_params(max_iter=max(target, 1)).fit(x, rows.y[:, 0], **arguments)
            best = fitted.n_iter_ if validation is None else self._best_round(fitted, validation)
            has_stopped = fitted.n_iter_ < target or (
                not can_stop and best <= target - self.patience
            )
            pace = (target - done) / max(time.monotonic() - start, 1e-6)
            affordable = 0.8 * pace * budget.seconds_left
            # Each call bins the rows again, so a few more rounds would cost as much as many.
            if has_stopped or target == rounds or affordable < (target - done) / 2:
                break
            done, target = target, min(target + math.ceil(min(target, affordable)), rounds)

        forest = checked_forest(fitted)
        if validation is not None:
            self.best_rounds.append(best)
            forest.trees = forest.trees[: best * fitted.n_trees_per_iteration_]
        budget.advance(1)
        return self.as_layer(forest)

    def _best_round(self, fitted: Any, validation: Rows) -> int:
        if _TAKES_VALIDATION:
            return max(int(np.argmax(fitted.validation_score_)), 1)
        objective, y = self.task.objective, ops.convert_to_tensor(validation.y, "float32")
        stages = fitted.staged_predict_proba if objective.num_classes else fitted.staged_predict
        losses = []
        for predicted in stages(validation.x):
            score = predicted if objective.link_name == "identity" else np.log(predicted + 1e-30)
            score = ops.convert_to_tensor(score.reshape(len(validation), -1), "float32")
            values = ops.convert_to_numpy(objective.value(y, score))
            losses.append(np.average(values, weights=validation.weights))
        return int(np.argmin(losses)) + 1

    def _estimator(self, rows: int, stops_early: bool) -> Any:
        settings = {
            "learning_rate": 0.06 / self.slowness,
            "l2_regularization": 1.0,
            "min_samples_leaf": int(np.clip(rows // 40, 2, 20)),
            # Statistics say much the same, and a split that sees them all picks the luckiest.
            "max_features": 0.5 - 0.35 * self.task.num_statistics / self.task.rows.x.shape[1],
            "categorical_features": self.task.categorical or None,
            "early_stopping": stops_early,
            "n_iter_no_change": self.patience,
            "warm_start": True,
            "random_state": int(self.task.rng.integers(2**31)),
        }
        objective = self.task.objective
        kind = (
            HistGradientBoostingClassifier
            if objective.num_classes
            else HistGradientBoostingRegressor
        )
        return kind(**settings, **objective.tree_loss or {})


def _in_even_steps(statistic: np.ndarray) -> np.ndarray:
    """Each value as the middle of one of a few steps.

    A level's statistic is a little lower in the folds where its targets are high, since those are
    left out of it. Finer splits would learn that, and it is untrue of new rows.
    """
    low, high = np.quantile(statistic, [0.002, 0.998])
    step = (high - low) / _STATISTIC_STEPS or 1
    return low + step * (np.clip((statistic - low) // step, 0, _STATISTIC_STEPS - 1) + 0.5)


def _on_quantiles(x: np.ndarray) -> np.ndarray:
    """Each value as the nearest of its column's quantiles, which scikit-learn then takes as bins.

    Its own quantiles of weighted rows take ten times as long as the trees.
    """
    x = x.copy()
    for column in x.T:
        known = ~np.isnan(column)
        if len(np.unique(column[known])) > _BINS:
            steps = (np.arange(_BINS) + 0.5) / _BINS
            centres = np.unique(np.quantile(column[known], steps, method="nearest"))
            edges = (centres[1:].astype(float) + centres[:-1]) / 2
            column[known] = centres[np.searchsorted(edges, column[known])]
    return x


class LevelTreesMember(BoostedTreesMember):
    """Trees that also split on many-valued categories themselves, which pays if noise is low."""

    name = "boosted_trees_on_levels"

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        return super().for_auto(task, budget, others) if task.many_levelled else None

    @property
    def hidden_features(self) -> list[int]:
        return []


class SecondTreesMember(BoostedTreesMember):
    """Smaller trees than the first booster's on a noisy table, and larger ones on a clear one."""

    def __init__(self, task: Task, first: BoostedTreesMember) -> None:
        super().__init__(task)
        self.first = first

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        """A small table has a forest instead. With many classes, one booster is slow enough."""
        suits = len(task.rows) > SMALL_TABLE and (task.objective.num_classes or 1) <= _FEW_CLASSES
        has_time = budget.allows(2, task.rows)
        first = first_booster(others)
        return cls(task, first) if first and suits and has_time else None

    @property
    def most_rounds(self) -> int:
        return -(-super().most_rounds // (3 if self.first.is_clear else 1))

    def _estimator(self, rows: int, stops_early: bool) -> Any:
        is_clear = self.first.is_clear
        self.name = "deep_boosted_trees" if is_clear else "shallow_boosted_trees"
        settings = _DEEP if is_clear else _SHALLOW
        return (
            super()
            ._estimator(rows, stops_early)
            .set_params(**settings, learning_rate=0.08 / self.slowness)
        )


def first_booster(members: list[Member]) -> BoostedTreesMember | None:
    return next((each for each in members if isinstance(each, BoostedTreesMember)), None)


def effort_for(task: Task, others: list[Member]) -> float:
    """From 0 to 1, how much of a long training pays: it takes many rows, and little noise.

    A booster has trees for each class, where a network must learn them all in the same steps.
    """
    outputs, booster = max(task.objective.num_outputs - 1, 1), first_booster(others)
    clarity = booster.clarity(trees_a_round=outputs) if booster else 1
    return min(len(task.rows) * outputs / _MANY_TARGETS, 1) * clarity
