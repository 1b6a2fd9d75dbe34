"""The imported member of a blend."""

import time
from typing import Any

import keras
import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from keras_boostres import objectives
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.encoder import ColumnEncoder
from keras_boostres.tabular.reencoding import reencode
from keras_boostres.tabular.task import Rows, Task
from keras_boostres.trees.fitted import Forest
from keras_boostres.trees.importing import read_forest
from keras_boostres.trees.packing import pack

_MAX_TREES = 2000


class BoostedTreesMember:
    """scikit-learn's histogram boosting, which finds the axis-aligned rules that networks miss."""

    cost = 1.5

    def __init__(self, task: Task) -> None:
        self.task, self.best_rounds = task, list[int]()

    @staticmethod
    def suits(task: Task) -> bool:
        classes = task.objective.num_classes
        if classes:
            return len(np.unique(task.rows.y)) == classes
        return task.objective.num_outputs == 1 and _loss_settings(task.objective) is not None

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        classes = self.task.objective.num_classes or 1
        rounds = min(_MAX_TREES // max(classes, 2), self.task.max_steps or _MAX_TREES)
        if validation is None and self.best_rounds:
            rounds = round(1.15 * np.mean(self.best_rounds))  # more rows bear more trees
        fitted = self._estimator(len(rows), stops_early=validation is not None)
        arguments = {"sample_weight": rows.weights}
        if validation is not None:
            held_out = (validation.x, validation.y[:, 0], validation.weights)
            arguments |= dict(zip(["X_val", "y_val", "sample_weight_val"], held_out, strict=True))

        # Under a time limit, double the rounds for as long as that is likely to fit.
        target = min(rounds, 4) if np.isfinite(budget.deadline) else rounds
        while True:
            start = time.monotonic()
            fitted.set_params(max_iter=max(target, 1)).fit(rows.x, rows.y[:, 0], **arguments)
            last_took = time.monotonic() - start
            if fitted.n_iter_ < target or target == rounds or 3 * last_took > budget.seconds_left:
                break
            target = min(2 * target, rounds)

        forest = read_forest(fitted)
        if validation is not None:
            best = max(int(np.argmax(fitted.validation_score_)), 1)
            self.best_rounds.append(best)
            forest.trees = forest.trees[: best * fitted.n_trees_per_iteration_]
        budget.advance(1)
        return as_member(forest, self.task)

    def _estimator(self, rows: int, *, stops_early: bool) -> Any:
        settings = {
            "learning_rate": 0.06,
            "l2_regularization": 1.0,
            "min_samples_leaf": int(np.clip(rows // 40, 2, 20)),
            "max_features": 0.5,
            "categorical_features": self.task.categorical or None,
            "early_stopping": stops_early,
            "n_iter_no_change": 20,
            "warm_start": True,
            "random_state": int(self.task.rng.integers(2**31)),
        }
        if self.task.objective.num_classes:
            return HistGradientBoostingClassifier(**settings)
        return HistGradientBoostingRegressor(
            **settings, **_loss_settings(self.task.objective) or {}
        )


def import_own_trees(
    fitted: Any, task: Task, encoder: ColumnEncoder, names: list[str]
) -> keras.Layer:
    """A user's `init_model`, fitted on the raw columns `names`, as a member on encoded ones."""
    forest = read_forest(fitted)
    if forest.num_features != len(names):
        raise ValueError(
            f"`init_model` was fitted on {forest.num_features} columns, and X has {len(names)}."
        )
    member = as_member(reencode(forest, encoder, names), task)
    outputs = (task.objective.num_classes, task.objective.num_outputs)
    if (member.num_classes, member.num_classes or member.num_outputs) != outputs:
        raise ValueError(
            f"`init_model` has {member.num_classes or 'no'} classes and {member.num_outputs} "
            f"scores a row, and this task has {outputs[0] or 'no'} classes and {outputs[1]}."
        )
    return member


def as_member(forest: Forest, task: Task) -> keras.Layer:
    """In regression, make the trees give standardised scores, as networks do."""
    if task.objective.num_classes:
        return pack(forest)
    if (forest.link == "exponential") != isinstance(task.objective, objectives.Poisson):
        raise ValueError(
            f"`init_model` has a {forest.link} link, and {type(task.objective).__name__} does not."
        )
    trees_averaged = len(forest.trees) if forest.link == "mean" else 1
    turns = len(task.scale) // forest.trees[0].values.shape[1]
    for index, tree in enumerate(forest.trees):
        scale = task.scale if turns == 1 else task.scale[index % turns]
        tree.values = tree.values / (scale * trees_averaged)
    forest.baseline, forest.link = (forest.baseline - task.baseline) / task.scale, "linear"
    return pack(forest)


def _loss_settings(objective: objectives.Objective) -> dict[str, Any] | None:
    if isinstance(objective, objectives.Quantile):
        return {"loss": "quantile", "quantile": objective.quantile}
    losses = {
        objectives.SquaredError: "squared_error",
        objectives.Huber: "absolute_error",
        objectives.Poisson: "poisson",
    }
    return {"loss": losses[type(objective)]} if type(objective) in losses else None
