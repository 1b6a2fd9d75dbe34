"""Gradient boosting that learns from one batch at a time."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_boostres import objectives
from keras_boostres._backend.ops import replica_count, replica_sum
from keras_boostres._backend.side_channel import attach, recall
from keras_boostres._checks import check_choice, check_number
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.layers.residual import cap_norm
from keras_boostres.layers.scaling import TargetScaler
from keras_boostres.models.base import ObjectiveBatch, ObjectiveModel

_OPTIONS = ("learner_loss", "eta", "radius", "theta_rate", "scale_targets")
_RADIUS = 4.0  # the default for the linear loss


@keras.saving.register_keras_serializable(package="keras_boostres")
class OnlineBoosting(ObjectiveModel):
    """Online gradient boosting, which learns in one pass and in constant memory.

    It is Algorithm 1 of "Residual Networks Behave Like Boosting Algorithms" (Siu, 2019).

    With P the projection onto the ball of `radius`, and `F_0 = 0`,
    `F_i = P((1 - theta_i) * F_(i-1) + eta * P(A_i(x)))`. Given a gradient `g` of the objective,
    the compiled optimizer gives learner i a step on `g . P(A_i(x))`, and step t moves `theta_i`
    by `theta_rate * g . F_(i-1) / sqrt(t)`, within `[0, eta]`. A batch is one step, on the mean
    over its rows.

    The objective is the loss, so `compile(optimizer)` is enough. A regression's F is in standard
    deviations from the mean of the targets so far, and `predict` is in the targets' own units.

    Args:
        learners: Layers or models, each from the input to `objective.num_outputs` scores.
        objective: An `Objective` on rows, or a name that `kb.objectives.get` knows.
        num_classes: The number of classes, for the objective "multiclass".
        learner_loss: With "objective", `g` is taken at `F_i`, so that learner i fits what those
            before it leave. With "linear" it is taken at `F_(i-1)`, as in the paper and its
            regret bound; that drives every learner's output out to the radius.
        eta: The step size, at most 1; the regret bound needs at least `1 / len(learners)`.
            Defaults to `len(learners) ** -0.5`.
        radius: The bound on F. Defaults to 4 for the linear loss, and otherwise to no bound.
        theta_rate: The learning rate of the thetas. Defaults to `1 / radius`, the theory's rate
            for gradients of norm 1, and to 0.25 without a radius.
        scale_targets: Turn it off for a regression's targets that are standardised already.

    Example:
        >>> model = kb.models.OnlineBoosting([keras.layers.Dense(1) for _ in range(4)], "binary")
        >>> model.compile("sgd")
        >>> round(float(model.train_on_batch(np.zeros((1, 3)), np.ones(1))), 3)
        0.693
    """

    config_names = ("learners", "objective", *_OPTIONS)

    def __init__(
        self,
        learners: Sequence[keras.Layer],
        objective: str | objectives.Objective = "squared_error",
        *,
        num_classes: int | None = None,
        learner_loss: str = "objective",
        eta: float | None = None,
        radius: float | None = None,
        theta_rate: float | None = None,
        scale_targets: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not learners or not all(isinstance(learner, keras.Layer) for learner in learners):
            raise ValueError(f"`learners` must be a list of Keras layers. Received: {learners!r}.")
        check_choice("learner_loss", learner_loss, ["objective", "linear"])
        if radius is not None:
            check_number("radius", radius)
        self.learners = list(learners)
        self.objective = objectives.get(objective, num_classes=num_classes)
        self.learner_loss = learner_loss
        self.eta = len(learners) ** -0.5 if eta is None else eta
        self.radius = radius or (_RADIUS if learner_loss == "linear" else None)
        self.theta_rate = 1 / (radius or _RADIUS) if theta_rate is None else theta_rate
        self.scale_targets = scale_targets
        check_number("eta", self.eta, 0, 1, ends="(]")
        check_number("theta_rate", self.theta_rate, ends="[)")
        self.theta, self.steps = (
            self.add_weight(shape, "zeros", trainable=False, autocast=False, name=name)
            for name, shape in [("theta", (len(learners),)), ("steps", ())]
        )
        is_scaled = scale_targets and TargetScaler.suits(self.objective)
        self.scaler = TargetScaler(self.objective, name="scaler") if is_scaled else None

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        # A file that has neither option was trained as in the paper, and must keep training so.
        paper = {"learner_loss": "linear", "scale_targets": False}
        return super().from_config(paper | config, custom_objects)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["is_bounded"] = self.radius is not None

    def load_own_variables(self, store: Any) -> None:
        """Load as Keras does. Weights that do not say otherwise were trained within a radius."""
        if self.radius is None and "is_bounded" not in list(store.keys()):
            self.radius = _RADIUS
        super().load_own_variables({key: store[key] for key in set(store.keys()) - {"is_bounded"}})

    def build(self, input_shape: Shape) -> None:
        for learner in self.learners:
            shape = learner(keras.KerasTensor(input_shape)).shape
            if shape[1:] != (self.objective.num_outputs,):
                raise ValueError(
                    f"Each learner must give (batch, {self.objective.num_outputs}) scores for "
                    f"{type(self.objective).__name__}. {learner.name} gives {shape}."
                )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        outputs, sums = self._boost(inputs, training)
        return attach(self.objective.link(self._in_target_units(sums[-1])), (outputs, sums))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """Return the objective's value, with the gradient of the learners' own losses."""
        outputs, sums = recall(self, x, y_pred, training)
        batch = ObjectiveBatch(self.objective, (x, y, sample_weight))
        sums = [ops.stop_gradient(partial) for partial in sums]
        loss = batch.loss(self._in_target_units(sums[-1]))
        if training and self.scaler:
            self.scaler.adapt(batch.labels, batch.weights)
        unit = self.scaler.gradient_unit() if self.scaler else 1.0
        gradients = [
            batch.gradient(self._in_target_units(partial)) / unit
            for partial in (sums[:-1] if self.learner_loss == "linear" else sums[1:])
        ]
        if training:
            self._step_theta(
                [batch.replica_mean(g * f) for g, f in zip(gradients, sums[:-1], strict=True)]
            )
        linear = sum(batch.replica_mean(g * a) for g, a in zip(gradients, outputs, strict=True))
        return loss + (linear - ops.stop_gradient(linear)) + sum(self.losses) / replica_count()

    def count_stages(self) -> int:
        """Return the number of learners."""
        return len(self.learners)

    def stage_rates(self) -> Rates:
        """Return each learner's theta."""
        return [("theta", self.theta.numpy())]

    def truncated(self, stages: int) -> Self:
        """Return a model of the first `stages` learners, which it shares with this one."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        copy = type(self)(self.learners[:stages], self.objective, **options)
        copy.build(self.get_build_config()["input_shape"])
        copy.theta.assign(self.theta[:stages])
        copy.steps.assign(self.steps)
        if copy.scaler and self.scaler:
            copy.scaler.set_weights(self.scaler.get_weights())
        return copy

    def scores(self, inputs: Tensor) -> Tensor:
        """Return the `(rows, outputs)` scores before the link."""
        return self._in_target_units(self._boost(inputs, training=False)[1][-1])

    def learner_outputs(self, inputs: Tensor, training: bool | None = None) -> list[Tensor]:
        """Return each learner's output, within the radius."""
        return [
            self._projected(ops.cast(learner(inputs, training=training), "float32"))
            for learner in self.learners
        ]

    def _boost(self, inputs: Tensor, training: bool | None) -> tuple[list[Tensor], list[Tensor]]:
        """Return the learners' outputs, and the partial sums from F_0."""
        outputs = self.learner_outputs(inputs, training)
        sums = [ops.zeros_like(outputs[0])]
        for index, output in enumerate(outputs):
            shrunk = (1 - self.theta[index]) * sums[-1]
            sums.append(self._projected(shrunk + self.eta * output))
        return outputs, sums

    def _projected(self, scores: Tensor) -> Tensor:
        return scores if self.radius is None else cap_norm(scores, self.radius)

    def _in_target_units(self, scores: Tensor) -> Tensor:
        return self.scaler(scores) if self.scaler else scores

    def _step_theta(self, gradients: list[Tensor]) -> None:
        steps = self.steps + 1
        move = self.theta_rate * replica_sum(ops.stack(gradients)) / ops.sqrt(steps)
        self.theta.assign(ops.clip(self.theta + move, 0, self.eta))
        self.steps.assign(steps)
