"""The members that stand alone: a model of the zoo that the user names, and a ranker's GrowNets."""

import dataclasses
import math
from typing import Any, ClassVar

import keras
import numpy as np

from keras_boostres import metrics, zoo
from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.data import query_batches
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.graphs.copies import copied
from keras_boostres.layers import EnsembleDense
from keras_boostres.models import AdaNet, GrowNet, StackedMuon
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import NamedModelConfig, clip
from keras_boostres.tabular.fitted.table_model import held_out_scores
from keras_boostres.tabular.members import training
from keras_boostres.tabular.members.member import Trained, ValidationRun
from keras_boostres.tabular.training.budget import SECONDS_TO_TRACE, Budget, Pacer
from keras_boostres.tabular.training.task import Fold, Task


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

    def _rounds(self, planned: int, steps_a_pass: int) -> int:
        """Return how many of a GrowNet's rounds, of two passes each, `max_steps` allows."""
        return (
            clip(self.max_steps // (2 * steps_a_pass), (1, planned)) if self.max_steps else planned
        )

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
        model = zoo.create(
            self.name,
            num_features=task.expansion.width,
            num_classes=num_classes,
            num_outputs=1 if num_classes else task.objective.num_outputs,
            **options,
        )
        model.compile(
            keras.optimizers.AdamW(rate, decay, beta_2=0.95),
            "sparse_categorical_crossentropy" if num_classes else training.standardised_loss(task),
            # AdaNet compiles anew each round, which XLA never repays and TensorFlow never frees.
            **training.compile_options(self._steps(task), xla=not isinstance(model, AdaNet)),
        )
        if isinstance(model, AdaNet):
            self._grow(task, model, train, budget)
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
        steps, size = self._steps(task), self.config.batch_size_for(len(task.rows))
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

    def _grow(self, task: Task, model: AdaNet, rows: Rows, budget: Budget) -> None:
        """Let an AdaNet grow, with as many passes in each round as the planned steps allow."""
        x, y, weights = training.network_arrays(task, rows)
        size = self.config.batch_size_for(len(task.rows))
        steps = model.planned_rounds() * math.ceil(len(rows) / size)  # with one pass a round
        model.passes_per_round = clip(self._steps(task) // steps, (1, 20))
        pacer = Pacer(budget, steps * model.passes_per_round)
        model.fit(x, y, size, sample_weight=weights, callbacks=[pacer], verbose=0)


class NamedGrowNet(_NamedModel):
    """A few wide learners on an ensemble's stem, corrected until the held-out rows say stop."""

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        ((train, held_out),), options = task.folds, self._all_options()
        rate, decay = options.pop("learning_rate"), options.pop("weight_decay")
        if "learning_rate" not in self.options:  # the default is for the largest batch
            rate *= math.sqrt(
                self.config.batch_size_for(len(task.rows)) / self.config.batch_size[1]
            )
        first_layer = EnsembleDense(options["hidden_units"], options["members"])
        stem = keras.Sequential([keras.Input((task.expansion.width,)), first_layer])
        first_layer.gains.assign(self._feature_weights(task, train))
        model = zoo.grownet(task.expansion.width, task.objective, **{"stem": stem, **options})
        optimizer = StackedMuon(
            rate,
            weight_decay=decay,
            adam_weight_decay=None,
            adam_beta_2=0.95,
            momentum=0.9,
            ns_steps=4,
        )
        model.compile(optimizer, **training.compile_options(self._steps(task), xla=False))
        self._grow(task, model, train, held_out, budget)

        def finish(weights: np.ndarray, budget: Budget) -> Trained:
            if task.has_unused_rows and model.correct_every:
                model.optimizer.learning_rate = rate / 3
                self._correct(task, model, budget)
            return Trained([copied(model)])

        return ValidationRun(held_out_scores(task, model, held_out), finish)

    def _grow(
        self, task: Task, model: GrowNet, train: Rows, held_out: Rows, budget: Budget
    ) -> None:
        """Grow every stage, and go on correcting them while the held-out rows gain."""
        steps, size = self._steps_a_pass(task, train), self.config.batch_size_for(len(task.rows))
        corrections = self.config.corrections if len(held_out) and model.correct_every else 0
        rounds = self._rounds(model.num_stages + corrections, steps)
        passes = rounds + min(rounds, model.num_stages)
        callbacks: list[keras.callbacks.Callback] = [Pacer(budget, passes * steps)]
        validation = None
        if len(held_out):
            validation = ArrayPasses(training.network_arrays(task, held_out), size, shuffle=False)
            callbacks.append(
                keras.callbacks.EarlyStopping(
                    patience=self.config.patience, restore_best_weights=True
                )
            )
        batches = self._passes(task, task.sample(train, passes * steps * size), steps)
        model.fit(
            batches, epochs=rounds, validation_data=validation, callbacks=callbacks, verbose=0
        )

    def _correct(self, task: Task, model: GrowNet, budget: Budget) -> None:
        """Make one gentle correction on all the rows, shorter if the model soon overfitted."""
        passes = np.clip(int(model.rounds.numpy()) / 4, 1, 3)
        steps = math.ceil(passes * self._steps_a_pass(task, task.rows))
        rows = task.sample(task.rows, steps * self.config.batch_size_for(len(task.rows)))
        model.grows = False
        callbacks = [Pacer(budget, steps)]
        model.fit(self._passes(task, rows, steps), epochs=1, callbacks=callbacks, verbose=0)

    def _steps_a_pass(self, task: Task, rows: Rows) -> int:
        steps = int(1.25 * len(rows) / self.config.batch_size_for(len(task.rows)))
        steps = clip(steps, self.config.steps_a_round)
        return min(steps, math.ceil(self.max_steps / 2)) if self.max_steps else steps

    def _passes(self, task: Task, rows: Rows, steps: int) -> ArrayPasses:
        size, seed = self.config.batch_size_for(len(task.rows)), int(task.rng.integers(2**31))
        return ArrayPasses(training.network_arrays(task, rows), size, True, seed, steps)


@dataclasses.dataclass(frozen=True)
class RankingGrowNets(_NamedModel):
    """The paper's many narrow learners, which rank better than `NamedGrowNet`'s few wide ones.

    Each fold trains one GrowNet, and the ranker averages them.

    Attributes:
        count: How many there are, if there is only one fold.
        eval_at: Growth stops on the NDCG of this many documents.
    """

    count: int
    eval_at: int

    def validate(self, task: Task, budget: Budget) -> ValidationRun:
        folds = task.folds if task.has_unused_rows else task.folds * self.count
        models, scores = [], []
        for fold, part in zip(folds, budget.split(len(folds)), strict=True):
            models.append(self._grow(task, fold, part))
            scores.append(held_out_scores(task, models[-1], fold.held_out))
            if budget.seconds_left < 2 * SECONDS_TO_TRACE:
                break
        held_out = np.concatenate(scores) if task.has_unused_rows else np.mean(scores, axis=0)
        return ValidationRun(held_out, lambda *_: Trained(models, [0] * len(models)))

    def _grow(self, task: Task, fold: Fold, budget: Budget) -> keras.Model:
        """Return a GrowNet of the stages that rank the fold's held-out queries best."""
        options = self._all_options()
        optimizer = keras.optimizers.AdamW(
            options.pop("learning_rate"), options.pop("weight_decay"), beta_2=0.95
        )
        model = zoo.grownet(task.expansion.width, task.objective, **options)
        model.compile(
            optimizer,
            metrics=[metrics.NDCG(self.eval_at, name="ndcg")],
            **training.compile_options(self._steps(task), xla=False),
        )
        batches, validation = _query_batches(task, fold.train, shuffle=True), None
        rounds = self._rounds(model.num_stages, len(batches))
        callbacks: list[keras.callbacks.Callback] = [Pacer(budget, 2 * rounds * len(batches))]
        if len(fold.held_out):
            validation = _query_batches(task, fold.held_out, shuffle=False)
            callbacks.append(
                keras.callbacks.EarlyStopping(
                    "val_ndcg", patience=max(2, rounds // 5), mode="max", restore_best_weights=True
                )
            )
        model.fit(
            batches, epochs=rounds, validation_data=validation, callbacks=callbacks, verbose=0
        )
        return copied(model)


def _query_batches(task: Task, rows: Rows, *, shuffle: bool) -> Any:
    x, y, weights = training.network_arrays(task, rows)
    seed, queries = int(task.rng.integers(2**31)), np.asarray(rows.queries)
    return query_batches(x, y[:, 0], queries, sample_weight=weights, shuffle=shuffle, seed=seed)
