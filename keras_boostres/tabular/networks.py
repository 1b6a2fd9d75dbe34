"""The neural members of a blend, and how each is trained."""

from typing import TYPE_CHECKING, Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_boostres import metrics, zoo
from keras_boostres.data import query_batches
from keras_boostres.data.datasets import without_autotune
from keras_boostres.models import AdaNet
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.task import Rows, Task

if TYPE_CHECKING:
    import tensorflow as tf

PEAK_RATE = 0.01


class Member(Protocol):
    """`train` may be called for several folds, and then without `validation` on all rows."""

    cost: float  # roughly, relative to the others

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer: ...


class ZooMember:
    """One tree network of the zoo, at a moderate strength."""

    cost = 2.0

    def __init__(self, task: Task, name: str, options: dict[str, Any]) -> None:
        self.task = task
        is_residual = name.startswith("resnet_dt")
        # Leaves that are only averaged have far to go, and little to overfit with.
        options = {
            "scale_inputs": False,
            **({"tree_dropout": 0.1} if is_residual else {}),
            **options,
        }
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
            batches = self.task.batches(rows, self.task.steps, self.noise)
            run_steps(self.model, batches, budget, self.rate)
        return uncompiled(self.model)

    def _grow(self, rows: Rows, budget: Budget) -> None:
        x, y, weights = self.task.expanded(rows)
        rounds, steps = self.model.planned_rounds(), -(-len(rows) // self.task.batch_size)
        self.model.passes_per_round = int(np.clip(self.task.steps // (rounds * steps), 1, 20))
        pacer = Pacer(budget, rounds * steps * self.model.passes_per_round)
        self.model.fit(
            x, y, self.task.batch_size, sample_weight=weights, callbacks=[pacer], verbose=0
        )


class GrowNetMember:
    """A GrowNet that stops growing by its validation rows. On all rows it grows as far again."""

    cost = 1.0

    def __init__(
        self,
        task: Task,
        options: dict[str, Any],
        *,
        ndcg_at: int = 10,
    ) -> None:
        self.task, self.best_rounds = task, list[int]()
        self.ranks = task.rows.queries is not None
        options = {"scale_inputs": False, **options}
        rate = options.pop("learning_rate", PEAK_RATE / (5 if self.ranks else 1))
        optimizer = keras.optimizers.AdamW(rate, options.pop("weight_decay", 0.1), beta_2=0.95)
        self.model = zoo.grownet(task.expansion.width, task.objective, **options)
        ndcg = [metrics.NDCG(ndcg_at, name="ndcg")] if self.ranks else None
        self.model.compile(optimizer, metrics=ndcg, **task.compile_options(xla=False))
        self._start = self.model.get_weights()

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
        return uncompiled(self.model)

    def _batches(self, rows: Rows, *, shuffle: bool) -> Any:
        x, y, weights = self.task.expanded(rows)
        seed = int(self.task.rng.integers(2**31))
        if rows.queries is not None:
            return query_batches(
                x, y[:, 0], rows.queries, sample_weight=weights, shuffle=shuffle, seed=seed
            )
        import tensorflow as tf

        dataset = tf.data.Dataset.from_tensor_slices((x, y, weights))
        dataset = dataset.shuffle(len(x), seed) if shuffle else dataset
        return without_autotune(dataset.batch(self.task.batch_size))


def uncompiled(model: keras.Model) -> keras.Model:
    """A copy that saves without an optimizer or a loss."""
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy


def standard_loss(task: Task) -> Any:
    """The objective of a network's raw outputs; in regression, relative to the baseline's loss."""
    baseline, scale = task.baseline.astype("float32"), task.scale.astype("float32")
    unit = 1.0
    if (scale != 1).any():
        constant = np.tile(baseline, (len(task.rows), 1))
        losses = task.objective.value(
            *map(ops.convert_to_tensor, (task.rows.y.astype("float32"), constant))
        )
        unit = float(ops.mean(losses)) or 1.0
    return lambda y, outputs: task.objective.value(y, baseline + scale * outputs) / unit


def run_steps(
    model: keras.Model, batches: "tf.data.Dataset", budget: Budget, rate: float = PEAK_RATE
) -> None:
    """One cycle of the learning rate over `batches`."""
    if not model.optimizer.built:  # or TensorFlow traces the step twice
        model.optimizer.build(model.trainable_variables)
    pacer = Pacer(budget, len(batches), rate)
    history = model.fit(batches, shuffle=False, callbacks=[pacer], verbose=0)
    if not np.isfinite(history.history["loss"][-1]):
        raise FloatingPointError("Training diverged. Check the targets and weights for outliers.")
