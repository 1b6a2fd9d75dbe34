"""The GrowNet model and its growth schedule."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Self

import keras
from keras import ops

from keras_boostres import objectives
from keras_boostres._backend.ops import (
    can_chain_steps,
    gradients,
    replica_count,
    replica_sum,
    run_step,
)
from keras_boostres._checks import check_integer, check_number
from keras_boostres._conversion.copies import rebuilt
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.data.passes import Passes
from keras_boostres.data.queries import has_lists_of_several_lengths
from keras_boostres.layers.scaling import InputScaler
from keras_boostres.models.base import ObjectiveModel, ScoredBatch, sampled_rows
from keras_boostres.models.growing_model import GrowingModel, Logs
from keras_boostres.models.grownet.features import StemLayout
from keras_boostres.models.grownet.learners import (
    Flow,
    LearnerChain,
    by_stage,
    dense_learner,
    own_learner,
)


@keras.saving.register_keras_serializable(package="keras_boostres")
class GrowNet(GrowingModel, ObjectiveModel):
    """Gradient boosting of shallow networks: `score = c0 + sum(alpha_k * f_k)`.

    Learner k reads the features and the hidden layer that learner k - 1 passed on. A round is
    two passes over the data. In the stage pass, the new learner alone fits a second-order model
    of the loss. In the corrective pass, all learners so far and their alphas descend the loss
    itself. Rounds past `num_stages` only correct. Every pass starts the optimizer afresh.

    The objective is the loss, so `compile()` is enough. Features are scaled inside, and may be
    NaN. `predict` gives the objective's link of the score.

    Only its own `fit` grows it. Inside another model, under `train_on_batch` or in your own loop,
    a fresh one trains all its learners together, and a grown one those that it has.

    Args:
        num_features: Numeric columns of the input. A `stem` with known inputs needs none.
        objective: An `Objective`, or a name that `kb.objectives.get` knows.
        num_classes: For the objective "multiclass".
        num_outputs: Targets a row, for "multilabel" or a regression objective given by name.
        stem: A Keras model whose inputs become this one's. The learners read its output, flattened
            and not scaled, and the corrective pass trains it unless it is frozen.
        members: Above 1, an ensemble that shares the learners. The stem gives each member its own
            features, `(rows, members, features)`; each has its own read-outs and loss, and their
            scores are averaged.
        num_stages: The most learners.
        hidden_units: The width of the layer that a learner passes on.
        hidden_layers: The default learner's Dense layers.
        dropout: The default learner's, after each ReLU.
        learner: Your own weak learner: a layer with `hidden_units` outputs, copied for each
            stage and followed by a linear output.
        second_order: If False, a stage fits the negative gradient by least squares.
        feature_passing: If False, every learner reads the features alone.
        boost_rate: Each alpha's first value.
        train_rates: If False, the alphas stay fixed.
        correct_every: Correct in every n-th round, or with None never.
        anneal: Scale the optimizer's steps up over the first tenth of each pass, and down to 0
            over the rest; a stream of unknown length is annealed from its second pass. Also
            divide them by the square root of the number of learners, whose steps add up.
        scale_inputs: Turn it off for features that are scaled already.

    Attributes:
        grows: Set it to False, and `fit` only corrects the learners that there are.

    Shapes: `(rows, features)` in, `(rows, outputs)` out; or `(queries, list, features)` in,
    `(queries, list)` out, with the label -1 as padding.

    Example:
        >>> x = np.random.normal(size=(512, 4))
        >>> model = kb.models.GrowNet(4, "binary", num_stages=3)
        >>> model.compile()
        >>> len(model.fit(x, x[:, 0] * x[:, 1] > 0, verbose=0).history["loss"])
        3
    """

    config_names = (
        "num_features",
        "objective",
        "num_stages",
        "hidden_units",
        "hidden_layers",
        "second_order",
        "feature_passing",
        "boost_rate",
        "train_rates",
        "correct_every",
        "anneal",
        "scale_inputs",
        "stem",
        "members",
        "dropout",
    )

    def __init__(
        self,
        num_features: int | None = None,
        objective: str | objectives.Objective = "binary",
        *,
        num_classes: int | None = None,
        num_outputs: int | None = None,
        stem: keras.Model | None = None,
        members: int = 1,
        num_stages: int = 40,
        hidden_units: int = 32,
        hidden_layers: int = 2,
        dropout: float = 0.0,
        learner: keras.Layer | None = None,
        second_order: bool = True,
        feature_passing: bool = True,
        boost_rate: float = 1.0,
        train_rates: bool = True,
        correct_every: int | None = 1,
        anneal: bool = True,
        scale_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if stem is None:
            check_integer("num_features", num_features)
        check_integer("members", members, 1, 1 if stem is None else 1024)
        check_number("dropout", dropout, 0, 1, ends="[)")
        check_integer("num_stages", num_stages)
        check_integer("hidden_units", hidden_units)
        check_integer("hidden_layers", hidden_layers)
        check_number("boost_rate", boost_rate)
        if correct_every is not None:
            check_integer("correct_every", correct_every)
        self.objective = objectives.get(objective, num_classes=num_classes, num_outputs=num_outputs)
        self.num_features = num_features
        self.stem, self.members, self.dropout = stem, members, dropout
        self.num_stages = num_stages
        self.hidden_units = hidden_units
        self.hidden_layers = hidden_layers
        self.second_order = second_order
        self.feature_passing = feature_passing
        self.boost_rate = boost_rate
        self.train_rates = train_rates
        self.correct_every = correct_every
        self.anneal = anneal
        self.scale_inputs = scale_inputs
        # As text, because Keras would track the layer's unused weights, or wrap its config.
        self._learner_config = json.dumps(keras.saving.serialize_keras_object(learner))

        self._layout = None if stem is None else StemLayout(stem, num_features, members)
        width = self._layout.width if self._layout else num_features or 0
        outputs = self.objective.num_outputs
        self.scaler = InputScaler(name="scaler")
        self.chain = LearnerChain(
            functools.partial(
                dense_learner, hidden_units, hidden_layers, dropout, self.dtype_policy
            )
            if learner is None
            else functools.partial(own_learner, learner, hidden_units),
            width,
            num_stages,
            hidden_units,
            outputs,
            boost_rate,
            feature_passing,
            members,
            dtype=self.dtype_policy,
            name="chain",
        )
        self.baseline, self.score_scale = (
            self.add_weight((outputs,), value, trainable=False, autocast=False, name=name)
            for name, value in [("baseline", "zeros"), ("score_scale", "ones")]
        )
        self.stages = self.add_counter("stages")  # learners grown; with 0, all are in use
        self.in_stage_pass = self.add_counter("in_stage_pass")
        self.pass_length = self.add_counter("pass_length")  # in steps; 0 while unknown
        self.autocast = False  # raw features need float32 until they are scaled
        self.grows, self._is_in_round = True, False
        if stem is None:
            self.build((None, width))
        else:  # Keras would take that shape for the model's input
            self.scaler.build((None, width))
            self.built = True

    def build(self, input_shape: Shape) -> None:
        self.scaler.build(input_shape)

    @property
    def takes_exact_inputs(self) -> bool:
        return self.stem is not None

    def as_inputs(self, x: Any) -> Any:
        return self._layout.named(x) if self._layout else _only_input(x)

    def is_lists(self, inputs: Any) -> bool:
        takes_rows = self._layout is None or self._layout.takes_rows
        return takes_rows and len(keras.tree.flatten(inputs)[0].shape) == 3

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        if can_chain_steps():  # a step is too short to call from Python
            kwargs.setdefault("steps_per_execution", 32)
        # Passes are short, so the momentum is too.
        optimizer = optimizer or keras.optimizers.Adam(0.025, beta_1=0.7, beta_2=0.95)
        super().compile(optimizer, loss, **kwargs)
        self._first_state: tuple[Any, ...] | None = None  # the optimizer's

    def scores(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """The `(rows, outputs)` scores before the link. They have a gradient if `training`."""
        return self._scores(inputs, training)[0]

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        score, penalty = self._scores(inputs, training)
        if penalty is not None:
            self.add_loss(penalty)
        return self.predictions(inputs, score)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> keras.KerasTensor:
        shape = keras.tree.flatten(inputs)[0].shape
        units = shape[1] if self.is_lists(inputs) else self.num_classes
        return keras.KerasTensor((shape[0], units or self.objective.num_outputs))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.compute_output_spec(keras.KerasTensor(input_shape)).shape

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Predict as Keras does. To rank, pass the documents' rows, and sort by their scores."""
        if has_lists_of_several_lengths(x, self.is_lists, steps):
            raise ValueError(
                "These batches hold lists of several lengths, in an order of their own. Call "
                "`predict` on the (documents, features) matrix, which gives a score for each row."
            )
        return super().predict(x, batch_size, verbose, steps, callbacks)

    def planned_rounds(self) -> int:
        return self.num_stages

    def train_round(self, passes: Passes, callback: keras.callbacks.Callback) -> Logs:
        if not self.count_stages():
            self._survey(passes)
        rounds, stages = int(self.rounds.numpy()), self.count_stages()
        grows = self.grows and stages < self.num_stages
        corrects = self.correct_every and (not grows or (rounds + 1) % self.correct_every == 0)
        if not (grows or corrects):
            raise ValueError(
                "All stages are grown, and correct_every=None leaves nothing to train."
            )
        logs: Logs = {}
        self.stages.assign(stages + grows)
        if grows:
            logs |= self._train_phase(passes.batches(2 * rounds), callback, is_stage=True)
        if corrects:
            logs |= self._train_phase(passes.batches(2 * rounds + 1), callback, is_stage=False)
        return logs

    def train_step(self, *args: Any) -> Any:
        variables = [self.trainable_variables, self.non_trainable_variables]
        variables += [self.optimizer.variables, self.metrics_variables]
        return run_step(self._train_on, variables, *args)

    def test_step(self, *args: Any) -> Any:
        variables = [self.trainable_variables, self.non_trainable_variables, self.metrics_variables]
        return run_step(self._test_on, variables, *args)

    def count_stages(self) -> int:
        was_trained_whole = self.chain.output_kernels.numpy().any()
        return int(self.stages.numpy()) or (self.num_stages if was_trained_whole else 0)

    def stage_rates(self) -> Rates:
        return [("boost rate", self.chain.boost_rates.numpy()[: self.count_stages()])]

    def truncated(self, stages: int) -> Self:
        """A copy that has only the first `stages` learners. It shares the stem."""
        copy = rebuilt(self, num_stages=stages, stem=self.stem)
        stacked = set(map(id, self.chain.weights))
        copy.set_weights([w.numpy()[:stages] if id(w) in stacked else w for w in self.weights])
        copy.stages.assign(stages)
        copy.rounds.assign(stages)
        return copy

    def get_config(self) -> Config:
        return {**super().get_config(), "learner": json.loads(self._learner_config)}

    def _survey(self, passes: Passes) -> None:
        """Set the features' scaling and the best constant."""
        scales = self.stem is None
        planned = passes.survey(2 * self.num_stages)
        batches = ((_only_input(x) if scales else x, y, w) for x, y, w in planned)
        x, y, weights = sampled_rows(batches, self.is_lists, keep_features=scales)
        self.objective.check_labels(y)
        if scales:
            self._check_width(x)
            self.scaler.adapt(x.astype("float32"))
        for variable, value in [
            (self.baseline, self.objective.baseline(y, weights)),
            (self.score_scale, self.objective.scale(y, weights)),
        ]:
            # Workers may have drawn different samples.
            variable.assign(replica_sum(ops.cast(value, "float32")))

    def _train_phase(
        self, batches: Any, callback: keras.callbacks.Callback, *, is_stage: bool
    ) -> Logs:
        self.in_stage_pass.assign(int(is_stage))
        if batches.cardinality() > 0:
            self.pass_length.assign(int(batches.cardinality()))
        self._restart_optimizer()
        self._is_in_round = True
        try:
            logs = self.train_pass(self, batches, callback)
        finally:
            self._is_in_round = False
            self.in_stage_pass.assign(0)
        if not self.stop_training:
            self.pass_length.assign(int(self.optimizer.iterations.numpy()))
        return logs

    def _restart_optimizer(self) -> None:
        """Put the optimizer back before its first step, keeping its learning rate."""
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        if self._first_state is None:
            fresh = self.fresh_optimizer()
            fresh.build(self.trainable_variables)
            self._first_state = tuple(variable.numpy() for variable in fresh.variables)
        for variable, first in zip(self.optimizer.variables, self._first_state, strict=True):
            if variable.name != "learning_rate":
                variable.assign(first)

    def _train_on(self, data: Any) -> dict[str, Tensor]:
        batch, stop = self._batch(data), self._stop()
        is_stage = ops.cast(self.in_stage_pass, "bool")
        start = ops.where(is_stage, stop - 1, 0)
        own, stem = self.chain.trainable_variables, self.stem
        stem_weights, stem_state = (
            (stem.trainable_variables, stem.non_trainable_variables) if stem else ([], [])
        )
        fixed_rows = None if stem else self._rows(batch.x, training=True)

        def surrogate(weights: list[Tensor]) -> tuple[Tensor, Any]:
            rows, updates, losses = fixed_rows, [], []
            if stem and self._layout:
                outputs, updates, losses = stem.stateless_call(
                    weights[len(own) :],
                    [ops.copy(variable) for variable in stem_state],
                    self._layout.arguments(batch.x),
                    return_losses=True,
                    training=True,
                )
                rows = ops.cast(self._layout.rows(outputs), self.compute_dtype)
            frozen = self.chain.infer(ops.stop_gradient(rows), start)
            flow, state, penalty = self.chain.learn(rows, frozen, weights[: len(own)], start, stop)
            befores, scores = self._of_members(frozen), self._of_members(flow)
            loss = sum(map(functools.partial(self._surrogate, batch, is_stage), befores, scores))
            penalty = sum((ops.cast(each, "float32") for each in losses), penalty)
            loss = loss / self.members + penalty / replica_count()
            mean = ops.stop_gradient(sum(scores) / self.members)
            return self.optimizer.scale_loss(loss), (mean, state + list(updates))

        grads, (score, state) = gradients(surrogate, own + stem_weights)
        self._update(grads, own, stem_weights, start, stop, is_stage)
        for variable, value in zip(self.chain.learner_state + stem_state, state, strict=True):
            variable.assign(value)
        return self._logs(batch, score)

    def _surrogate(
        self, batch: ScoredBatch, is_stage: Tensor, before: Tensor, score: Tensor
    ) -> Tensor:
        # A stage descends g * d + h * d**2 / 2 around the frozen score, whose gradient in its
        # output d is g + h * d. A correction takes the loss's own gradient.
        settled = ops.stop_gradient(score)
        around = ops.where(is_stage, before, settled)
        curvature = batch.curvature(around) if self.second_order else 1.0
        gradient = batch.gradient(around) + curvature * (settled - around)
        return batch.replica_mean(gradient * score / self.score_scale**2)

    def _update(
        self,
        grads: list[Tensor],
        own: list[keras.Variable],
        of_stem: list[keras.Variable],
        start: Tensor,
        stop: Tensor,
        is_stage: Tensor,
    ) -> None:
        """Step the optimizer, then put back what must not move: decay moves everything."""
        variables = own + of_stem
        before = [ops.copy(variable) for variable in variables]
        factor = self._annealing() if self.anneal else 1.0
        self.optimizer.apply(grads, variables)
        index = ops.arange(self.num_stages)
        moving = ops.logical_and(start <= index, index < stop)
        rates_move = ops.logical_and(moving, ops.logical_and(~is_stage, self.train_rates))
        masks = [by_stage(rates_move if v is self.chain.boost_rates else moving, v) for v in own]
        masks += [~is_stage] * len(of_stem)
        for variable, old, mask in zip(variables, before, masks, strict=True):
            variable.assign(old + factor * ops.cast(mask, old.dtype) * (variable - old))

    def _annealing(self) -> Tensor:
        step = ops.cast(self.optimizer.iterations, "float32")
        length = ops.cast(self.pass_length, "float32")
        rise = ops.ceil(0.1 * length)
        factor = ops.minimum((step + 1) / rise, (length - step) / (length - rise + 1))
        return ops.where(step < length, factor, 1.0) * ops.rsqrt(ops.cast(self._stop(), "float32"))

    def _test_on(self, data: Any) -> dict[str, Tensor]:
        batch = self._batch(data)
        return self._logs(batch, self.scores(batch.x))

    def _batch(self, data: Any) -> ScoredBatch:
        return ScoredBatch(self.objective, data, self.is_lists(data[0]))

    def _logs(self, batch: ScoredBatch, score: Tensor) -> dict[str, Tensor]:
        self.metrics[0].update_state(batch.value(score), batch.weights)  # Keras's "loss"
        predictions = self.predictions(batch.x, score)
        return self.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)

    def _stop(self) -> Tensor:
        stages = ops.cast(self.stages, "int32")
        return ops.where(stages == 0, self.num_stages, stages)

    def _scores(self, inputs: Tensor, training: bool | None) -> tuple[Tensor, Tensor | None]:
        """And in training, the learners' regularisation."""
        rows, penalty = self._rows(inputs, bool(training)), None
        if training and self.trainable:
            weights = [ops.copy(variable) for variable in self.chain.trainable_variables]
            flow, state, penalty = self.chain.learn(
                rows, self.chain.start(rows), weights, 0, self._stop()
            )
            for variable, value in zip(self.chain.learner_state, state, strict=True):
                variable.assign(value)
        else:
            flow = self.chain.infer(rows, self._stop(), differentiable=bool(training))
        return sum(self._of_members(flow)) / self.members, penalty

    def _of_members(self, flow: Flow) -> list[Tensor]:
        score = self.baseline + self.score_scale * flow.score
        if self.members == 1:
            return [score]
        return ops.unstack(ops.reshape(score, (-1, self.members, score.shape[-1])), axis=1)

    def _rows(self, inputs: Tensor, training: bool) -> Tensor:
        if self.stem and self._layout:
            outputs = self.stem(self._layout.arguments(inputs), training=training)
            return ops.cast(self._layout.rows(outputs), self.compute_dtype)
        inputs = _only_input(inputs)
        self._check_width(inputs)
        rows = ops.reshape(ops.cast(inputs, "float32"), (-1, self.num_features))
        if self.scale_inputs:
            if training and self.trainable and not self._is_in_round:
                # Unless `fit` has set the scaling. A NaN counts for nothing.
                self.scaler.adapt(ops.where(ops.equal(self.stages, 0), rows, float("nan")))
            rows = self.scaler(rows, training=False)
        return ops.cast(rows, self.compute_dtype)

    def _check_width(self, inputs: Tensor) -> None:
        if inputs.shape[-1] != self.num_features:
            raise ValueError(
                f"This GrowNet takes {self.num_features} features. Received shape: {inputs.shape}."
            )


def _only_input(x: Any) -> Any:
    if not isinstance(x, Mapping):
        return x
    if len(x) != 1:
        raise ValueError(f"For several named inputs, give GrowNet a `stem`. Received: {list(x)}.")
    return next(iter(x.values()))
