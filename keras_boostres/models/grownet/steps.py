"""GrowNet's two training steps, after Badirli and others (2020).

The model's score is `F = c0 + sum(alpha_k * f_k)`. The stage step trains the newest learner alone,
and the corrective step trains all the learners so far. Each takes one batch, updates the model, and
returns the batch's scores for the logs.
"""

from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from keras_boostres._backend.ops import gradients, replica_count
from keras_boostres._typing import Tensor
from keras_boostres.models.base import ObjectiveBatch
from keras_boostres.models.grownet.learners import by_stage
from keras_boostres.models.grownet.schedule import annealing_factor

if TYPE_CHECKING:
    from keras_boostres.models.grownet.model import GrowNet


def stage_step(model: "GrowNet", batch: ObjectiveBatch) -> Tensor:
    """Fit the newest learner to the Newton step of the loss, with all else fixed.

    With g and h the loss's derivatives at the score of the earlier learners, the learner's output d
    minimises `g * d + h * d**2 / 2`. That is the paper's regression on `-g / h` with the weights h,
    without a division by an h that may vanish.
    """
    chain, newest = model.chain, model.learners_in_use() - 1
    rows = ops.stop_gradient(model.features.rows(batch.x, training=True))
    earlier = chain.infer(rows, newest)
    before = model.member_scores(earlier)
    g = [batch.gradient(score) for score in before]  # one for each member, as are h and d
    h = [batch.curvature(score) if model.second_order else 1.0 for score in before]

    def loss(weights: list[Tensor]) -> tuple[Tensor, Any]:
        flow, state, penalty = chain.train_one(rows, earlier, weights, newest)
        scores = model.member_scores(flow)
        d = [ops.stop_gradient(new) - old for new, old in zip(scores, before, strict=True)]
        slopes = [g[m] + h[m] * d[m] for m in range(model.members)]
        return _loss_with_slopes(model, batch, scores, slopes, penalty), (scores, state)

    grads, (scores, state) = gradients(loss, chain.weights_of(newest))

    is_newest = ops.arange(model.num_stages) == newest
    stacks = chain.trainable_variables
    # The optimizer knows only the stacks of all learners' weights, so give it zeros for the others.
    grads = [ops.where(by_stage(is_newest, s), x, 0) for s, x in zip(stacks, grads, strict=True)]
    _apply(model, grads, stacks, chain.masks(is_newest, train_rates=False))
    _assign(chain.learner_state, state)
    return ops.stop_gradient(sum(scores) / model.members)


def corrective_step(model: "GrowNet", batch: ObjectiveBatch) -> Tensor:
    """Descend the loss itself in all learners so far, in their boost rates and in any stem."""
    chain, learners = model.chain, model.learners_in_use()
    stacks, (stem_variables, stem_state) = chain.trainable_variables, model.features.variables()

    def loss(weights: list[Tensor]) -> tuple[Tensor, Any]:
        chain_weights, stem_weights = weights[: len(stacks)], weights[len(stacks) :]
        rows, new_stem_state, stem_losses = model.features.stateless_rows(batch.x, stem_weights)
        flow, new_state, penalty = chain.train_all(rows, chain_weights, learners)
        scores = model.member_scores(flow)
        slopes = [batch.gradient(ops.stop_gradient(score)) for score in scores]
        penalty = sum((ops.cast(each, "float32") for each in stem_losses), penalty)
        state = new_state + new_stem_state
        return _loss_with_slopes(model, batch, scores, slopes, penalty), (scores, state)

    grads, (scores, state) = gradients(loss, stacks + stem_variables)

    masks = chain.masks(ops.arange(model.num_stages) < learners, train_rates=model.train_rates)
    _apply(model, grads, stacks + stem_variables, masks + [True] * len(stem_variables))
    _assign(chain.learner_state + stem_state, state)
    return ops.stop_gradient(sum(scores) / model.members)


def _loss_with_slopes(
    model: "GrowNet",
    batch: ObjectiveBatch,
    scores: list[Tensor],
    slopes: list[Tensor],
    penalty: Tensor,
) -> Tensor:
    """Return a loss whose derivative by each member's scores is the mean of its `slopes`.

    Objectives state their own derivatives, which for LambdaRank are not those of any loss. Dividing
    by the targets' variance makes one learning rate suit targets of any size.
    """
    terms = zip(scores, slopes, strict=True)
    loss = sum(batch.replica_mean(slope * score / model.score_scale**2) for score, slope in terms)
    return model.optimizer.scale_loss(loss / model.members + penalty / replica_count())


def _apply(
    model: "GrowNet", grads: list[Tensor], variables: list[keras.Variable], masks: list[Tensor]
) -> None:
    """Take an annealed step of the optimizer, in those entries alone where a mask is true.

    A gradient of zero would not hold an entry still under momentum or weight decay, so the step is
    taken in full and then scaled back.
    """
    factor = 1.0
    if model.anneal:
        step, length = model.optimizer.iterations, model.pass_length
        factor = annealing_factor(step, length, model.learners_in_use())
    before = [ops.copy(variable) for variable in variables]
    model.optimizer.apply(grads, variables)
    for variable, old, mask in zip(variables, before, masks, strict=True):
        variable.assign(old + factor * ops.cast(mask, old.dtype) * (variable - old))


def _assign(variables: list[keras.Variable], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
