from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_boostres import objectives
from keras_boostres._utils.backend import replica_count, replica_sum
from keras_boostres._utils.checks import check_number
from keras_boostres._utils.side_channel import attach, recall
from keras_boostres._utils.typing import Rates, Shape, Tensor
from keras_boostres.layers.norms import cap_norm
from keras_boostres.models.objective_model import ObjectiveModel
from keras_boostres.models.scored_batch import ScoredBatch


@keras.saving.register_keras_serializable(package="keras_boostres")
class OnlineBoosting(ObjectiveModel):
    """Online gradient boosting (Siu's Algorithm 1): one pass, in constant memory.

    With P the projection onto the ball of `radius`, and `F_0 = 0`,
    `F_i = P((1 - theta_i) * F_(i-1) + eta * P(A_i(x)))`. With `g` the objective's gradient at
    `F_(i-1)`, the compiled optimizer gives learner i a step on the linear loss `g . P(A_i(x))`,
    and step t moves `theta_i` by `theta_rate * g . F_(i-1) / sqrt(t)`, within `[0, eta]`. A
    batch is one step, on the mean over its rows.

    The objective is the loss, so `compile(optimizer)` is enough.

    Args:
        learners: Layers or models, each from the input to `objective.num_outputs` scores.
        objective: An `Objective` on rows, or a name that `kb.objectives.get` knows.
        num_classes: For the objective "multiclass".
        eta: The step size, at most 1; the regret bound needs at least `1 / len(learners)`.
            Defaults to `len(learners) ** -0.5`.
        radius: The bound on scores. It must exceed the largest score that you need.
        theta_rate: Defaults to `1 / radius`, the theory's rate for gradients of norm 1.

    Example:
        >>> model = kb.models.OnlineBoosting([keras.layers.Dense(1) for _ in range(4)], "binary")
        >>> model.compile("sgd")
        >>> round(float(model.train_on_batch(np.zeros((1, 3)), np.ones(1))), 3)
        0.693
    """

    config_names = ("learners", "objective", "eta", "radius", "theta_rate")

    def __init__(
        self,
        learners: Sequence[keras.Layer],
        objective: str | objectives.Objective = "squared_error",
        *,
        num_classes: int | None = None,
        eta: float | None = None,
        radius: float = 4.0,
        theta_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not learners or not all(isinstance(learner, keras.Layer) for learner in learners):
            raise ValueError(f"`learners` must be a list of Keras layers. Received: {learners!r}.")
        check_number("radius", radius)
        self.learners = list(learners)
        self.objective = objectives.get(objective, num_classes=num_classes)
        self.eta = len(learners) ** -0.5 if eta is None else eta
        self.radius = radius
        self.theta_rate = 1 / radius if theta_rate is None else theta_rate
        check_number("eta", self.eta, 0, 1, ends="(]")
        check_number("theta_rate", self.theta_rate, ends="[)")
        self.theta, self.steps = (
            self.add_weight(shape, "zeros", trainable=False, autocast=False, name=name)
            for name, shape in [("theta", (len(learners),)), ("steps", ())]
        )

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
        return attach(self.objective.link(sums[-1]), (outputs, sums))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The objective's value, with the gradient of the learners' linear losses."""
        outputs, sums = recall(self, x, y_pred, training)
        batch = ScoredBatch(self.objective, (x, y, sample_weight))
        *before, last = (ops.stop_gradient(partial) for partial in sums)
        gradients = [batch.gradient(partial) for partial in before]
        if training:
            self._step_theta(
                [batch.replica_mean(g * f) for g, f in zip(gradients, before, strict=True)]
            )
        linear = sum(batch.replica_mean(g * a) for g, a in zip(gradients, outputs, strict=True))
        return (
            batch.loss(last)
            + (linear - ops.stop_gradient(linear))
            + sum(self.losses) / replica_count()
        )

    def count_stages(self) -> int:
        return len(self.learners)

    def stage_rates(self) -> Rates:
        return [("theta", self.theta.numpy())]

    def truncated(self, stages: int) -> Self:
        """A model of the first `stages` learners, which it shares with this one."""
        options = {name: getattr(self, name) for name in ("eta", "radius", "theta_rate")}
        copy = type(self)(self.learners[:stages], self.objective, **options)
        copy.build(self.get_build_config()["input_shape"])
        copy.theta.assign(self.theta[:stages])
        copy.steps.assign(self.steps)
        return copy

    def scores(self, inputs: Tensor) -> Tensor:
        """The `(rows, outputs)` scores before the link."""
        return self._boost(inputs, training=False)[1][-1]

    def learner_outputs(self, inputs: Tensor, training: bool | None = None) -> list[Tensor]:
        """Each learner's bounded output."""
        return [
            cap_norm(ops.cast(learner(inputs, training=training), "float32"), self.radius)
            for learner in self.learners
        ]

    def _boost(self, inputs: Tensor, training: bool | None) -> tuple[list[Tensor], list[Tensor]]:
        """The learners' outputs, and the partial sums from F_0."""
        outputs = self.learner_outputs(inputs, training)
        sums = [ops.zeros_like(outputs[0])]
        for index, output in enumerate(outputs):
            shrunk = (1 - self.theta[index]) * sums[-1]
            sums.append(cap_norm(shrunk + self.eta * output, self.radius))
        return outputs, sums

    def _step_theta(self, gradients: list[Tensor]) -> None:
        steps = self.steps + 1
        move = self.theta_rate * replica_sum(ops.stack(gradients)) / ops.sqrt(steps)
        self.theta.assign(ops.clip(self.theta + move, 0, self.eta))
        self.steps.assign(steps)
