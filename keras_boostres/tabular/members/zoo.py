"""A named model of the zoo as a member."""

from typing import Any

import keras
import numpy as np

from keras_boostres import zoo
from keras_boostres._conversion.copies import copied
from keras_boostres.models import AdaNet
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.members.forest import emphasis
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.members.network import PEAK_RATE, run_steps, standard_loss
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task


class ZooMember(Member):
    """One tree network of the zoo, moderately regularised."""

    cost = 2.0
    layer_type = keras.Model

    def __init__(self, task: Task, name: str, options: dict[str, Any]) -> None:
        super().__init__(task)
        self.name = name
        is_residual = name.startswith("resnet_dt")
        # Leaves that are only averaged have far to go, and little to overfit with.
        options = {
            "scale_inputs": False,
            **({"tree_dropout": 0.1} if is_residual else {}),
            **options,
        }
        self.emphasises = (
            options.pop("emphasis", True) and is_residual and not options["scale_inputs"]
        )
        self.rate = options.pop("learning_rate", PEAK_RATE if is_residual else 5 * PEAK_RATE)
        decay = options.pop("weight_decay", 0.1 if is_residual else 0.01)
        self.noise = 0.4 * min(1000 / len(task.rows), 1) ** 0.5 if is_residual else 0.0
        self.model = zoo.create(
            name,
            num_features=task.expansion.width,
            num_classes=task.objective.num_classes,
            num_outputs=1 if task.objective.num_classes else task.objective.num_outputs,
            **options,
        )
        optimizer = keras.optimizers.AdamW(self.rate, decay, beta_2=0.95)
        loss = "sparse_categorical_crossentropy"
        self.model.compile(
            optimizer,
            loss if task.objective.num_classes else standard_loss(task),
            # AdaNet compiles anew each round, which XLA never repays and TensorFlow never frees.
            **task.compile_options(xla=not isinstance(self.model, AdaNet)),
        )

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        if isinstance(self.model, AdaNet):
            self._grow(rows, budget)
        else:
            gains = emphasis(self.task, rows) if self.emphasises else np.ones(1)
            batches = self.task.batches(rows, self.task.steps, self.noise, gains)
            run_steps(self.model, batches, budget, self.rate)
            if self.emphasises:  # from now on the projection applies them
                kernel = self.model.get_layer("projection").kernel
                kernel.assign(kernel.numpy() * gains[:, None])
        return copied(self.model)

    def _grow(self, rows: Rows, budget: Budget) -> None:
        x, y, weights = self.task.expanded(rows)
        rounds, steps = self.model.planned_rounds(), -(-len(rows) // self.task.batch_size)
        self.model.passes_per_round = int(np.clip(self.task.steps // (rounds * steps), 1, 20))
        pacer = Pacer(budget, rounds * steps * self.model.passes_per_round)
        self.model.fit(
            x, y, self.task.batch_size, sample_weight=weights, callbacks=[pacer], verbose=0
        )
