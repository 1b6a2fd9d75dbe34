"""The GrowNet model."""

import functools
import json
from collections.abc import Iterator
from typing import Any, Self

import keras
from keras import ops

from keras_boostres import objectives
from keras_boostres._backend.ops import can_chain_steps, replica_sum, run_step
from keras_boostres._checks import check_integer, check_number
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.data.passes import Passes, sample_rows
from keras_boostres.data.queries import has_lists_of_several_lengths
from keras_boostres.graphs.copies import rebuilt
from keras_boostres.layers.scaling import InputScaler
from keras_boostres.models.base import ObjectiveBatch, ObjectiveModel
from keras_boostres.models.growing_model import GrowingModel, Logs
from keras_boostres.models.grownet.features import ScaledFeatures, StemFeatures, stem_inputs
from keras_boostres.models.grownet.learners import LearnerChain, dense_learner, user_learner
from keras_boostres.models.grownet.steps import Network, StepPlan, annealing_factor, take_step


@keras.saving.register_keras_serializable(package="keras_boostres")
class GrowNet(GrowingModel, ObjectiveModel):
    """Gradient boosting of shallow networks: `score = c0 + sum(alpha_k * f_k)`.

    Learner k reads the features and the hidden layer that learner k - 1 passed on. One epoch of
    `fit` is a round of two passes over the data. In the stage pass, a new learner alone fits a
    second-order model of the loss. In the corrective pass, all learners so far and their boost
    rates alpha descend the loss itself. Rounds past `num_stages` only correct. See "Gradient
    Boosting Neural Networks: GrowNet" (Badirli and others, 2020).

    The objective is the loss, so `compile()` needs no arguments. Features are scaled inside the
    model, and may be NaN. `predict` gives the objective's link of the score.

    Only its own `fit` adds learners. Inside another model, under `train_on_batch` or in your own
    loop, a fresh GrowNet trains all its learners together, and a grown one those that it has.

    Args:
        num_features: The number of numeric columns. A `stem` with known inputs needs none.
        objective: An `Objective`, or a name that `kb.objectives.get` knows.
        num_classes: The number of classes, for the objective "multiclass".
        num_outputs: The number of targets, for "multilabel" or a regression objective's name.
        stem: A Keras model whose inputs become this one's. The learners read its output, flattened
            and not scaled, and the corrective pass trains it unless it is frozen.
        members: Above 1, the size of an ensemble that shares the learners. The stem gives each
            member its own features, `(rows, members, features)`. Each member has its own output
            layers and its own loss, and their scores are averaged.
        num_stages: The largest number of learners.
        hidden_units: The width of the layer that a learner passes on.
        hidden_layers: The number of Dense layers in the default learner.
        dropout: The default learner's dropout rate, after each ReLU.
        learner: Your own weak learner: a layer with `hidden_units` outputs. It is copied for each
            stage, and followed by a linear output.
        second_order: If False, a stage fits the negative gradient by least squares.
        feature_passing: If False, every learner reads the features alone.
        boost_rate: The value that each alpha starts at.
        train_rates: If False, the alphas stay fixed.
        correct_every: Run the corrective pass in every n-th round, or with None never.
        anneal: Scale the optimizer's steps up over the first tenth of each pass, and down to 0
            over the rest; a stream of unknown length is annealed from its second pass. Also
            divide them by the square root of the number of learners, whose steps add up.
        scale_inputs: Turn it off for features that are scaled already.

    Attributes:
        grows: Set it to False, and `fit` only corrects the learners that there are.

    Shapes: `(rows, features)` in, `(rows, outputs)` out; or `(queries, list, features)` in,
    `(queries, list)` out, with the label -1 as padding.

    Example:
        >>> x = np.random.normal(size=(64, 4))
        >>> model = kb.models.GrowNet(4, "binary", num_stages=2)
        >>> model.compile()
        >>> history = model.fit(x, x[:, 0] * x[:, 1] > 0, verbose=0)
        >>> model.count_stages()
        2
    """

    config_names = (
        *("num_features", "objective", "stem", "members", "scale_inputs"),
        *("num_stages", "hidden_units", "hidden_layers", "dropout", "feature_passing"),
        *("second_order", "boost_rate", "train_rates", "correct_every", "anneal"),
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
        self.objective = objectives.get(objective, num_classes=num_classes, num_outputs=num_outputs)
        self.num_features = num_features
        self.stem = stem
        self.members = members
        self.num_stages = num_stages
        self.hidden_units = hidden_units
        self.hidden_layers = hidden_layers
        self.dropout = dropout
        self.second_order = second_order
        self.feature_passing = feature_passing
        self.boost_rate = boost_rate
        self.train_rates = train_rates
        self.correct_every = correct_every
        self.anneal = anneal
        self.scale_inputs = scale_inputs
        # As text, because Keras would track the layer's unused weights, or wrap its config.
        self._learner_config = json.dumps(keras.saving.serialize_keras_object(learner))
        self._check_arguments()

        self.grows = True
        self.autocast = False  # raw features need float32 until they are scaled
        self.scaler = InputScaler(name="scaler")
        self.features: ScaledFeatures | StemFeatures = (
            ScaledFeatures(self.scaler, num_features or 0, scale_inputs)
            if stem is None
            else StemFeatures.from_stem(stem, num_features, members)
        )
        self.chain = self._make_chain(learner)
        self._add_own_variables()
        self.network = Network(self.features, self.chain, self.baseline, self.score_scale)
        self.scaler.build((None, self.features.width))
        if stem is None:
            self.build((None, self.features.width))
        else:  # `build` would record that shape as the model's input
            self.built = True

    def build(self, input_shape: Shape) -> None:
        """Do nothing, since the constructor makes every variable."""

    def get_config(self) -> Config:
        return {**super().get_config(), "learner": json.loads(self._learner_config)}

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.in_stage_pass.assign(0)  # a checkpoint may have been written in the middle of one

    # Predicting

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        score, penalty = self._score_and_penalty(inputs, bool(training))
        if penalty is not None:
            self.add_loss(penalty)
        return self.predictions(inputs, score)

    def scores(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Return the `(rows, outputs)` scores before the link. `training` gives them a gradient."""
        return self._score_and_penalty(inputs, bool(training))[0]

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

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> keras.KerasTensor:
        shape = keras.tree.flatten(inputs)[0].shape
        units = shape[1] if self.is_lists(inputs) else self.num_classes
        return keras.KerasTensor((shape[0], units or self.objective.num_outputs))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.compute_output_spec(keras.KerasTensor(input_shape)).shape

    @property
    def takes_exact_inputs(self) -> bool:
        return self.stem is not None

    def declared_inputs(self) -> Any:
        """Return the symbolic inputs of the stem, or None if there is none."""
        return None if self.stem is None else stem_inputs(self.stem, self.num_features)

    def as_inputs(self, x: Any) -> Any:
        return self.features.as_inputs(x)

    def is_lists(self, inputs: Any) -> bool:
        return self.features.takes_matrix and len(keras.tree.flatten(inputs)[0].shape) == 3

    def learners_in_use(self) -> Tensor:
        """Return how many learners run, as a tensor: those grown, or all if none has been."""
        stages = ops.cast(self.stages, "int32")
        return ops.where(stages == 0, self.num_stages, stages)

    # Training

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Compile as Keras does, with the objective as the loss and a tuned Adam by default."""
        if can_chain_steps():  # a step is too short to call from Python
            kwargs.setdefault("steps_per_execution", 32)
        # Passes are short, so the momentum is too.
        optimizer = optimizer or keras.optimizers.Adam(0.025, beta_1=0.7, beta_2=0.95)
        super().compile(optimizer, loss, **kwargs)

    def planned_rounds(self) -> int:
        return self.num_stages

    def train_rounds(self, passes: Passes, callback: keras.callbacks.Callback) -> Iterator[Logs]:
        """In each round add a learner, if there is room for one, and correct, if that is due."""
        if not self.count_stages():
            self._fit_scaling(passes)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        unused_optimizer = self.fresh_optimizer(self.trainable_variables)

        def train_pass(number: int, *, is_stage: bool) -> Logs:
            # With the moments of earlier passes, a new learner's first steps would be too large.
            self.restart(self.optimizer, unused_optimizer)
            if passes.length:
                self.pass_length.assign(passes.length)
            self.in_stage_pass.assign(int(is_stage))
            try:
                logs = self.train_pass(self, passes.batches(number), callback)
            finally:
                self.in_stage_pass.assign(0)
            if not self.stop_training:  # a stream of unknown length has now shown it
                self.pass_length.assign(int(self.optimizer.iterations.numpy()))
            return logs

        while True:
            number = int(self.rounds.numpy())
            stages = self.count_stages()
            grows = self.grows and stages < self.num_stages
            corrects = self.correct_every and (not grows or (number + 1) % self.correct_every == 0)
            if not (grows or corrects):
                raise ValueError(
                    "All stages are grown, and correct_every=None leaves nothing to train."
                )
            self.stages.assign(stages + grows)
            stage_logs = train_pass(2 * number, is_stage=True) if grows else {}
            yield stage_logs | (train_pass(2 * number + 1, is_stage=False) if corrects else {})

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Take one corrective step. Until `fit` has scaled the features, these batches do."""
        self._adapt_scaling(x)
        return super().train_on_batch(x, *args, **kwargs)

    def train_step(self, *args: Any) -> Any:
        def train_on(data: Any) -> dict[str, Tensor]:
            batch = ObjectiveBatch(self.objective, data, self.is_lists(data[0]))
            learners = self.learners_in_use()
            annealed = annealing_factor(self.optimizer.iterations, self.pass_length, learners)
            plan = StepPlan(
                is_stage=ops.equal(self.in_stage_pass, 1),
                learners=learners,
                factor=annealed if self.anneal else 1.0,
                second_order=self.second_order,
                train_rates=self.train_rates,
            )
            return self._logs(batch, take_step(self.network, self.optimizer, batch, plan))

        variables = [self.trainable_variables, self.non_trainable_variables]
        variables += [self.optimizer.variables, self.metrics_variables]
        return run_step(train_on, variables, *args)

    def test_step(self, *args: Any) -> Any:
        def test_on(data: Any) -> dict[str, Tensor]:
            batch = ObjectiveBatch(self.objective, data, self.is_lists(data[0]))
            return self._logs(batch, self.scores(batch.x))

        variables = [self.trainable_variables, self.non_trainable_variables, self.metrics_variables]
        return run_step(test_on, variables, *args)

    # Stages

    def count_stages(self) -> int:
        """Return the number of learners that have been trained."""
        was_trained_whole = self.chain.output_kernels.numpy().any()
        return int(self.stages.numpy()) or (self.num_stages if was_trained_whole else 0)

    def stage_rates(self) -> Rates:
        """Return each trained learner's alpha."""
        return [("boost rate", self.chain.boost_rates.numpy()[: self.count_stages()])]

    def truncated(self, stages: int) -> Self:
        """Return a copy that has only the first `stages` learners. It shares the stem."""
        copy = rebuilt(self, num_stages=stages, stem=self.stem)
        stacked = set(map(id, self.chain.weights))
        copy.set_weights([w.numpy()[:stages] if id(w) in stacked else w for w in self.weights])
        copy.stages.assign(stages)
        copy.rounds.assign(stages)
        return copy

    def _check_arguments(self) -> None:
        if self.stem is None:
            check_integer("num_features", self.num_features)
        check_integer("members", self.members, 1, 1 if self.stem is None else 1024)
        for name in ("num_stages", "hidden_units", "hidden_layers"):
            check_integer(name, getattr(self, name))
        check_number("dropout", self.dropout, 0, 1, ends="[)")
        check_number("boost_rate", self.boost_rate)
        if self.correct_every is not None:
            check_integer("correct_every", self.correct_every)

    def _make_chain(self, learner: keras.Layer | None) -> LearnerChain:
        dense_options = self.hidden_units, self.hidden_layers, self.dropout, self.dtype_policy
        return LearnerChain(
            functools.partial(dense_learner, *dense_options)
            if learner is None
            else functools.partial(user_learner, learner, self.hidden_units),
            num_features=self.features.width,
            num_stages=self.num_stages,
            hidden_units=self.hidden_units,
            num_outputs=self.objective.num_outputs,
            boost_rate=self.boost_rate,
            feature_passing=self.feature_passing,
            members=self.members,
            dtype=self.dtype_policy,
            name="chain",
        )

    def _add_own_variables(self) -> None:
        """Add the variables, which saved files hold by their position in this order."""
        fixed = {"shape": (self.objective.num_outputs,), "trainable": False, "autocast": False}
        self.baseline = self.add_weight(initializer="zeros", name="baseline", **fixed)  # c0
        self.score_scale = self.add_weight(initializer="ones", name="score_scale", **fixed)
        self.stages = self.add_counter("stages")  # the learners that `fit` has grown
        self.in_stage_pass = self.add_counter("in_stage_pass")  # 1 during one, and otherwise 0
        self.pass_length = self.add_counter("pass_length")  # in steps; 0 while unknown

    def _score_and_penalty(self, inputs: Tensor, training: bool) -> tuple[Tensor, Tensor | None]:
        """Return the scores and, while the learners train, their regularisation loss."""
        chain, learners = self.chain, self.learners_in_use()
        if training and self.trainable:
            self._adapt_scaling(inputs)
            weights = [ops.copy(variable) for variable in chain.trainable_variables]
            rows = self.features.rows(inputs, training)
            start = chain.empty_flow(rows)
            flow, state, penalty = chain.run_in_training(rows, weights, start, 0, learners)
            for variable, value in zip(chain.learner_state, state, strict=True):
                variable.assign(value)
        else:
            rows = self.features.rows(inputs, training)
            flow, penalty = chain.infer(rows, learners, differentiable=training), None
        return sum(self.network.member_scores(flow)) / self.members, penalty

    def _fit_scaling(self, passes: Passes) -> None:
        """Set c0, and the scales of the features and the targets, from the training data."""
        batches = ((self.as_inputs(x), y, w) for x, y, w in passes.survey(2 * self.num_stages))
        x, y, weights = sample_rows(batches, self.is_lists, keep_features=self.stem is None)
        self.objective.check_labels(y)
        if isinstance(self.features, ScaledFeatures):
            self.features.adapt(x.astype("float32"))
        # Workers may have drawn different samples, so they agree on the mean of their values.
        self.baseline.assign(replica_sum(ops.cast(self.objective.baseline(y, weights), "float32")))
        self.score_scale.assign(replica_sum(ops.cast(self.objective.scale(y, weights), "float32")))

    def _adapt_scaling(self, inputs: Tensor) -> None:
        """Scale the features by the batches of a training loop, unless `fit` has scaled them."""
        if isinstance(self.features, ScaledFeatures) and self.scale_inputs:
            self.features.adapt(inputs, condition=ops.equal(self.stages, 0))

    def _logs(self, batch: ObjectiveBatch, score: Tensor) -> dict[str, Tensor]:
        self.metrics[0].update_state(batch.value(score), batch.weights)  # Keras's "loss"
        predictions = self.predictions(batch.x, score)
        return self.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
