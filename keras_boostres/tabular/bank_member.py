"""How a blend trains its bank of ResNet-DTs."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_boostres._backend import replica_count
from keras_boostres._typing import Tensor
from keras_boostres.tabular.bank import BankMuon, ResNetDTBank
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.forests import relevance
from keras_boostres.tabular.networks import run_steps, standard_loss
from keras_boostres.tabular.task import Rows, Task

_SHORTEST_TRIAL = 400  # steps


class _Strength(NamedTuple):
    decay: float  # for 4,000 steps
    tree_dropout: float
    l1: float  # times the square root of the number of rows, as in the lasso
    noise: float  # for 1,000 rows; it falls with their cube root
    ramp_gain: float
    focus: float  # a feature's gain is its relevance to this power


# No one strength suits every table: these suit sharp, smooth, additive and sparse targets.
_STRENGTHS = [
    _Strength(decay=0.05, tree_dropout=0, l1=0, noise=0.1, ramp_gain=0.3, focus=0.5),
    _Strength(decay=0.3, tree_dropout=0.1, l1=0.01, noise=0.5, ramp_gain=0, focus=0),
    _Strength(decay=0.3, tree_dropout=0.15, l1=0.005, noise=0.05, ramp_gain=0.7, focus=0.5),
    _Strength(decay=0.6, tree_dropout=0.2, l1=0.15, noise=0.3, ramp_gain=0, focus=1.25),
]


class BankMember:
    """Four differently regularised ResNet-DTs."""

    cost = 4.0

    def __init__(self, task: Task) -> None:
        self.task, self.strengths = task, np.array(_STRENGTHS)
        self.bank = ResNetDTBank(4, task.objective.num_outputs, num_trees=6, depth=5, width=64)
        self.bank.build((None, task.expansion.width))
        self.trainer = BankTrainer(self.bank, task)
        self.optimizer = BankMuon(self.bank.members)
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
        decays, dropouts, l1s, noises, ramp_gains, focuses = self.strengths.T
        steps = self.task.steps
        if rows is not self.task.rows:  # a trial only has to tell the strengths apart
            steps = min(steps, max(steps * 2 // 5, _SHORTEST_TRIAL))
        self.optimizer.set_decays(decays * np.sqrt(4000 / max(steps, 400)))
        self.bank.tree_dropout.assign(dropouts)
        self.bank.l1.assign(l1s / np.sqrt(len(self.task.rows)))
        self.bank.input_noise.assign(noises * np.cbrt(1000 / max(len(self.task.rows), 1000)))
        expansion = self.task.expansion
        gains = relevance(self.task, rows)[expansion.sources] ** focuses[:, None]
        gains /= np.sqrt(np.mean(gains**2, axis=1, keepdims=True))
        self.bank.feature_gains.assign(gains * np.where(expansion.is_ramp, ramp_gains[:, None], 1))
        run_steps(self.trainer, self.task.batches(rows, steps), budget)
        return self.bank


class BankTrainer(keras.Model):
    def __init__(self, bank: ResNetDTBank, task: Task) -> None:
        super().__init__()
        self.bank, self.loss_of = bank, standard_loss(task)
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
