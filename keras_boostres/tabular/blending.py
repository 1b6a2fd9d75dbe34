"""Trains members, weighs them on validation rows, and joins them into one model."""

from typing import Any

import keras
import numpy as np
from scipy.special import softmax

from keras_boostres._eager import in_chunks
from keras_boostres.tabular import selection
from keras_boostres.tabular.bank_member import BankMember
from keras_boostres.tabular.boosted_trees import BoostedTreesMember
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.forests import ForestMember
from keras_boostres.tabular.networks import GrowNetMember, Member, ZooMember
from keras_boostres.tabular.table_model import TableModel
from keras_boostres.tabular.task import Rows, Task

# With less time than this left, compiling a member would take most of it.
_SECONDS_FOR_NETWORKS = 20
_SECONDS_FOR_FOLDS = 120


def fit_named(
    task: Task, name: str, options: dict[str, Any], validation: Rows | None, budget: Budget
) -> TableModel:
    """One model of the zoo. Validation rows stop a GrowNet, and calibrate a classifier."""
    member: Member
    member = GrowNetMember(task, options) if name == "grownet" else ZooMember(task, name, options)
    rows = task.rows
    if validation is None and (task.objective.num_classes or name == "grownet"):
        by_class = bool(task.objective.num_classes)
        for held_out in selection.validation_folds(rows, by_class, task.rng, folds=7)[:1]:
            rows, validation = rows[~held_out], rows[held_out]
    model = task.blend_of([member.train(rows, validation, budget)])
    if validation is not None and task.objective.num_classes:
        probabilities = in_chunks(model, validation.x)
        model.temperature.assign(selection.choose_temperature(probabilities, validation))
    return model


def fit_auto(
    task: Task,
    validation: Rows | None,
    loss: selection.Loss,
    budget: Budget,
    *,
    boosted_trees: bool,
    own_trees: keras.Layer | None,
) -> TableModel:
    """Try every member on held-out rows, then train those that earn a share on all rows."""
    members = _members(task, budget, boosted_trees and own_trees is None)
    if validation is not None:
        splits = [(task.rows, validation)]
    else:
        folds = selection.validation_folds(task.rows, bool(task.objective.num_classes), task.rng)
        folds = folds if budget.seconds_left > _SECONDS_FOR_FOLDS else folds[:1]
        splits = [(task.rows[~held_out], task.rows[held_out]) for held_out in folds]
    if not splits:
        layers = _train_each(members, task.rows, None, budget)
        return task.blend_of(layers + ([own_trees] if own_trees else []))

    # The user's trees have seen the training rows, so only an `eval_set` can judge them.
    judged = [own_trees] if own_trees and validation is not None else []
    runs, predictions = len(splits) + (validation is None), []
    for index, (rows, held_out) in enumerate(splits):
        # The first run also compiles.
        part = budget.part(min(1.3 / (runs - index), 1), 1 / runs)
        layers = _train_each(members, rows, held_out, part) + judged
        predictions.append(in_chunks(task.blend_of(layers).member_scores, held_out.x))
    held_out = Rows.joined([rows for _, rows in splits])
    table, temperature = _weigh(task, np.concatenate(predictions), held_out, loss)

    # Each layer's rows of (share, temperature).
    groups = np.split(table, np.cumsum([getattr(layer, "members", 1) for layer in layers])[:-1])
    chosen = [index for index, group in enumerate(groups) if group[:, 0].any()]
    groups, layers = [groups[i] for i in chosen], [layers[i] for i in chosen]
    if validation is None:
        members = [members[index] for index in chosen]
        for index, member in enumerate(members):
            if isinstance(member, BankMember):
                groups[index] = _redealt(groups[index], member.favour(groups[index][:, 0]))
        layers = _train_each(members, task.rows, None, budget.part(1, 1 / runs))
    if own_trees and not judged:
        layers, groups = [*layers, own_trees], [*groups, np.ones((1, 2))]  # half of the blend

    model = task.blend_of(layers)
    shares, temperatures = np.concatenate(groups).T
    model.shares.assign(shares / shares.sum())
    model.member_temperatures.assign(temperatures)
    model.temperature.assign(temperature)
    return model


def _redealt(group: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A bank's rows after each strength has taken its number of places."""
    dealt = np.repeat(group, places, axis=0)
    dealt[:, 0] /= np.repeat(places, places)
    dealt[:, 0] *= group[:, 0].sum() / dealt[:, 0].sum()
    return dealt


def _members(task: Task, budget: Budget, boosted_trees: bool) -> list[Member]:
    members: list[Member] = []
    if boosted_trees and BoostedTreesMember.suits(task):
        members.append(BoostedTreesMember(task))
        if ForestMember.suits(task) and budget.seconds_left > _SECONDS_FOR_NETWORKS:
            members.append(ForestMember(task))
    if budget.seconds_left > _SECONDS_FOR_NETWORKS or not members:
        members.append(BankMember(task))
    if budget.seconds_left > 2 * _SECONDS_FOR_NETWORKS:
        stages = 10 if len(task.rows) > 3000 else 4
        members.append(GrowNetMember(task, {"num_stages": stages, "hidden_units": 64}))
    return members


def _train_each(
    members: list[Member], rows: Rows, validation: Rows | None, budget: Budget
) -> list[keras.Layer]:
    costs = [member.cost for member in members]
    return [
        member.train(rows, validation, budget.part(cost / sum(costs[index:]), cost / sum(costs)))
        for index, (member, cost) in enumerate(zip(members, costs, strict=True))
    ]


def _weigh(
    task: Task, scores: np.ndarray, rows: Rows, loss: selection.Loss
) -> tuple[np.ndarray, float]:
    """Each member's (share, temperature), and the temperature of the blend."""
    temperatures = np.ones(scores.shape[1])
    if not task.objective.num_classes:
        return np.c_[selection.choose_shares(scores, rows, loss), temperatures], 1.0
    for member, each in enumerate(softmax(scores.astype(float), axis=-1).swapaxes(0, 1)):
        temperatures[member] = selection.choose_temperature(each, rows)
    probabilities = softmax(scores / temperatures[:, None], axis=-1)
    shares = selection.choose_shares(probabilities, rows, loss)
    blended = np.einsum("rmo,m->ro", probabilities, shares)
    return np.c_[shares, temperatures], selection.choose_temperature(blended, rows)
