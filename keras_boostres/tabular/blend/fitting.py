"""Trains members, weighs them on validation rows, and joins them into one model."""

from collections.abc import Sequence

import keras
import numpy as np
from scipy.special import softmax

from keras_boostres._utils.eager import in_chunks
from keras_boostres.tabular.blend.calibration import choose_temperature
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.validation import validation_folds
from keras_boostres.tabular.blend.weights import Loss, choose_weights
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members import MEMBERS, Member
from keras_boostres.tabular.task import Rows, Task

_SECONDS_FOR_FOLDS = 120


def fit_alone(member: Member, validation: Rows | None, budget: Budget) -> TableModel:
    """One member. Validation rows stop it, if it can stop, and calibrate a classifier."""
    task = member.task
    rows, is_classifier = task.rows, bool(task.objective.num_classes)
    if validation is None and (is_classifier or member.stops_early):
        for held_out in validation_folds(rows, is_classifier, task.rng, folds=7)[:1]:
            rows, validation = rows[~held_out], rows[held_out]
    model = TableModel.for_task(task, [member.train(rows, validation, budget)])
    if validation is not None and is_classifier:
        model.temperature.assign(choose_temperature(in_chunks(model, validation.x), validation))
    return model


def auto_members(task: Task, budget: Budget, *, networks_only: bool) -> list[Member]:
    members: list[Member] = []
    for kind in MEMBERS:
        is_wanted = kind.reads_expansion or not networks_only
        if is_wanted and (member := kind.for_auto(task, budget, members)):
            members.append(member)
    return members


def fit_blend(
    task: Task, members: list[Member], validation: Rows | None, loss: Loss, budget: Budget
) -> TableModel:
    """Try every member on held-out rows, then train those that earn a weight on all rows."""
    splits = _splits(task, budget) if validation is None else [(task.rows, validation)]
    if not splits:
        return TableModel.for_task(task, _train_each(members, task.rows, None, budget))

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
    table, temperature = _weigh(task, np.concatenate(predictions), held_out, loss)

    counts = [m.count_predictors(layer) for m, layer in zip(members, layers, strict=True)]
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
    return model


def _splits(task: Task, budget: Budget) -> list[tuple[Rows, Rows]]:
    folds = validation_folds(task.rows, bool(task.objective.num_classes), task.rng)
    folds = folds if budget.seconds_left > _SECONDS_FOR_FOLDS else folds[:1]
    return [(task.rows[~held_out], task.rows[held_out]) for held_out in folds]


def _train_each(
    members: Sequence[Member], rows: Rows, validation: Rows | None, budget: Budget
) -> list[keras.Layer]:
    costs = [member.cost for member in members]
    return [
        member.train(rows, validation, budget.part(cost / sum(costs[index:]), cost / sum(costs)))
        for index, (member, cost) in enumerate(zip(members, costs, strict=True))
    ]


def _weigh(task: Task, scores: np.ndarray, rows: Rows, loss: Loss) -> tuple[np.ndarray, float]:
    """Each predictor's (blend weight, temperature), and the temperature of the blend."""
    temperatures = np.ones(scores.shape[1])
    if not task.objective.num_classes:
        return np.c_[choose_weights(scores, rows, loss), temperatures], 1.0
    for index, each in enumerate(softmax(scores.astype(float), axis=-1).swapaxes(0, 1)):
        temperatures[index] = choose_temperature(each, rows)
    probabilities = softmax(scores / temperatures[:, None], axis=-1)
    weights = choose_weights(probabilities, rows, loss)
    blended = np.einsum("rmo,m->ro", probabilities, weights)
    return np.c_[weights, temperatures], choose_temperature(blended, rows)
