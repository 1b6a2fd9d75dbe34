"""How a blend trains its bank of ResNet-DTs."""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import replica_count
from keras_boostres._typing import Tensor
from keras_boostres.layers.resnet_dt_bank import ResNetDTBank
from keras_boostres.models import StackedMuon
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members.boosted_trees import effort_for, first_booster
from keras_boostres.tabular.members.forest import SMALL_TABLE, feature_gains
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.members.network import PEAK_RATE, run_steps, standard_loss
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task

_SHORTEST_TRIAL = 450  # steps
_STEPS_WORTH_A_TRACE = 700  # of one network
_STEPS_A_WEIGHT = 1.25  # trials' worth of further steps, for a bank that is the whole blend
_EFFORT_FOR_A_LONG_RUN, _SECONDS_FOR_A_LONG_RUN = 0.75, 300


class _Regularisation(NamedTuple):
    decay: float  # for 4,000 steps
    tree_dropout: float
    l1: float  # times the square root of the number of rows, as in the lasso
    noise: float  # for 1,000 rows; it falls with their cube root
    ramp_gain: float
    focus: float  # a feature's gain is its relevance to this power


# No one setting suits every table: these suit sharp, smooth, additive and sparse targets.
_REGULARISATIONS = [
    _Regularisation(decay=0.05, tree_dropout=0, l1=0, noise=0.1, ramp_gain=0.3, focus=0.5),
    _Regularisation(decay=0.3, tree_dropout=0.1, l1=0.01, noise=0.5, ramp_gain=0, focus=0),
    _Regularisation(decay=0.3, tree_dropout=0.15, l1=0.005, noise=0.05, ramp_gain=0.7, focus=0.5),
    _Regularisation(decay=0.6, tree_dropout=0.2, l1=0.15, noise=0.3, ramp_gain=0, focus=1.25),
]
# In place of the third, which a noisy table's rows let memorise them through the ramps.
_ADDITIVE_IN_NOISE = _REGULARISATIONS[2]._replace(l1=0.04, noise=0.8, focus=0.25)


class BankMember(Member):
    """Four differently regularised ResNet-DTs."""

    name = "resnet_dt_bank"
    cost = 4.0
    layer_type = ResNetDTBank
    goes_on = True
    regularisations: np.ndarray
    optimizer: "BankMuon"

    def __init__(self, task: Task, effort: float, is_long: bool, is_noisy: bool) -> None:
        super().__init__(task)
        self.trial_steps = min(
            task.steps, max(round(task.steps * (1 + effort) / 5), _SHORTEST_TRIAL)
        )
        self.is_long = is_long
        # Updates that are nearer orthogonal repay their time where there is much to learn.
        self.ns_steps = 3 + round(2 * effort)
        further = 1 if is_long else 0.08 + 0.6 * effort
        self.further_steps = max(round(task.steps * further), self.trial_steps // 3, 1)
        bank = ResNetDTBank(4, task.objective.num_outputs, num_trees=6, depth=5, width=64)
        bank.build((None, task.expansion.width))
        regularisations = np.array(_REGULARISATIONS)
        if is_noisy:
            regularisations[2] = _ADDITIVE_IN_NOISE
        self._take(bank, regularisations)
        variables = [*bank.variables, *self.optimizer.variables]
        self._start = [(variable, variable.numpy().copy()) for variable in variables]
        self._can_go_on = self._has_finished = False

    @classmethod
    def for_auto(cls, task: Task, budget: Budget, others: list[Member]) -> Self | None:
        effort = effort_for(task, others)
        is_long = effort > _EFFORT_FOR_A_LONG_RUN and budget.seconds_left > _SECONDS_FOR_A_LONG_RUN
        if others and not budget.allows(1, task.rows):
            return None
        booster = first_booster(others)
        is_noisy = booster is not None and not booster.is_clear and len(task.rows) > SMALL_TABLE
        return cls(task, effort, is_long, is_noisy)

    @classmethod
    def count_predictors(cls, layer: keras.Layer) -> int:
        return layer.members

    @classmethod
    def scores(
        cls, layer: keras.Layer, inputs: Tensor, blend: keras.Model, training: bool | None
    ) -> Tensor:
        outputs = ops.cast(layer(inputs, training=training), "float32")
        return blend.baseline + blend.score_scale * outputs

    def prepare_final_run(self, weights: np.ndarray) -> np.ndarray:
        """The kept networks go on, or in a long run, all start anew with the kept settings."""
        relied_on = round(_STEPS_A_WEIGHT * weights.sum() * self.trial_steps)
        self.further_steps = max(self.further_steps, self.task.capped(relied_on))
        counts = (weights > 0).astype(int)
        if self.is_long:  # copies of a trained network would stay alike
            while counts.sum() < len(counts):
                counts[np.argmax(weights / (2 * counts + 1))] += 1
            picks = np.repeat(np.arange(len(counts)), counts)
            self.regularisations, self._can_go_on = self.regularisations[picks], False
            return picks
        picks = np.flatnonzero(counts)
        if self.further_steps * np.sum(counts == 0) > _STEPS_WORTH_A_TRACE:
            self._take(self.bank.selected(picks.tolist()), self.regularisations[picks])
        return picks

    def narrowed(self, layer: keras.Layer, picks: np.ndarray) -> keras.Layer:
        has_them = self._has_finished and layer.members == len(picks)
        return layer if has_them else layer.selected(picks.tolist())

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        decays, dropouts, l1s, noises, ramp_gains, focuses = self.regularisations.T
        if validation is None and self._can_go_on:
            steps = self.further_steps
            rate = PEAK_RATE * float(np.clip(steps / self.trial_steps, 0.4, 0.8))
        else:
            steps, rate = self.trial_steps, PEAK_RATE
            if rows is self.task.rows:  # then this run is the only one
                steps = min(steps + self.further_steps, self.task.steps)
            for variable, first in self._start:
                variable.assign(first)
            self.bank.tree_dropout.assign(dropouts)
            self.bank.l1.assign(l1s / np.sqrt(len(self.task.rows)))
            self.bank.input_noise.assign(noises * np.cbrt(1000 / max(len(self.task.rows), 1000)))
            self.bank.feature_gains.assign(feature_gains(self.task, rows, focuses, ramp_gains))
        self.optimizer.set_decays(decays * np.sqrt(4000 / max(steps, self.trial_steps, 400)))
        run_steps(self.trainer, self.task.batches(rows, steps), budget, rate)
        self._can_go_on, self._has_finished = True, validation is None
        return self.bank

    def _take(self, bank: ResNetDTBank, regularisations: np.ndarray) -> None:
        self.bank, self.regularisations = bank, regularisations
        self.trainer = BankTrainer(bank, self.task)
        self.optimizer = BankMuon(bank.members, self.ns_steps)
        self.trainer.compile(self.optimizer, **self.task.compile_options())
        self.optimizer.build(bank.trainable_variables)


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


class BankMuon(StackedMuon):
    """Muon with one weight decay a member, on the bank's matrices alone."""

    def __init__(self, members: int, ns_steps: int) -> None:
        no_decay = {"weight_decay": None, "adam_weight_decay": None}
        super().__init__(
            adam_beta_2=0.95, momentum=0.9, ns_steps=ns_steps, rms_rate=0.4, **no_decay
        )
        self.decays = self.add_variable((members, 1, 1), name="decays")

    def set_decays(self, decays: np.ndarray) -> None:
        self.decays.assign(np.reshape(decays, self.decays.shape))

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if len(variable.shape) == 3:
            decays = ops.tile(self.decays, (variable.shape[0] // self.decays.shape[0], 1, 1))
            self.assign_sub(variable, learning_rate * decays * variable)
        super().update_step(gradient, variable, learning_rate)

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        return variable.name != "head" and super().is_orthogonalised(variable)
