"""What a blend asks of each of its members.

A *member* is one way to learn a table, such as boosted trees. A *predictor* is what gets a blend
weight: most members are one, and the batched ensemble has one for each of its regularisations.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import keras
import numpy as np

from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.task.budget import Budget
from keras_boostres.tabular.task.task import Task

# A loss takes rows, and `(candidates, rows, outputs)` probabilities or raw scores for them. It
# returns a number for each candidate, of which the lowest is the best.
Loss = Callable[[Rows, np.ndarray], np.ndarray]


class Trained(NamedTuple):
    """What a member adds to the model.

    Attributes:
        layers: Built layers. `TableModel` says what such a layer takes and gives.
        predictors: For each predictor in the layers, the number of the validated predictor that it
            stands for. Those that stand for the same one share its weight.
    """

    layers: Sequence[keras.Layer]
    predictors: Sequence[int] = (0,)


class ValidationRun(NamedTuple):
    """What came of training a member on each fold.

    Attributes:
        scores: The raw scores of the held-out rows, fold after fold, as `(rows, predictors,
            outputs)`. `held_out_scores` gives them for a layer.
        finish: A function that takes the predictors' blend weights and a budget, and returns the
            final layers. It is where a member learns the held-out rows. It is not called if all
            the weights are 0.
        boosting_rounds_used: A booster's best round, averaged over the folds.
    """

    scores: np.ndarray
    finish: Callable[[np.ndarray, Budget], Trained]
    boosting_rounds_used: float | None = None


class Member(Protocol):
    """One way to learn a task. `make_plan` lists the members of "auto".

    Attributes:
        is_network: Whether Keras trains it. Other members may run on a second thread, so they must
            take every random number from `task.rng`, and none from a Keras initializer.
    """

    is_network: ClassVar[bool]

    @property
    def name(self) -> str:
        """What `summary` calls it."""

    def describe(self) -> str:
        """Return its settings in a few words, for `summary`."""

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        """Train on each of the task's folds, and score the rows that it holds out."""
