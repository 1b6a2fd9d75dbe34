"""The members that are a model of the zoo: one that the user names, or a ranker's GrowNet."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
from keras.optimizers.schedules import CosineDecay
from scipy.special import softmax

from keras_boostres import zoo
from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.data import query_batches
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.graphs.copies import copied
from keras_boostres.layers import EnsembleDense
from keras_boostres.models import AdaNet, GrowNet, StackedMuon
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import NamedModelConfig, clip
from keras_boostres.tabular.fitted.table_model import held_out_scores
from keras_boostres.tabular.members import training
from keras_boostres.tabular.members.member import Loss, Trained, ValidationRun
from keras_boostres.tabular.task.budget import Budget, Pacer
from keras_boostres.tabular.task.task import Task


@dataclasses.dataclass(frozen=True)
class _NamedModel:
    """A model of the zoo, with the user's `model_options` as `options`, and their `max_steps`."""

    is_network: ClassVar[bool] = True

    name: str
    config: NamedModelConfig
    options: dict[str, Any]
    max_steps: int | None

    def describe(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._all_options().items())

    def _all_options(self) -> dict[str, Any]:
        """Return the user's options over the defaults. The encoder has scaled the inputs."""
        return {"scale_inputs": False, **self.config.options_for(self.name), **self.options}

    def _steps(self, task: Task) -> int:
        steps = self.config.steps_for(len(task.rows))
        return min(steps, self.max_steps or steps)

    def _batch_size(self, task: Task) -> int:
        return self.config.batch_size_for(len(task.rows))

    def _feature_weights(self, task: Task, rows: Rows) -> np.ndarray:
        is_wide = len(task.rows) < self.config.rows_a_feature * rows.x.shape[1]
        settings = self.config.wide_feature_weights if is_wide else self.config.feature_weights
        return training.feature_weights(task, training.feature_importances(task, rows), *settings)


class NamedTreeNetwork(_NamedModel):
    """A ResNet-DT, a neural decision forest or an AdaNet. It does not learn the held-out rows."""

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        ((train, held_out),), options = task.folds, self._all_options()
        is_residual = self.name.startswith("resnet_dt")
        has_weights = options.pop("emphasis", True) and is_residual and not options["scale_inputs"]
        rate, decay = options.pop("learning_rate"), options.pop("weight_decay")
        num_classes = task.objective.num_classes
        if self.name == "adanet_dt":  # its penalty alone keeps it from memorising a small table
            options.setdefault("complexity", 1 / len(task.rows))
        model = zoo.create(
            self.name,
            num_features=task.expansion.width,
            num_classes=num_classes,
            num_outputs=1 if num_classes else task.objective.num_outputs,
            **options,
        )
        optimizer_at = functools.partial(keras.optimizers.AdamW, weight_decay=decay, beta_2=0.95)
        model.compile(
            optimizer_at(rate),
            "sparse_categorical_crossentropy" if num_classes else training.standardised_loss(task),
            # AdaNet compiles three graphs, which XLA never repays and TensorFlow never frees.
            **training.compile_options(self._steps(task), xla=not isinstance(model, AdaNet)),
        )
        if isinstance(model, AdaNet):
            self._grow(task, model, train, budget, optimizer_at, rate)
        else:
            weights = self._feature_weights(task, train) if has_weights else np.ones(1)
            noise = self.config.noise * min(1000 / len(task.rows), 1) ** 0.5 * is_residual
            training.train_one_cycle(
                model, self._batches(task, train, weights, noise), rate, budget
            )
            if has_weights:  # from now on the projection applies them
                kernel = model.get_layer("projection").kernel
                kernel.assign(kernel.numpy() * weights[:, None])
        layer = copied(model)  # without its optimizer
        return ValidationRun(held_out_scores(task, layer, held_out), lambda *_: Trained([layer]))

    def _batches(
        self, task: Task, rows: Rows, input_weights: np.ndarray, noise: float
    ) -> "tf.data.Dataset":
        """Return shuffled batches, with Gaussian noise relative to each input's spread."""
        steps, size = self._steps(task), self._batch_size(task)
        x, y, weights = training.network_arrays(task, task.sample(rows, steps * size))
        x = x * input_weights.astype("float32")
        batches = ArrayPasses((x, y, weights), size, shuffle=True).full_batches(steps, task.rng)
        if not noise:
            return batches
        spread, seed = noise * x.std(axis=0), task.rng.integers(2**31)

        def with_noise(step: Tensor, batch: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            draws = tf.random.stateless_normal(tf.shape(batch[0]), [seed, step])
            return batch[0] + spread * draws, *batch[1:]

        return batches.enumerate().map(with_noise)

    def _grow(
        self,
        task: Task,
        model: AdaNet,
        rows: Rows,
        budget: Budget,
        optimizer_at: Callable[[Any], keras.Optimizer],
        rate: float,
    ) -> None:
        """Give each of an AdaNet's candidates its passes, and the kept ones a DNDF's steps."""
        size = self._batch_size(task)
        last_steps = self.config.steps_for(len(task.rows))
        steps = min(model.passes_per_round * math.ceil(len(rows) / size), self.config.steps[1])
        candidates = model.num_trees
        if self.max_steps and self.max_steps < (planned := candidates * steps + last_steps):
            steps = max(steps * self.max_steps // planned, 1)
            candidates = min(candidates, self.max_steps)
            last_steps = self.max_steps - candidates * steps
        total = candidates * steps + last_steps
        arrays = training.network_arrays(task, task.sample(rows, total * size))
        model.passes_per_round = 1  # one long pass spares the cost of starting many

        def train(rounds: int, steps: int, budget: Budget) -> None:
            warm_up = steps // 10
            model.optimizer = optimizer_at(
                CosineDecay(0.0, steps - warm_up, warmup_target=rate, warmup_steps=warm_up)
            )
            passes = ArrayPasses(arrays, size, True, int(task.rng.integers(2**31)), steps)
            model.fit(passes, epochs=rounds, callbacks=[Pacer(budget, rounds * steps)], verbose=0)

        share = candidates * steps / total
        train(candidates, steps, budget.part(min(share, 0.7), share))
        if last_steps and budget.seconds_left > 0:
            model.rounds.assign(model.num_trees)  # any candidates that are left go untried
            train(1, last_steps, budget.part(1, 1 - share))


@dataclasses.dataclass(frozen=True)
class GrowNetMember(_NamedModel):
    """A few wide learners on an ensemble's stem, corrected until the held-out rows say stop.

    Attributes:
        objective: What it boosts. In a ranker's blend, the other members regress on the grades.
        loss: What judges it on the held-out rows.
    """

    objective: Objective
    loss: Loss

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        options = self._all_options()
        rate = options.pop("learning_rate")
        if "learning_rate" not in self.options:  # the default is for the largest batch
            rate *= math.sqrt(self._batch_size(task) / self.config.batch_size[1])
        optimizer = StackedMuon(
            rate,
            weight_decay=options.pop("weight_decay"),
            adam_weight_decay=None,
            adam_beta_2=0.95,
            momentum=0.9,
            ns_steps=4,
        )
        first_layer = EnsembleDense(options["hidden_units"], options["members"])
        stem = keras.Sequential([keras.Input((task.expansion.width,)), first_layer])
        model = zoo.grownet(task.expansion.width, self.objective, **{"stem": stem, **options})
        model.compile(optimizer, **training.compile_options(self._steps(task), xla=False))

        # The folds take turns in one model, which is then traced only once.
        untrained, scores = model.get_weights(), []
        for (train, held_out), part in zip(task.folds, budget.split(len(task.folds)), strict=True):
            model.set_weights(untrained)
            first_layer.gains.assign(self._feature_weights(task, train))
            self._grow(task, model, train, held_out, part)
            scores.append(held_out_scores(task, model, held_out))

        def finish(weights: np.ndarray, budget: Budget) -> Trained:
            if task.has_unused_rows and model.correct_every:
                model.optimizer.learning_rate = rate / 3
                self._correct(task, model, budget)
            return Trained([copied(model)])

        return ValidationRun(np.concatenate(scores), finish)

    def _grow(
        self, task: Task, model: GrowNet, train: Rows, held_out: Rows, budget: Budget
    ) -> None:
        """Grow every stage, and go on correcting them while the held-out rows gain."""
        steps = self._steps_a_pass(task, train)
        rounds = model.num_stages
        if len(held_out) and model.correct_every:
            rounds += self.config.corrections
        if self.max_steps:  # a round has up to two passes
            rounds = clip(self.max_steps // (2 * steps), (1, rounds))
        passes = rounds + min(rounds, model.num_stages)
        callbacks: list[keras.callbacks.Callback] = [Pacer(budget, passes * steps)]

        def log_loss(round_number: int, logs: dict[str, float]) -> None:
            (logs["val_loss"],) = self.loss(held_out, self._predicted(task, model, held_out))

        if len(held_out):
            callbacks += [
                keras.callbacks.LambdaCallback(on_epoch_end=log_loss),
                keras.callbacks.EarlyStopping(
                    patience=self.config.patience, restore_best_weights=True
                ),
            ]
        batches = self._passes(task, train, steps, passes)
        model.fit(batches, epochs=rounds, callbacks=callbacks, verbose=0)

    def _predicted(self, task: Task, model: GrowNet, rows: Rows) -> np.ndarray:
        """Return the model's probabilities or raw scores, as the one candidate of a `Loss`."""
        scores = held_out_scores(task, model, rows).swapaxes(0, 1)
        return softmax(scores.astype(float), axis=-1) if model.num_classes else scores

    def _correct(self, task: Task, model: GrowNet, budget: Budget) -> None:
        """Make one gentle correction on all the rows, shorter if the model soon overfitted."""
        passes = np.clip(int(model.rounds.numpy()) / 4, 1, 3)
        steps = math.ceil(passes * self._steps_a_pass(task, task.rows))
        model.grows = False
        batches = self._passes(task, task.rows, steps, passes=1)
        model.fit(batches, epochs=1, callbacks=[Pacer(budget, steps)], verbose=0)

    def _steps_a_pass(self, task: Task, rows: Rows) -> int:
        steps = clip(int(1.25 * len(rows) / self._batch_size(task)), self.config.steps_a_round)
        return min(steps, math.ceil(self.max_steps / 2)) if self.max_steps else steps

    def _passes(self, task: Task, rows: Rows, steps: int, passes: int) -> Any:
        """Return what so many passes draw their batches from: single rows, or whole queries."""
        size = self._batch_size(task)
        seed = int(task.rng.integers(2**31))
        if rows.queries is None:
            arrays = training.network_arrays(task, task.sample(rows, passes * steps * size))
            return ArrayPasses(arrays, size, True, seed, steps)
        x, y, weights = training.network_arrays(task, rows)
        queries = math.ceil(size * len(np.unique(rows.queries)) / len(rows))
        batches = query_batches(
            x,
            y[:, 0],
            rows.queries,
            batch_size=queries,
            sample_weight=weights,
            shuffle=True,
            seed=seed,
        )
        return batches.repeat().take(steps)
