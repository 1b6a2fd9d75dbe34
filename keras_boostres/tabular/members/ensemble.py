"""The networks of `auto`: each regularisation on each fold, trained as one batched ensemble.

Their steps are so small that the number of ops decides their time, and one trace serves them all.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import replica_count
from keras_boostres._typing import Tensor
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.layers.batched_ensemble import BatchedEnsemble, MonotoneEnsemble, ResNetDTBank
from keras_boostres.models import StackedMuon
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import EnsembleConfig, Regularisation
from keras_boostres.tabular.fitted.table_model import held_out_scores
from keras_boostres.tabular.members import training
from keras_boostres.tabular.members.member import Trained, ValidationRun
from keras_boostres.tabular.task.budget import Budget
from keras_boostres.tabular.task.task import Task


@dataclasses.dataclass(frozen=True)
class NetworkEnsemble:
    """ResNet-DTs, or monotone networks if the task has constraints.

    Each regularisation is one predictor. Network `fold * len(regularisations) + predictor` trains
    on that fold, and the few that are kept then have a warm start on all the rows. `plan.py` sets
    the other attributes from those of `EnsembleConfig`.
    """

    is_network: ClassVar[bool] = True

    is_monotone: bool
    config: EnsembleConfig
    num_trees: int
    depth: int
    width: int
    batch_size: int
    steps: int
    warm_start_steps: int
    warm_start_rate: float

    @property
    def name(self) -> str:
        return "monotone_networks" if self.is_monotone else "resnet_dts"

    def describe(self) -> str:
        names = ", ".join(each.name for each in self.config.regularisations)
        trees = "" if self.is_monotone else f"{self.num_trees} trees of depth {self.depth}, "
        return f"{names}; {trees}width {self.width}, {self.steps} steps of {self.batch_size} rows"

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        num_folds, num_predictors = len(task.folds), len(self.config.regularisations)
        settings = self.config.regularisations * num_folds
        networks = self._networks(task)
        trainer = self._trainer(task, networks, settings)
        batches = self._batches(task, [fold.train for fold in task.folds], self.steps)
        training.train_one_cycle(trainer, batches, self.config.learning_rate, budget)
        scores = [
            np.split(held_out_scores(task, networks, fold.held_out), num_folds, axis=1)[number]
            for number, fold in enumerate(task.folds)
        ]

        def finish(weights: np.ndarray, budget: Budget) -> Trained:
            kept = _choose_networks(weights, num_folds, self.config.max_networks)
            predictors = [network % num_predictors for network in kept]
            if not task.has_unused_rows or budget.seconds_left <= 0:
                return Trained([networks.selected(kept)], predictors)
            # Dropping the other networks first makes each step cheaper, but costs a second trace.
            saved_steps = self.warm_start_steps * (networks.members - len(kept))
            if num_folds == 1 and saved_steps > self.config.steps_worth_a_trace:
                fewer = networks.selected(kept)
                self._warm_start(
                    task, self._trainer(task, fewer, [settings[n] for n in kept]), budget
                )
                return Trained([fewer], predictors)
            self._warm_start(task, trainer, budget)
            return Trained([networks.selected(kept)], predictors)

        return ValidationRun(np.concatenate(scores), finish)

    def _networks(self, task: Task) -> BatchedEnsemble:
        """Return the untrained ensemble, with each network's regularisation in its variables."""
        settings, rows = self.config.regularisations * len(task.folds), len(task.rows)
        shape, expansion = (len(settings), task.objective.num_outputs), task.expansion
        networks: BatchedEnsemble
        if self.is_monotone:
            rises_with_source = np.isin(expansion.kinds, ["number", "bin"])
            signs = np.where(rises_with_source, task.monotonic[expansion.sources], 0)
            is_binary = task.objective.num_classes == 2
            networks = MonotoneEnsemble(
                *shape, monotonic_cst=signs.tolist(), width=self.width, is_binary=is_binary
            )
            networks.build((None, expansion.width))
        else:
            sizes = {"num_trees": self.num_trees, "depth": self.depth, "width": self.width}
            networks = ResNetDTBank(*shape, **sizes)
            networks.build((None, expansion.width))
            networks.tree_dropout.assign([each.tree_dropout for each in settings])
            networks.l1.assign([each.l1 / math.sqrt(rows) for each in settings])
        networks.input_noise.assign(
            [each.noise * min(1000 / rows, 1) ** (1 / 3) for each in settings]
        )
        weights = [
            training.feature_weights(task, importances, each.selectivity, each.bin_weight)
            for importances in (training.feature_importances(task, f.train) for f in task.folds)
            for each in self.config.regularisations
        ]
        networks.feature_weights.assign(np.array(weights))
        return networks

    def _trainer(
        self, task: Task, networks: BatchedEnsemble, settings: Sequence[Regularisation]
    ) -> keras.Model:
        """Return a compiled model that trains the networks, each with its own weight decay."""
        decays = np.array([each.weight_decay for each in settings])
        optimizer = EnsembleMuon(decays * math.sqrt(4000 / max(self.steps, 400)))
        trainer = EnsembleTrainer(networks, task)
        trainer.compile(optimizer, **training.compile_options(self.steps))
        return trainer

    def _warm_start(self, task: Task, trainer: keras.Model, budget: Budget) -> None:
        """Go on training every network, gently, on all the rows."""
        batches = self._batches(task, [task.rows] * len(task.folds), self.warm_start_steps)
        training.train_one_cycle(trainer, batches, self.warm_start_rate, budget)

    def _batches(self, task: Task, groups: list[Rows], steps: int) -> Any:
        """Return batches of `(rows, groups, ...)`, in which each group is shuffled on its own."""
        count = min(max(map(len, groups)), steps * self.batch_size)
        samples = [rows[np.resize(task.rng.permutation(len(rows)), count)] for rows in groups]
        parts = zip(*(training.network_arrays(task, rows) for rows in samples), strict=True)
        x, y, weights = (np.stack(arrays, axis=1) for arrays in parts)
        return ArrayPasses((x, y, weights), self.batch_size, True).full_batches(steps, task.rng)


def _choose_networks(weights: np.ndarray, num_folds: int, most: int) -> list[int]:
    """Return the numbers of the networks to keep.

    Each predictor that has any weight keeps one. While there are fewer than `most`, the heaviest
    predictors also keep the networks of other folds.
    """
    counts = (weights > 0).astype(int)
    while counts.sum() < most and (has_more := (counts > 0) & (counts < num_folds)).any():
        counts[np.argmax(has_more * weights / (counts + 1))] += 1
    return [
        (predictor + copy) % num_folds * len(weights) + predictor
        for predictor, count in enumerate(counts)
        for copy in range(count)
    ]


class EnsembleTrainer(keras.Model):
    """Trains each network on its own loss, and on the rows of its own group."""

    def __init__(self, networks: BatchedEnsemble, task: Task) -> None:
        super().__init__()
        self.networks, self.row_loss = networks, training.standardised_loss(task)
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return ops.cast(self.networks(inputs, training=training), "float32")

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        (members, units), (groups, targets) = y_pred.shape[1:], y.shape[1:]
        y = ops.reshape(ops.repeat(y, members // groups, axis=1), (-1, targets))
        losses = self.row_loss(y, ops.reshape(y_pred, (-1, units)))
        of_groups = ops.sum(ops.reshape(losses, (-1, groups, members // groups)), axis=2)
        total = ops.mean(ops.sum(of_groups * sample_weight, axis=1))
        return (total + ops.cast(self.networks.penalty(), "float32")) / replica_count()


class EnsembleMuon(StackedMuon):
    """Muon with a weight decay for each network, on the ensemble's matrices alone."""

    def __init__(self, decays: np.ndarray) -> None:
        no_decay: dict[str, Any] = {"weight_decay": None, "adam_weight_decay": None}
        super().__init__(adam_beta_2=0.95, momentum=0.9, ns_steps=3, rms_rate=0.4, **no_decay)
        self.decays = decays.astype("float32")

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if len(variable.shape) == 3:  # its first axis runs over the networks, once for each stage
            decays = np.resize(self.decays, (variable.shape[0], 1, 1))
            self.assign(variable, variable * (1 - learning_rate * decays))
        super().update_step(gradient, variable, learning_rate)

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        return variable.name != "head" and super().is_orthogonalised(variable)
