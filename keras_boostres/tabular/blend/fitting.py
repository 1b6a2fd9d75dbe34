"""Trains members, weighs them on validation rows, and joins them into one model."""

import dataclasses
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy.special import softmax

from keras_boostres._backend.prediction import in_chunks
from keras_boostres.tabular.blend.calibration import choose_temperature
from keras_boostres.tabular.blend.runs import Trial, for_each, tried
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.weights import Loss, choose_weights
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members import MEMBERS, Member
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task

_SECONDS_FOR_FOLDS = 40
_REFIT_TIME = 1.6  # of trees on all rows, relative to their trial
_NEARLY_ALL = 0.92
_WEIGHT_A_COST = 0.04  # with less weight than this, a member is not worth its time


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
    model = _model_of(task, [member], [member.train(rows, validation, first)])
    if validation is None:
        return Fitted(model)
    if task.objective.num_classes:
        model.temperature.assign(choose_temperature(in_chunks(model, validation.x), validation))
    predictions = in_chunks(model, validation.x)
    if goes_on:
        model.members[0].set_weights(_on_all_rows(member, budget.part(1, 0.15)).get_weights())
    return Fitted(model, validation, predictions)


def fit_blend(
    task: Task,
    validation: Rows | None,
    loss: Loss,
    budget: Budget,
    *,
    has_trees: bool,
    own: Member | None,
) -> Fitted:
    """Try members on held-out rows, then bring those that earn a weight to all rows.

    Args:
        own: A member that was fitted on the training rows before they were split.
    """
    splits = task.splits if validation is None else [(task.rows, validation)]
    splits = splits if budget.seconds_left > _SECONDS_FOR_FOLDS else splits[:1]
    trees = _joining(task, budget, [], are_networks=False) if has_trees else []
    owned = [own] if own else []
    if not splits:
        members = [*trees, *_joining(task, budget, trees, are_networks=True), *owned]
        return Fitted(_model_of(task, members, for_each(members, _on_all_rows, budget)))

    # Trees go first: how long they go on gaining tells the networks how much there is to learn.
    trial = functools.partial(tried, splits)
    trials = for_each(trees, trial, budget.part(_share_for_trees(task, budget), 0.1))
    refit = _REFIT_TIME * sum(each.seconds for each in trials)
    for_networks = budget.less(refit if refit < budget.seconds_left else 0)
    networks = _joining(task, for_networks, trees, are_networks=True)
    trials += for_each(networks, trial, for_networks.part(1 if validation else 0.8, 0.65))
    if validation is not None:  # only an `eval_set` can judge the user's own trees
        trials += for_each(owned, trial, budget.part(1, 0))

    held_out = Rows.joined([rows for _, rows in splits])
    table, temperature, blended = _weigh_trials(task, trials, held_out, loss)
    parts = np.split(table, np.cumsum([each.scores.shape[1] for each in trials])[:-1])
    kept = {each.member: part for each, part in zip(trials, parts, strict=True) if part[:, 0].any()}
    picks = {member: np.flatnonzero(part[:, 0]) for member, part in kept.items()}
    layers = {each.member: each.layer for each in trials}
    if validation is None:
        picks = {member: member.prepare_final_run(part[:, 0]) for member, part in kept.items()}
        layers |= _finished([each for each in trials if each.member in kept], budget)
    layers = {member: member.narrowed(layers[member], picks[member]) for member in kept}
    table = np.concatenate([_picked(part, picks[member]) for member, part in kept.items()])
    if own and validation is None:  # as much as all the others
        layers[own], table = _on_all_rows(own, budget), np.r_[table, [[1, 1]]]

    model = _model_of(task, list(layers), list(layers.values()))
    model.blend_weights.assign(table[:, 0] / table[:, 0].sum())
    model.member_temperatures.assign(table[:, 1])
    model.temperature.assign(temperature)
    return Fitted(model, held_out, blended)


def _share_for_trees(task: Task, budget: Budget) -> float:
    """Of the time. If it is short, more trees gain more than a network or the last rows would."""
    if task.rows.roles is not None:
        return 0.3  # so that they can be grown again, on the rows that a `cv` held out
    return 0.6 if budget.allows(3, task.rows) else 0.85


def _joining(
    task: Task, budget: Budget, earlier: list[Member], *, are_networks: bool
) -> list[Member]:
    """Each has random numbers of its own, so that it does not matter which runs when."""
    members: list[Member] = []
    for kind in (kind for kind in MEMBERS if kind.reads_expansion == are_networks):
        own_task = dataclasses.replace(task, rng=task.rng.spawn(1)[0])
        if member := kind.for_auto(own_task, budget, earlier + members):
            members.append(member)
    return members


def _finished(trials: list[Trial], budget: Budget) -> dict[Member, keras.Layer]:
    """Networks go on from their trials. Trees are grown again, if that pays and there is time."""
    layers = {}
    for each in trials:
        pays = not each.member.goes_on and _has_missed_much(each.member.task)
        if pays and budget.seconds_left > _REFIT_TIME * each.seconds:
            layers[each.member] = _on_all_rows(each.member, budget.part(1, 0.1 / len(trials)))
    networks = [each.member for each in trials if each.member.goes_on]
    if budget.seconds_left > 0:
        finished = for_each(networks, _on_all_rows, budget.part(1, 0.15))
        layers |= zip(networks, finished, strict=True)
    return layers


def _picked(weighting: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """These rows of (blend weight, temperature). Copies share their original's weight."""
    weights, temperatures = weighting[picks].T
    return np.c_[weights / np.bincount(picks)[picks], temperatures]


def _has_missed_much(task: Task) -> bool:
    """Whether trials have. What a user's `cv` holds out may be few rows, but the latest."""
    return task.rows.roles is not None or len(task.splits[-1][0]) < _NEARLY_ALL * len(task.rows)


def _on_all_rows(member: Member, budget: Budget) -> keras.Layer:
    return member.train(member.task.rows, None, budget)


def _model_of(task: Task, members: list[Member], layers: list[keras.Layer]) -> TableModel:
    for member, layer in zip(members, layers, strict=True):
        layer.name = member.name
    return TableModel.for_task(task, layers)


def _weigh_trials(
    task: Task, trials: list[Trial], rows: Rows, loss: Loss
) -> tuple[np.ndarray, float, np.ndarray]:
    """As `_weigh`, with no weight for a predictor that would not be worth its time."""
    scores = np.concatenate([each.scores for each in trials], axis=1)
    counts = [each.scores.shape[1] for each in trials]
    costs = np.repeat(np.divide([each.member.cost for each in trials], counts), counts)
    table, temperature, blended = _weigh(task, scores, rows, loss)
    pays = table[:, 0] > _WEIGHT_A_COST * costs
    if table[~pays, 0].any():
        table[pays], temperature, blended = _weigh(task, scores[:, pays], rows, loss)
        table[~pays, 0] = 0
    return table, temperature, blended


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
