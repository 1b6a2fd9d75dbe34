import functools
import json
from typing import Any, Self

import keras
from keras import ops

from keras_boostres import objectives
from keras_boostres._utils.backend import (
    can_chain_steps,
    gradients,
    replica_count,
    replica_sum,
    run_step,
)
from keras_boostres._utils.checks import check_integer, check_number
from keras_boostres._utils.copies import rebuilt
from keras_boostres._utils.typing import Config, Rates, Shape, Tensor
from keras_boostres.data.passes import Passes
from keras_boostres.layers.input_scaler import InputScaler
from keras_boostres.models.growing_model import GrowingModel, Logs
from keras_boostres.models.learner_chain import LearnerChain, by_stage
from keras_boostres.models.objective_model import ObjectiveModel
from keras_boostres.models.scored_batch import ScoredBatch, real_rows


@keras.saving.register_keras_serializable(package="keras_boostres")
class GrowNet(GrowingModel, ObjectiveModel):
    """Gradient boosting of shallow networks: `score = c0 + sum(alpha_k * f_k)`.

    Learner k reads the features and the hidden layer that learner k - 1 passed on. A round is
    two passes over the data. In the stage pass, the new learner alone fits a second-order model
    of the loss. In the corrective pass, all learners so far and their alphas descend the loss
    itself. Rounds past `num_stages` only correct. Every pass starts the optimizer afresh.

    The objective is the loss, so `compile()` is enough. Features are scaled inside, and may be
    NaN. `predict` gives the objective's link of the score.

    Args:
        num_features: Numeric columns of the input.
        objective: An `Objective`, or a name that `kb.objectives.get` knows.
        num_classes: For the objective "multiclass".
        num_outputs: Targets a row, for a regression objective given by name.
        num_stages: The most learners.
        hidden_units: The width of the layer that a learner passes on.
        hidden_layers: The default learner's Dense layers.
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
    )

    def __init__(
        self,
        num_features: int,
        objective: str | objectives.Objective = "binary",
        *,
        num_classes: int | None = None,
        num_outputs: int | None = None,
        num_stages: int = 40,
        hidden_units: int = 32,
        hidden_layers: int = 2,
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
        check_integer("num_features", num_features)
        check_integer("num_stages", num_stages)
        check_integer("hidden_units", hidden_units)
        check_integer("hidden_layers", hidden_layers)
        check_number("boost_rate", boost_rate)
        if correct_every is not None:
            check_integer("correct_every", correct_every)
        self.objective = objectives.get(objective, num_classes=num_classes, num_outputs=num_outputs)
        self.num_features = num_features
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

        outputs = self.objective.num_outputs
        self.scaler = InputScaler(name="scaler")
        self.chain = LearnerChain(
            self._dense_learner
            if learner is None
            else functools.partial(self._own_learner, learner),
            num_features,
            num_stages,
            hidden_units,
            outputs,
            boost_rate,
            feature_passing,
            dtype=self.dtype_policy,
            name="chain",
        )
        self.baseline, self.score_scale = (
            self.add_weight((outputs,), value, trainable=False, autocast=False, name=name)
            for name, value in [("baseline", "zeros"), ("score_scale", "ones")]
        )
        self.stages = self.add_counter("stages")  # learners in use
        self.in_stage_pass = self.add_counter("in_stage_pass")
        self.pass_length = self.add_counter("pass_length")  # in steps; 0 while unknown
        self.autocast = False  # raw features need float32 until they are scaled
        self.build((None, num_features))

    def build(self, input_shape: Shape) -> None:
        self.scaler.build(input_shape)

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        if can_chain_steps():  # a step is too short to call from Python
            kwargs.setdefault("steps_per_execution", 32)
        # Passes are short, so the momentum is too.
        optimizer = optimizer or keras.optimizers.Adam(0.025, beta_1=0.7, beta_2=0.95)
        super().compile(optimizer, loss, **kwargs)
        self._first_state: tuple[Any, ...] | None = None  # the optimizer's

    def scores(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """The `(rows, outputs)` scores before the link. They have a gradient if `training`."""
        rows, stop = self._rows(inputs), ops.cast(self.stages, "int32")
        if training:
            weights = [ops.copy(variable) for variable in self.chain.trainable_variables]
            flow = self.chain.learn(rows, self.chain.start(rows), weights, 0, stop)[0]
        else:
            flow = self.chain.infer(rows, stop)
        return self.baseline + self.score_scale * flow.score

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.predictions(inputs, self.scores(inputs, training))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) == 3:
            return input_shape[:2]
        return (input_shape[0], self.num_classes or self.objective.num_outputs)

    def planned_rounds(self) -> int:
        return self.num_stages

    def train_round(self, passes: Passes, callback: keras.callbacks.Callback) -> Logs:
        rounds, stages = int(self.rounds.numpy()), int(self.stages.numpy())
        if rounds == 0:
            self._survey(passes)
        grows = stages < self.num_stages
        corrects = self.correct_every and (not grows or (rounds + 1) % self.correct_every == 0)
        if not (grows or corrects):
            raise ValueError(
                "All stages are grown, and correct_every=None leaves nothing to train."
            )
        logs: Logs = {}
        if grows:
            self.stages.assign(stages + 1)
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
        return int(self.stages.numpy())

    def stage_rates(self) -> Rates:
        return [("boost rate", self.chain.boost_rates.numpy()[: self.count_stages()])]

    def truncated(self, stages: int) -> Self:
        """A copy that has only the first `stages` learners."""
        copy = rebuilt(self, num_stages=stages)
        stacked = set(map(id, self.chain.weights))
        copy.set_weights([w.numpy()[:stages] if id(w) in stacked else w for w in self.weights])
        copy.stages.assign(stages)
        copy.rounds.assign(stages)
        return copy

    def get_config(self) -> Config:
        return {**super().get_config(), "learner": json.loads(self._learner_config)}

    def _dense_learner(self, inputs: list[Tensor]) -> Tensor:
        dense = functools.partial(keras.layers.Dense, self.hidden_units, dtype=self.dtype_policy)
        # One product an input: on their concatenation, the features would get a gradient too.
        features, *passed = inputs
        x = sum((dense(use_bias=False)(hidden) for hidden in passed), dense()(features))
        if self.hidden_layers == 1:
            return ops.relu(x)
        # The last layer is linear, so that the sum that is passed on does not only grow.
        for _ in range(self.hidden_layers - 1):
            x = dense()(ops.relu(x))
        return x

    def _own_learner(self, learner: keras.Layer, inputs: list[Tensor]) -> Tensor:
        joined = ops.concatenate(inputs, axis=-1)
        hidden = type(learner).from_config(learner.get_config())(joined)
        if hidden.shape != (None, self.hidden_units):
            raise ValueError(
                f"`learner` must map {joined.shape} to (None, hidden_units={self.hidden_units}). "
                f"Its output has the shape {hidden.shape}."
            )
        return hidden

    def _survey(self, passes: Passes) -> None:
        """Set the features' scaling and the best constant."""
        x, y, weights = real_rows(passes.sample())
        self._check_width(x)
        self.objective.check_labels(y)
        self.scaler.adapt(x[weights > 0])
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
        logs = self.train_pass(self, batches, callback)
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
        batch = ScoredBatch(self.objective, data)
        rows, stop = self._rows(batch.x), ops.cast(self.stages, "int32")
        is_stage = ops.cast(self.in_stage_pass, "bool")
        start = ops.where(is_stage, stop - 1, 0)
        frozen = self.chain.infer(rows, start)
        before = self.baseline + self.score_scale * frozen.score

        def surrogate(weights: list[Tensor]) -> tuple[Tensor, Any]:
            flow, state, penalty = self.chain.learn(rows, frozen, weights, start, stop)
            score = self.baseline + self.score_scale * flow.score
            # A stage descends g * d + h * d**2 / 2 around the frozen score, whose gradient in its
            # output d is g + h * d. A correction takes the loss's own gradient.
            settled = ops.stop_gradient(score)
            around = ops.where(is_stage, before, settled)
            curvature = batch.curvature(around) if self.second_order else 1.0
            gradient = batch.gradient(around) + curvature * (settled - around)
            loss = (
                batch.replica_mean(gradient * score / self.score_scale**2)
                + penalty / replica_count()
            )
            return self.optimizer.scale_loss(loss), (settled, state)

        grads, (score, state) = gradients(surrogate, self.chain.trainable_variables)
        self._update(grads, start, stop, is_stage)
        for variable, value in zip(self.chain.learner_state, state, strict=True):
            variable.assign(value)
        return self._logs(batch, score)

    def _update(self, grads: list[Tensor], start: Tensor, stop: Tensor, is_stage: Tensor) -> None:
        """Step the optimizer, then put back the stages that must not move: decay moves them all."""
        variables = self.chain.trainable_variables
        before = [ops.copy(variable) for variable in variables]
        factor = self._annealing() if self.anneal else 1.0
        self.optimizer.apply(grads, variables)
        index = ops.arange(self.num_stages)
        moving = ops.logical_and(start <= index, index < stop)
        rates_move = ops.logical_and(moving, ops.logical_and(~is_stage, self.train_rates))
        for variable, old in zip(variables, before, strict=True):
            mask = rates_move if variable is self.chain.boost_rates else moving
            factors = by_stage(factor * ops.cast(mask, old.dtype), old)
            variable.assign(old + factors * (variable - old))

    def _annealing(self) -> Tensor:
        step = ops.cast(self.optimizer.iterations, "float32")
        length = ops.cast(self.pass_length, "float32")
        rise = ops.ceil(0.1 * length)
        factor = ops.minimum((step + 1) / rise, (length - step) / (length - rise + 1))
        return ops.where(step < length, factor, 1.0) * ops.rsqrt(ops.cast(self.stages, "float32"))

    def _test_on(self, data: Any) -> dict[str, Tensor]:
        batch = ScoredBatch(self.objective, data)
        return self._logs(batch, self.scores(batch.x))

    def _logs(self, batch: ScoredBatch, score: Tensor) -> dict[str, Tensor]:
        self.metrics[0].update_state(batch.value(score), batch.weights)  # Keras's "loss"
        predictions = self.predictions(batch.x, score)
        return self.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)

    def _rows(self, inputs: Tensor) -> Tensor:
        self._check_width(inputs)
        rows = ops.reshape(ops.cast(inputs, "float32"), (-1, self.num_features))
        if self.scale_inputs:
            rows = self.scaler(rows, training=False)
        return ops.cast(rows, self.compute_dtype)

    def _check_width(self, inputs: Tensor) -> None:
        if inputs.shape[-1] != self.num_features:
            raise ValueError(
                f"This GrowNet takes {self.num_features} features. Received shape: {inputs.shape}."
            )
