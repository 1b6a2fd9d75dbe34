"""The neural members of a blend, and how each is trained."""

from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_boostres import metrics, zoo
from keras_boostres._backend import replica_count
from keras_boostres._typing import Tensor
from keras_boostres.data import query_batches
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.models import AdaNet
from keras_boostres.tabular.bank import BankAdamW, ResNetDTBank
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.task import Rows, Task

PEAK_RATE = 0.01

# No one strength suits every table. Each row is: weight decay for 4,000 steps; tree dropout;
# L1 times the square root of the number of rows, as in the lasso; the gain on bin features.
_STRENGTHS = np.array(
    [(0.05, 0, 0, 0), (0.2, 0.1, 0.02, 0.5), (0.3, 0.15, 0.2, 1), (0.4, 0.3, 0.85, 1)]
)


class Member(Protocol):
    """`train` may be called for several folds, and then without `validation` on all rows."""

    cost: float  # roughly, relative to the others

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer: ...


class BankMember:
    """Four differently regularised ResNet-DTs."""

    cost = 4.0

    def __init__(self, task: Task) -> None:
        self.task, self.strengths = task, _STRENGTHS
        self.bank = ResNetDTBank(4, task.objective.num_outputs, num_trees=6, depth=5, width=64)
        self.bank.build((None, task.expansion.width))
        self.trainer = BankTrainer(self.bank, task)
        self.optimizer = BankAdamW(self.bank.members)
        self.trainer.compile(self.optimizer, **task.compile_options())
        self.trainer.optimizer.build(self.bank.trainable_variables)
        variables = [*self.bank.variables, *self.trainer.optimizer.variables]
        self._start = [(variable, variable.numpy().copy()) for variable in variables]

    def favour(self, shares: np.ndarray) -> np.ndarray:
        """Deal the bank's places to the strengths that earned `shares`; return their counts."""
        places = np.zeros(len(shares), int)
        for _ in shares:
            places[np.argmax(shares / (2 * places + 1))] += 1
        self.strengths = np.repeat(_STRENGTHS, places, axis=0)
        return places

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        for variable, first in self._start:
            variable.assign(first)
        decays, dropouts, l1s, gains = self.strengths.T
        self.optimizer.set_decays(decays * np.sqrt(4000 / max(self.task.steps, 400)))
        self.bank.tree_dropout.assign(dropouts)
        self.bank.l1.assign(l1s / np.sqrt(len(self.task.rows)))
        self.bank.feature_gains.assign(np.where(self.task.expansion.is_ramp, gains[:, None], 1))
        _run(self.trainer, self.task, rows, budget)
        return self.bank


class BankTrainer(keras.Model):
    def __init__(self, bank: ResNetDTBank, task: Task) -> None:
        super().__init__()
        self.bank, self.loss_of = bank, _standard_loss(task)
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return ops.cast(self.bank(inputs, training=training), "float32")

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        members, units = y_pred.shape[1:]
        losses = self.loss_of(ops.repeat(y, members, axis=0), ops.reshape(y_pred, (-1, units)))
        total = ops.mean(ops.sum(ops.reshape(losses, (-1, members)), axis=1) * sample_weight)
        return (total + ops.cast(self.bank.penalty(), "float32")) / replica_count()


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
            loss if task.objective.num_classes else _standard_loss(task),
            **task.compile_options(),
        )

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        if isinstance(self.model, AdaNet):
            self._grow(rows, budget)
        else:
            _run(self.model, self.task, rows, budget, self.rate)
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
        return dataset.batch(self.task.batch_size)


def uncompiled(model: keras.Model) -> keras.Model:
    """A copy that saves without an optimizer or a loss."""
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy


def _standard_loss(task: Task) -> Any:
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


def _run(
    model: keras.Model, task: Task, rows: Rows, budget: Budget, rate: float = PEAK_RATE
) -> None:
    passes = ArrayPasses(task.expanded(rows), task.batch_size, shuffle=True)
    history = model.fit(
        passes.full_batches(task.steps, task.rng),
        shuffle=False,
        callbacks=[Pacer(budget, task.steps, rate)],
        verbose=0,
    )
    if not np.isfinite(history.history["loss"][-1]):
        raise FloatingPointError("Training diverged. Check the targets and weights for outliers.")
