"""What a blend asks of each of its members."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import keras
import numpy as np

from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.task import Task


class Trained(NamedTuple):
    """A member's final layers. `TableModel` says what such a layer takes and gives.

    Attributes:
        predictors: For each predictor in the layers, the validated one that it stands for. Those
            that stand for the same one share its weight.
    """

    layers: Sequence[keras.Layer]
    predictors: Sequence[int] = (0,)


class ValidationRun(NamedTuple):
    """What came of training a member on each fold.

    Attributes:
        scores: The raw scores of the held-out rows, fold after fold, as `(rows, predictors,
            outputs)`. Most members are one predictor, and each predictor gets a blend weight. A
            member that is alone may leave out the last folds, if time runs short.
        finish: Takes those weights and a budget, and returns the final layers. It is where a
            member learns the held-out rows, and it is not called if all the weights are 0.
        boosting_rounds_used: A booster's best round, averaged over the folds.
    """

    scores: np.ndarray
    finish: Callable[[np.ndarray, Budget], Trained]
    boosting_rounds_used: float | None = None


class Member(Protocol):
    """One way to learn a task.

    Attributes:
        is_network: Whether Keras trains it. Other members may run on a thread beside that.
    """

    is_network: ClassVar[bool]

    @property
    def name(self) -> str:
        """What `summary` calls it."""

    def describe(self) -> str:
        """Return its settings in a few words, for `summary`."""

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        """Train on each of the task's folds, and score the rows that it holds out."""
