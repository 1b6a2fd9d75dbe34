"""GrowNet's weak learners, and the chain that runs them."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._backend.ops import differentiable_fold, fold, gather
from keras_boostres._typing import Tensor


class Flow(NamedTuple):
    """What one learner hands to the next."""

    hidden: Tensor  # (rows, hidden units)
    score: Tensor  # (rows, outputs)


# The last flow, new values for the learners' state, and their regularisation loss.
TrainingResult = tuple[Flow, list[Tensor], Tensor]


class LearnerChain(keras.layers.Layer):
    """GrowNet's learners: copies of one layer, whose variables are stacked along a first axis.

    Stacking lets one loop, traced once, serve every number of stages, and gives the optimizer a
    few large variables in place of hundreds of small ones.

    Args:
        make_learner: A function that applies new layers to `[features, hidden]`, or without
            feature passing to `[features]`. The other arguments are those of `GrowNet`.
        members: How many consecutive rows belong to one example. Each has its own output layers.

    Attributes:
        boost_rates: Each stage's alpha.
        learner_state: The stacks of the learners' non-trainable variables, such as random seeds.
    """

    def __init__(
        self,
        make_learner: Callable[[list[Tensor]], Tensor],
        *,
        num_features: int,
        num_stages: int,
        hidden_units: int,
        num_outputs: int,
        boost_rate: float,
        feature_passing: bool,
        members: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.hidden_units, self.num_outputs = hidden_units, num_outputs
        self.feature_passing, self.members = feature_passing, members
        widths = [num_features, hidden_units][: 1 + feature_passing]
        inputs = [keras.Input((width,), dtype=self.compute_dtype) for width in widths]
        copies = [keras.Model(inputs, make_learner(inputs)) for _ in range(num_stages)]
        # One copy runs every learner, on weights that it is given. The namespace hides its own
        # variables, which are never read, from Keras's tracking.
        self._template = types.SimpleNamespace(layer=copies[0])
        self.supports_jit = all(layer.supports_jit for layer in layers_within(copies[0]))

        self.boost_rates = self.add_weight(
            name="boost_rates",
            shape=(num_stages,),
            initializer=keras.initializers.Constant(boost_rate),
        )
        # A new learner starts by adding nothing.
        self.output_kernels = self.add_weight(
            name="output_kernels",
            shape=(num_stages, hidden_units, members * num_outputs),
            initializer="zeros",
        )
        self.output_biases = self.add_weight(
            name="output_biases", shape=(num_stages, members * num_outputs), initializer="zeros"
        )
        self.learner_weights = self._stacked([copy.trainable_variables for copy in copies], True)
        self.learner_state = self._stacked([copy.non_trainable_variables for copy in copies], False)
        self.built = True

    @property
    def stacks(self) -> list[keras.Variable]:
        """The variables that training moves, listed even while the layer is frozen."""
        return [self.boost_rates, self.output_kernels, self.output_biases, *self.learner_weights]

    def masks(self, start: Tensor, stop: Tensor, train_rates: Tensor) -> list[Tensor]:
        """Return for each of `stacks` the entries that move while these learners train."""
        stages = ops.arange(self.boost_rates.shape[0])
        is_moving = ops.logical_and(start <= stages, stages < stop)
        rates, *others = (_by_stage(is_moving, stack) for stack in self.stacks)
        return [ops.logical_and(rates, train_rates), *others]

    def infer(self, rows: Tensor, count: Tensor, *, differentiable: bool = False) -> Flow:
        """Run the first `count` learners, as in prediction."""
        rows = ops.cast(rows, self.compute_dtype)
        weights = [ops.copy(stack) for stack in self.stacks]
        state = [ops.copy(stack) for stack in self.learner_state]

        def step(index: Tensor, slices: list[Tensor], flow: Flow) -> Flow:
            own_state = [gather(stack, index) for stack in state]
            return self._run_learner(rows, flow, slices, own_state, training=False)[0]

        loop = differentiable_fold if differentiable else fold
        return loop(step, self.empty_flow(rows), weights, count)

    def run_in_training(
        self, rows: Tensor, weights: list[Tensor], flow: Flow, start: Tensor, stop: Tensor
    ) -> TrainingResult:
        """Run the learners from `start` to before `stop` in training mode, on from `flow`.

        The result is a function of `weights`, which stand for `stacks`.
        """
        rows = ops.cast(rows, self.compute_dtype)

        def step(index: Tensor, slices: list[Tensor], so_far: TrainingResult) -> TrainingResult:
            flow, state, penalty = so_far
            own_state = [ops.take(stack, index, axis=0) for stack in state]
            flow, updates, losses = self._run_learner(rows, flow, slices, own_state, training=True)
            is_own = ops.arange(self.boost_rates.shape[0]) == index
            state = [
                ops.where(_by_stage(is_own, stack), ops.stop_gradient(update), stack)
                for stack, update in zip(state, updates, strict=True)
            ]
            return flow, state, sum(losses, penalty)

        so_far = (flow, [ops.copy(stack) for stack in self.learner_state], ops.zeros(()))
        return differentiable_fold(step, so_far, weights, stop, start)

    def empty_flow(self, rows: Tensor) -> Flow:
        """Return what the first learner receives."""
        count = ops.shape(rows)[0]
        return Flow(
            ops.zeros((count, self.hidden_units), self.compute_dtype),
            ops.zeros((count, self.num_outputs), "float32"),
        )

    def _run_learner(
        self, rows: Tensor, flow: Flow, weights: list[Tensor], state: list[Tensor], training: bool
    ) -> tuple[Flow, list[Tensor], list[Tensor]]:
        rate, kernel, bias = (ops.cast(weight, "float32") for weight in weights[:3])
        inputs = [rows, flow.hidden] if self.feature_passing else [rows]
        hidden, state, losses = self._template.layer.stateless_call(
            weights[3:], state, inputs, return_losses=True, training=training
        )
        hidden = ops.cast(hidden, flow.hidden.dtype)
        if self.feature_passing:
            hidden = flow.hidden + hidden  # a skip, so that gradients reach the first learners
        score = flow.score + self._read_out(ops.cast(hidden, "float32"), rate * kernel, rate * bias)
        return Flow(hidden, score), state, losses

    def _read_out(self, hidden: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        every = ops.matmul(hidden, kernel) + bias
        if self.members == 1:
            return every
        # Multiply by every member's columns at once, and let each row keep its own member's.
        every = ops.reshape(every, (-1, self.members, self.members, self.num_outputs))
        own = ops.sum(every * ops.eye(self.members)[:, :, None], axis=2)
        return ops.reshape(own, (-1, self.num_outputs))

    def _stacked(self, copies: list[list[keras.Variable]], trainable: bool) -> list[keras.Variable]:
        return [
            self.add_weight(
                name=f"{'weight' if trainable else 'state'}{index}_{same[0].name}",
                shape=(len(same), *same[0].shape),
                dtype=same[0].dtype,
                initializer=lambda shape, dtype, same=same: ops.stack([v.value for v in same]),
                trainable=trainable,
                constraint=same[0].constraint and _EachStage(same[0].constraint),
            )
            for index, same in enumerate(zip(*copies, strict=True))
        ]


class _EachStage(keras.constraints.Constraint):
    """Applies a learner's constraint to each stage of a stack."""

    def __init__(self, constraint: keras.constraints.Constraint) -> None:
        self.constraint = constraint

    def __call__(self, w: Tensor) -> Tensor:
        return ops.stack([self.constraint(stage) for stage in ops.unstack(w)])


def _by_stage(values: Tensor, stack: Tensor) -> Tensor:
    """Reshape a vector with a value for each stage, so that it broadcasts against `stack`."""
    return ops.reshape(values, (-1,) + (1,) * (len(stack.shape) - 1))


def dense_learner(
    units: int, depth: int, dropout: float, dtype: Any, inputs: list[Tensor]
) -> Tensor:
    """Apply the default learner, `depth` new Dense layers with ReLUs between them."""
    dense = functools.partial(keras.layers.Dense, units, dtype=dtype)

    def activated(x: Tensor) -> Tensor:
        return keras.layers.Dropout(dropout, dtype=dtype)(ops.relu(x)) if dropout else ops.relu(x)

    # Each input has a product of its own. Concatenated, the features would get a needless gradient.
    features, *passed = inputs
    x = sum((dense(use_bias=False)(hidden) for hidden in passed), dense()(features))
    if depth == 1:
        return activated(x)
    # The last layer is linear, so that the sum that is passed on does not only grow.
    for _ in range(depth - 1):
        x = dense()(activated(x))
    return x


def user_learner(learner: keras.Layer, units: int, inputs: list[Tensor]) -> Tensor:
    """Apply a new copy of a user's layer to the joined inputs."""
    joined = ops.concatenate(inputs, axis=-1)
    hidden = type(learner).from_config(learner.get_config())(joined)
    if hidden.shape != (None, units):
        raise ValueError(
            f"`learner` must map {joined.shape} to (None, hidden_units={units}). "
            f"Its output has the shape {hidden.shape}."
        )
    return hidden
