"""GrowNet as a member."""

import math
from typing import Any, Self

import keras
import numpy as np

from keras_boostres import zoo
from keras_boostres._conversion.copies import copied
from keras_boostres._typing import Tensor
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.layers import EnsembleDense
from keras_boostres.models import GrowNet, StackedMuon
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.members.boosted_trees import effort_for
from keras_boostres.tabular.members.forest import ForestMember, emphasis
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task

_OPTIONS = {
    "num_stages": 3,
    "hidden_units": 96,
    "members": 4,
    "dropout": 0.15,
    "scale_inputs": False,
}
_RATE, _DECAY = 0.02, 0.1
_CORRECTIONS, _PATIENCE = 21, 4  # rounds after the last stage


class GrowNetMember(Member):
    """A few wide learners on an ensemble's stem, corrected until the validation rows say stop."""

    name = "grownet"
    cost = 2.5
    layer_type = GrowNet
    goes_on = True

    def __init__(self, task: Task, options: dict[str, Any], *, is_alone: bool = True) -> None:
        super().__init__(task)
        self.patience = _PATIENCE if is_alone else _PATIENCE - 1
        options = _OPTIONS | options
        self.rate = options.pop("learning_rate", _RATE * math.sqrt(task.batch_size / 256))
        decay = options.pop("weight_decay", _DECAY)
        optimizer = StackedMuon(
            self.rate,
            weight_decay=decay,
            adam_weight_decay=None,
            adam_beta_2=0.95,
            momentum=0.9,
            ns_steps=4 if is_alone else 3,
        )
        self.first_layer = EnsembleDense(options["hidden_units"], options["members"])
        stem = keras.Sequential([keras.Input((task.expansion.width,)), self.first_layer])
        self.model = zoo.grownet(task.expansion.width, task.objective, **{"stem": stem, **options})
        self.model.compile(optimizer, **task.compile_options(xla=False))
        self._start = self.model.get_weights()

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        """Beside a forest and the bank, it adds nothing on a small table."""
        has_forest = any(isinstance(member, ForestMember) for member in others)
        if has_forest or not budget.allows(3, task.rows):
            return None
        options = {} if effort_for(task, others) > 0.5 else {"hidden_units": 64}
        return cls(task, options, is_alone=False)

    @classmethod
    def scores(
        cls, layer: keras.Layer, inputs: Tensor, blend: keras.Model, training: bool | None
    ) -> Tensor:
        return layer.scores(inputs, training)[:, None]

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        if validation is None and self.model.count_stages():
            self._finish(rows, budget)
        else:
            self._grow(rows, validation, budget)
        return copied(self.model)

    def _grow(self, rows: Rows, validation: Rows | None, budget: Budget) -> None:
        self.model.set_weights(self._start)
        self.model.grows = True
        self.first_layer.gains.assign(emphasis(self.task, rows))
        steps, rounds = self._steps_a_pass(rows), self.model.num_stages
        if validation is not None and self.model.correct_every:
            rounds += _CORRECTIONS
        if self.task.max_steps:
            rounds = int(np.clip(self.task.max_steps // (2 * steps), 1, rounds))
        passes = rounds + min(rounds, self.model.num_stages)
        batches = self._batches(self.task.enough_of(rows, passes * steps), steps)
        callbacks: list[keras.callbacks.Callback] = [Pacer(budget, passes * steps)]
        if validation is not None:
            callbacks.append(
                keras.callbacks.EarlyStopping(patience=self.patience, restore_best_weights=True)
            )
        self.model.optimizer.learning_rate = self.rate
        self.model.fit(
            batches,
            epochs=rounds,
            validation_data=validation and self._batches(validation, None),
            callbacks=callbacks,
            verbose=0,
        )

    def _finish(self, rows: Rows, budget: Budget) -> None:
        """One gentle correction on all rows, shorter if the model was quick to overfit."""
        if self.model.correct_every:
            steps = math.ceil(
                self._steps_a_pass(rows) * np.clip(int(self.model.rounds.numpy()) / 4, 1, 3)
            )
            self.model.optimizer.learning_rate = self.rate / 3
            self.model.grows = False
            batches = self._batches(self.task.enough_of(rows, steps), steps)
            self.model.fit(batches, epochs=1, callbacks=[Pacer(budget, steps)], verbose=0)

    def _steps_a_pass(self, rows: Rows) -> int:
        steps = int(np.clip(1.25 * len(rows) / self.task.batch_size, 16, 120))
        return min(steps, -(-(self.task.max_steps or 2 * steps) // 2))

    def _batches(self, rows: Rows, steps: int | None) -> ArrayPasses:
        """So many shuffled ones a pass, or else every row in order."""
        seed = int(self.task.rng.integers(2**31))
        return ArrayPasses(self.task.expanded(rows), self.task.batch_size, bool(steps), seed, steps)
