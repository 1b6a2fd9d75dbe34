"""GrowNet's training step, after Badirli and others (2020).

The model's score is `F = c0 + sum(alpha_k * f_k)`. A stage pass trains the newest learner alone,
and a corrective pass trains all the learners so far. Tensors tell one step which of the two it is
in, so a single trace serves both passes and every number of learners.
"""

import dataclasses
from typing import NamedTuple

import keras
from keras import ops

from keras_boostres._backend.ops import gradients, replica_count
from keras_boostres._typing import Tensor
from keras_boostres.models.base import ObjectiveBatch
from keras_boostres.models.grownet.features import ScaledFeatures, StemFeatures
from keras_boostres.models.grownet.learners import Flow, LearnerChain


@dataclasses.dataclass(eq=False)
class Network:
    """The parts of a GrowNet that lead from its inputs to its scores.

    Attributes:
        baseline: The constant c0.
        score_scale: The size of a typical score, by which the learners' sum is multiplied.
    """

    features: ScaledFeatures | StemFeatures
    chain: LearnerChain
    baseline: keras.Variable
    score_scale: keras.Variable

    def member_scores(self, flow: Flow) -> list[Tensor]:
        """Return each member's `(rows, outputs)` scores, with c0 and in the targets' units."""
        score = self.baseline + self.score_scale * flow.score
        if self.chain.members == 1:
            return [score]
        return ops.unstack(ops.reshape(score, (-1, self.chain.members, score.shape[-1])), axis=1)


class StepPlan(NamedTuple):
    """What one step trains, and how far.

    Attributes:
        is_stage: Whether the step belongs to a stage pass, and not to a corrective one.
        learners: How many learners there are, the newest included.
        factor: The factor on the optimizer's step.
    """

    is_stage: Tensor
    learners: Tensor
    factor: Tensor
    second_order: bool
    train_rates: bool


def take_step(
    network: Network, optimizer: keras.Optimizer, batch: ObjectiveBatch, plan: StepPlan
) -> Tensor:
    """Train on one batch, and return its scores for the logs.

    A stage holds all the earlier learners fixed. A correction holds none fixed, and also moves the
    boost rates and any stem.
    """
    chain = network.chain
    stacks = chain.trainable_variables
    stem_variables, stem_state = network.features.variables()
    fixed = ops.where(plan.is_stage, plan.learners - 1, 0)

    def loss(weights: list[Tensor]) -> tuple[Tensor, tuple[list[Tensor], list[Tensor]]]:
        rows, new_stem_state, stem_losses = network.features.stateless_rows(
            batch.x, weights[len(stacks) :]
        )
        earlier = chain.infer(ops.stop_gradient(rows), fixed)
        flow, new_state, penalty = chain.run_in_training(
            rows, weights[: len(stacks)], earlier, fixed, plan.learners
        )
        scores = network.member_scores(flow)
        # Objectives state their own derivatives, which for LambdaRank are not those of any loss.
        # Dividing by the targets' variance makes one learning rate suit targets of any size.
        terms = [
            batch.replica_mean(_slope(batch, score, before, plan) * score / network.score_scale**2)
            for score, before in zip(scores, network.member_scores(earlier), strict=True)
        ]
        penalty = sum((ops.cast(each, "float32") for each in stem_losses), penalty)
        total = sum(terms) / chain.members + penalty / replica_count()
        return optimizer.scale_loss(total), (scores, new_state + new_stem_state)

    variables = stacks + stem_variables
    grads, (scores, state) = gradients(loss, variables)

    corrects = ops.logical_not(plan.is_stage)
    masks = chain.masks(fixed, plan.learners, ops.logical_and(corrects, plan.train_rates))
    masks += [corrects] * len(stem_variables)
    # A gradient of zero would not hold an entry still under momentum or weight decay, so the
    # optimizer's step is taken in full and then scaled back.
    old_values = [ops.copy(variable) for variable in variables]
    optimizer.apply(grads, variables)
    for variable, old, mask in zip(variables, old_values, masks, strict=True):
        variable.assign(old + plan.factor * ops.cast(mask, old.dtype) * (variable - old))
    for variable, value in zip(chain.learner_state + stem_state, state, strict=True):
        variable.assign(value)
    return ops.stop_gradient(sum(scores) / chain.members)


def _slope(batch: ObjectiveBatch, score: Tensor, before: Tensor, plan: StepPlan) -> Tensor:
    """Return the derivative, by `score`, of what the step minimises.

    With g and h the loss's derivatives at the earlier learners' score `before`, a stage's output d
    minimises `g * d + h * d**2 / 2`. That is the paper's regression on `-g / h` with the weights h,
    without a division by an h that may vanish. A correction takes g at `score` itself, where d is
    0, and so descends the loss.
    """
    score = ops.stop_gradient(score)
    origin = ops.where(plan.is_stage, ops.stop_gradient(before), score)
    h = batch.curvature(origin) if plan.second_order else 1.0
    return batch.gradient(origin) + h * (score - origin)


def annealing_factor(step: Tensor, pass_length: Tensor, learners: Tensor) -> Tensor:
    """Return the factor on the optimizer's step.

    It rises over the first tenth of a pass and falls to 0 over the rest, if the pass's length is
    known. It is also divided by the square root of the number of learners, whose steps add up.
    """
    step = ops.cast(step, "float32")
    length = ops.cast(pass_length, "float32")
    rise = ops.ceil(0.1 * length)
    factor = ops.minimum((step + 1) / rise, (length - step) / (length - rise + 1))
    return ops.where(step < length, factor, 1.0) * ops.rsqrt(ops.cast(learners, "float32"))
