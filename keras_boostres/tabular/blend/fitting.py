"""Trains members, weighs them on validation rows, and joins them into one model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy.special import softmax

from keras_boostres._utils.eager import in_chunks
from keras_boostres.tabular.blend.calibration import choose_temperature
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.weights import Loss, choose_weights
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members import MEMBERS, Member
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task

_SECONDS_FOR_FOLDS = 120
_WEIGHT_A_COST = 0.03  # with less weight than this, a member is not worth its time


class Fitted(NamedTuple):
    """A model, and what its members predicted for held-out rows before they met them."""

    model: TableModel
    held_out: Rows | None = None
    predictions: Any = None


def fit_alone(member: Member, validation: Rows | None, budget: Budget) -> Fitted:
    """One member. Validation rows stop it, if it can stop, and calibrate a classifier."""
    task, rows = member.task, member.task.rows
    goes_on = member.goes_on and validation is None
    if validation is None and task.splits:
        rows, validation = task.splits[0]
    first = budget.part(0.85, 0.85) if goes_on else budget
    model = TableModel.for_task(task, _train_each([member], rows, validation, first))
    if validation is None:
        return Fitted(model)
    if task.objective.num_classes:
        model.temperature.assign(choose_temperature(in_chunks(model, validation.x), validation))
    predictions = in_chunks(model, validation.x)
    if goes_on:
        model.members[0].set_weights(
            member.train(task.rows, None, budget.part(1, 0.15)).get_weights()
        )
    return Fitted(model, validation, predictions)


def auto_members(task: Task, budget: Budget, *, networks_only: bool) -> list[Member]:
    members: list[Member] = []
    for kind in MEMBERS:
        is_wanted = kind.reads_expansion or not networks_only
        if is_wanted and (member := kind.for_auto(task, budget, members)):
            members.append(member)
    return members


def fit_blend(
    task: Task, members: list[Member], validation: Rows | None, loss: Loss, budget: Budget
) -> Fitted:
    """Try every member on held-out rows, then train those that earn a weight on all rows."""
    splits = task.splits if validation is None else [(task.rows, validation)]
    splits = splits if budget.seconds_left > _SECONDS_FOR_FOLDS else splits[:1]
    if not splits:
        return Fitted(TableModel.for_task(task, _train_each(members, task.rows, None, budget)))

    # Only an `eval_set` can judge a member that has seen the training rows.
    unjudged = [member for member in members if member.has_seen_rows and validation is None]
    members = [member for member in members if member not in unjudged]
    runs, predictions = len(splits) + (validation is None), []
    for index, (rows, held_out) in enumerate(splits):
        # The first run also compiles.
        part = budget.part(min(1.3 / (runs - index), 1), 1 / runs)
        layers = _train_each(members, rows, held_out, part)
        predictions.append(in_chunks(TableModel.for_task(task, layers).member_scores, held_out.x))
    held_out = Rows.joined([rows for _, rows in splits])
    scores = np.concatenate(predictions)
    counts = [m.count_predictors(layer) for m, layer in zip(members, layers, strict=True)]
    table, temperature, blended = _weigh(task, scores, held_out, loss)
    totals = np.add.reduceat(table[:, 0], np.cumsum([0, *counts[:-1]]))
    pays = np.repeat(totals > [_WEIGHT_A_COST * member.cost for member in members], counts)
    if table[~pays, 0].any():
        table[pays], temperature, blended = _weigh(task, scores[:, pays], held_out, loss)
        table[~pays, 0] = 0

    weightings = np.split(table, np.cumsum(counts)[:-1])
    chosen = [index for index, weighting in enumerate(weightings) if weighting[:, 0].any()]
    if validation is None:
        weightings = [members[index].prepare_final_run(weightings[index]) for index in chosen]
        weightings += [np.ones((1, 2)) for _ in unjudged]  # as much as all the others
        members = [members[index] for index in chosen] + unjudged
        layers = _train_each(members, task.rows, None, budget.part(1, 1 / runs))
    else:
        weightings, layers = [weightings[i] for i in chosen], [layers[i] for i in chosen]

    model = TableModel.for_task(task, layers)
    weights, temperatures = np.concatenate(weightings).T
    model.blend_weights.assign(weights / weights.sum())
    model.member_temperatures.assign(temperatures)
    model.temperature.assign(temperature)
    return Fitted(model, held_out, blended)


def _train_each(
    members: Sequence[Member], rows: Rows, validation: Rows | None, budget: Budget
) -> list[keras.Layer]:
    costs = [member.cost for member in members]
    layers = []
    for index, (member, cost) in enumerate(zip(members, costs, strict=True)):
        layers.append(
            member.train(
                rows, validation, budget.part(cost / sum(costs[index:]), cost / sum(costs))
            )
        )
        layers[-1].name = member.name
    return layers


def _weigh(
    task: Task, scores: np.ndarray, rows: Rows, loss: Loss
) -> tuple[np.ndarray, float, np.ndarray]:
    """Each predictor's (blend weight, temperature), and the blend's temperature and predictions."""
    temperatures = np.ones(scores.shape[1])
    if not task.objective.num_classes:
        weights = choose_weights(scores, rows, loss)
        score = keras.ops.convert_to_tensor(np.einsum("rmo,m->ro", scores, weights), "float32")
        return (
            np.c_[weights, temperatures],
            1.0,
            keras.ops.convert_to_numpy(task.objective.link(score)),
        )
    for index, each in enumerate(softmax(scores.astype(float), axis=-1).swapaxes(0, 1)):
        temperatures[index] = choose_temperature(each, rows)
    probabilities = softmax(scores / temperatures[:, None], axis=-1)
    weights = choose_weights(probabilities, rows, loss)
    blended = np.einsum("rmo,m->ro", probabilities, weights)
    temperature = choose_temperature(blended, rows)
    return (
        np.c_[weights, temperatures],
        temperature,
        softmax(np.log(blended + 1e-12) / temperature, 1),
    )
