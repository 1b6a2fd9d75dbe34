"""The base of every member of a blend."""

from typing import ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._typing import Tensor
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task


class Member:
    """One way to learn a task.

    An instance trains: on several folds, and then without `validation` on all rows. A saved blend
    holds only the trained layers, so the class methods say how to use one.

    Attributes:
        name: What `summary` calls it. Its layer takes this name.
        cost: The time that it takes, relative to the others.
        layer_type: What `train` returns, by which a loaded layer finds its class.
        reads_expansion: Whether the layer takes the `FeatureExpansion` of the encoded columns.
        goes_on: Whether its run on all rows goes on from its last trial.
    """

    name: str
    cost: ClassVar[float]
    layer_type: ClassVar[type[keras.Layer]]
    reads_expansion: ClassVar[bool] = True
    goes_on: ClassVar[bool] = False

    def __init__(self, task: Task) -> None:
        self.task = task

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list["Member"]) -> Self | None:
        """The member that joins `others` in `auto`, if it suits the task and the time left."""
        return None

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        raise NotImplementedError

    def prepare_final_run(self, weights: np.ndarray) -> np.ndarray:
        """Given its predictors' blend weights, pick those that go on. One may be picked twice."""
        return np.flatnonzero(weights)

    def narrowed(self, layer: keras.Layer, picks: np.ndarray) -> keras.Layer:
        """A layer of its own, with just these of the trial's predictors."""
        return layer

    @classmethod
    def count_predictors(cls, layer: keras.Layer) -> int:
        """How many blend weights the layer takes."""
        return 1

    @classmethod
    def scores(
        cls, layer: keras.Layer, inputs: Tensor, blend: keras.Model, training: bool | None
    ) -> Tensor:
        """`(rows, predictors, outputs)`; by default from probabilities or standardised scores."""
        outputs = layer(inputs, training=training)[:, None]
        if blend.num_classes:
            return safe_log(outputs)
        return blend.baseline + blend.score_scale * outputs


def safe_log(probabilities: Tensor) -> Tensor:
    return ops.log(probabilities + 1e-12)
