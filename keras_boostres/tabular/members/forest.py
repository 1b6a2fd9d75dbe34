"""Forests: a member for small tables, and a first look at which features matter."""

import math
from typing import Any, Self

import keras
import numpy as np
from sklearn import ensemble

from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members.imported import ImportedMember, with_every_class
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task
from keras_boostres.trees.importing import checked_forest

SMALL_TABLE = 3000  # rows; a forest's size, and so its latency, grows with them
_MOST_TREES, _MOST_LEAVES = 100, 150_000  # a tree has fewer leaves than rows
_FEWEST_CHOICES = 4  # of features, at a split
# (focus, ramp gain): with few rows for each feature, attend more to what a forest finds relevant.
_EMPHASIS, _WIDE_EMPHASIS, _ROWS_A_FEATURE = (0.5, 0.5), (1.25, 0.25), 15
_EXTRA_TREES = (ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier)
_RANDOM_FOREST = (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier)


class ForestMember(ImportedMember):
    """On few rows, averaging deep trees is often steadier than boosting shallow ones.

    Random thresholds make it smoother than a random forest, and less like the boosted trees.
    """

    name = "extra_trees"
    cost = 0.5

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        """It joins boosted trees, where the loss is least at the mean."""
        is_mean = (task.objective.tree_loss or {}).get("loss") in ("log_loss", "squared_error")
        suits = others and is_mean and len(task.rows) <= SMALL_TABLE
        return cls(task) if suits and budget.allows(1, task.rows) else None

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        rows = with_every_class(self.task, rows)
        trees = min(_MOST_TREES, _MOST_LEAVES // len(self.task.rows))
        # A leaf of one row would store that row's target. A node ends when each of its random
        # splits would make such a leaf, so it needs several to choose from.
        width = rows.x.shape[1]
        choices = min(max(math.isqrt(width), _FEWEST_CHOICES), width)
        settings = {"max_features": choices, "min_samples_leaf": 2}
        fitted = _forest(_EXTRA_TREES, self.task, rows, trees, **settings)
        budget.advance(1)
        return self.as_layer(checked_forest(fitted))


def emphasis(task: Task, rows: Rows) -> np.ndarray:
    """A lone network's gain for each of its inputs."""
    is_wide = len(task.rows) < _ROWS_A_FEATURE * rows.x.shape[1]
    return feature_gains(task, rows, *np.transpose([_WIDE_EMPHASIS if is_wide else _EMPHASIS]))[0]


def feature_gains(
    task: Task, rows: Rows, focuses: np.ndarray, ramp_gains: np.ndarray
) -> np.ndarray:
    """`(networks, inputs)`: each input's relevance to the power of a network's focus."""
    gains = _relevance(task, rows)[task.expansion.sources] ** focuses[:, None]
    gains /= np.sqrt(np.mean(gains**2, axis=1, keepdims=True))
    return gains * np.where(task.expansion.is_ramp, ramp_gains[:, None], 1)


def _relevance(task: Task, rows: Rows) -> np.ndarray:
    """Each encoded feature's importance to a quick forest, from 0 to 1."""
    sample = rows[task.rng.permutation(len(rows))[:SMALL_TABLE]]
    forest = _forest(_RANDOM_FOREST, task, sample, 30, max_features=0.3, max_depth=8)
    importances = forest.feature_importances_
    return (importances + 1e-9) / (importances + 1e-9).max()


def _forest(kinds: tuple[Any, Any], task: Task, rows: Rows, trees: int, **settings: Any) -> Any:
    regressor, classifier = kinds
    kind = classifier if task.objective.num_classes else regressor
    trees, seed = task.capped(trees), int(task.rng.integers(2**31))
    targets = rows.y[:, 0] if rows.y.shape[1] == 1 else rows.y
    return kind(trees, random_state=seed, **settings).fit(rows.x, targets, rows.weights)
