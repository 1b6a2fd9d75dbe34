"""GrowNet as a member."""

from typing import Any, Self

import keras
import numpy as np

from keras_boostres import metrics, zoo
from keras_boostres._utils.copies import copied
from keras_boostres._utils.typing import Tensor
from keras_boostres.data import query_batches
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.models import GrowNet
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.members.member import SECONDS_FOR_NETWORKS, Member
from keras_boostres.tabular.members.network import PEAK_RATE
from keras_boostres.tabular.task import Rows, Task


class GrowNetMember(Member):
    """A GrowNet that stops growing by its validation rows. On all rows it grows as far again."""

    cost = 1.0
    layer_type = GrowNet
    stops_early = True

    def __init__(self, task: Task, options: dict[str, Any], *, ndcg_at: int = 10) -> None:
        super().__init__(task)
        self.best_rounds = list[int]()
        self.ranks = task.rows.queries is not None
        options = {"scale_inputs": False, **options}
        rate = options.pop("learning_rate", PEAK_RATE / (5 if self.ranks else 1))
        optimizer = keras.optimizers.AdamW(rate, options.pop("weight_decay", 0.1), beta_2=0.95)
        self.model = zoo.grownet(task.expansion.width, task.objective, **options)
        ndcg = [metrics.NDCG(ndcg_at, name="ndcg")] if self.ranks else None
        self.model.compile(optimizer, metrics=ndcg, **task.compile_options(xla=False))
        self._start = self.model.get_weights()

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        if budget.seconds_left <= 2 * SECONDS_FOR_NETWORKS:
            return None
        return cls(task, {"num_stages": 10 if len(task.rows) > 3000 else 4, "hidden_units": 64})

    @classmethod
    def scores(
        cls, layer: keras.Layer, inputs: Tensor, blend: keras.Model, training: bool | None
    ) -> Tensor:
        return layer.scores(inputs, training)[:, None]

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        self.model.set_weights(self._start)
        batches = self._batches(rows, shuffle=True)
        rounds, steps = self.model.num_stages, 2 * len(batches)
        if validation is None and self.best_rounds:
            rounds = round(np.mean(self.best_rounds))
        if self.task.max_steps:
            rounds = int(np.clip(self.task.max_steps // steps, 1, rounds))
        callbacks: list[keras.callbacks.Callback] = [Pacer(budget, rounds * steps)]
        if validation is not None:
            monitor, mode = ("val_ndcg", "max") if self.ranks else ("val_loss", "min")
            patience = max(2, rounds // 5)
            callbacks.append(
                keras.callbacks.EarlyStopping(
                    monitor, patience=patience, mode=mode, restore_best_weights=True
                )
            )
        self.model.fit(
            batches,
            epochs=rounds,
            validation_data=validation and self._batches(validation, shuffle=False),
            callbacks=callbacks,
            verbose=0,
        )
        self.best_rounds.append(int(self.model.rounds.numpy()))
        return copied(self.model)

    def _batches(self, rows: Rows, *, shuffle: bool) -> Any:
        x, y, weights = self.task.expanded(rows)
        seed = int(self.task.rng.integers(2**31))
        if rows.queries is not None:
            return query_batches(
                x, y[:, 0], rows.queries, sample_weight=weights, shuffle=shuffle, seed=seed
            )
        return ArrayPasses((x, y, weights), self.task.batch_size, shuffle, seed)
