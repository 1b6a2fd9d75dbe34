"""Validates members, weighs them on the held-out rows, and joins the kept ones into one model."""

import concurrent.futures
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import joblib
import keras
import numpy as np
import threadpoolctl

from keras_boostres._backend import tf
from keras_boostres._backend.ops import has_strategy
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import AutoConfig, BlendConfig
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.members import InitModel, Loss, Member, Trained, ValidationRun
from keras_boostres.tabular.task.budget import REFIT_TIME, Budget
from keras_boostres.tabular.task.task import Task
from keras_boostres.tabular.training.blend_weights import weigh
from keras_boostres.tabular.training.plan import TableShape, first_booster, make_plan

Result = TypeVar("Result")
Runs = list[tuple[Member, ValidationRun]]


class Blend(NamedTuple):
    """A model, and what its members predicted for the held-out rows before they learnt them.

    Attributes:
        held_out: The rows that the folds held out, fold after fold.
        predictions: The blend's for those rows, in the model's units.
        held_out_share: The share of the training rows that a fold did without.
    """

    model: TableModel
    held_out: Rows
    predictions: np.ndarray
    held_out_share: float


def validate_auto(
    task: Task, config: AutoConfig, shape: TableShape, networks: list[Member], budget: Budget
) -> Runs:
    """Validate the first booster, make the plan from its result, and validate what that lists.

    Args:
        networks: Further members, which join if there is time to set up networks twice.
    """
    runs: Runs = []
    rounds_used = None
    if booster := first_booster(config, shape):
        start, share = time.monotonic(), _first_boosters_share(task, budget)
        runs.append(
            (booster, booster.validate(_with_own_generator(task), budget.part(share, 0.15)))
        )
        rounds_used = runs[0][1].boosting_rounds_used
        refit = REFIT_TIME * (time.monotonic() - start) / len(task.folds)
        if task.has_unused_rows and refit < budget.seconds_left:
            budget = budget.less(refit)
    plan = make_plan(config, shape, rounds_used, budget.has_time_for_networks(shape.rows))
    if budget.has_time_for_networks(shape.rows, times=2):
        plan += networks
    if runs and budget.seconds_left <= 0:
        return runs
    return runs + validate_members(task, plan, budget)


def validate_members(task: Task, members: Sequence[Member], budget: Budget) -> Runs:
    """Validate members, keeping some of the time for the rows that their folds hold out."""
    # Each has random numbers of its own, so that it does not matter which runs when.
    jobs = [
        (member, functools.partial(member.validate, _with_own_generator(task)))
        for member in members
    ]
    runs = _run(jobs, budget.part(0.75 if task.has_unused_rows else 1, 0.55))
    return list(zip(members, runs, strict=True))


def fit_blend(
    task: Task,
    runs: Runs,
    loss: Loss,
    config: BlendConfig,
    budget: Budget,
    unvalidated: InitModel | None = None,
) -> Blend:
    """Weigh the validated predictors, and finish the members that earn any weight.

    Args:
        unvalidated: Trees that have seen the held-out rows. They get half of the blend.
    """
    scores = np.concatenate([run.scores for _, run in runs], axis=1)
    held_out = Rows.joined([fold.held_out for fold in task.folds])
    weighting = weigh(task.objective, scores, _without_unmet_classes(task, held_out), loss, config)

    # The predictors are numbered member after member. `first` is the number of a member's first.
    jobs, firsts, first = [], [], 0
    for member, run in runs:
        if (own := weighting.weights[first : first + run.scores.shape[1]]).any():
            jobs.append((member, functools.partial(run.finish, own)))
            firsts.append(first)
        first += run.scores.shape[1]
    finished: list[Trained] = _run(jobs, budget.part(1, 0.3))

    layers: list[keras.Layer] = []
    predictors: list[int] = []
    for (member, _), trained, first in zip(jobs, finished, firsts, strict=True):
        for number, layer in enumerate(trained.layers):
            layer.name = f"{member.name}_{number + 1}" if len(trained.layers) > 1 else member.name
        layers += trained.layers
        predictors += [first + predictor for predictor in trained.predictors]
    weights = weighting.weights[predictors] / np.bincount(predictors)[predictors]
    temperatures = weighting.temperatures[predictors]
    if unvalidated:
        unvalidated.layer.name = unvalidated.name
        layers.append(unvalidated.layer)
        weights, temperatures = np.r_[weights, 1] / 2, np.r_[temperatures, 1]

    model = TableModel.for_task(task, layers)
    model.blend_weights.assign(weights)
    model.member_temperatures.assign(temperatures)
    model.temperature.assign(weighting.temperature)
    held_out_share = 1 - len(task.folds[0].train) / len(task.rows)
    return Blend(model, held_out, weighting.predictions.astype(float), held_out_share)


def _without_unmet_classes(task: Task, held_out: Rows) -> Rows:
    """Take the weight from each held-out row of a class that its fold did not train on.

    No member could have predicted it, so it would only flatten the final model's probabilities.
    """
    if not task.objective.num_classes:
        return held_out
    is_met = np.concatenate([np.isin(fold.held_out.y[:, 0], fold.train.y) for fold in task.folds])
    weights = held_out.weights * is_met
    return dataclasses.replace(held_out, weights=weights) if is_met.any() else held_out


def _with_own_generator(task: Task) -> Task:
    """Return the task with a generator whose numbers no other member can take."""
    return dataclasses.replace(task, rng=task.rng.spawn(1)[0])


def _first_boosters_share(task: Task, budget: Budget) -> float:
    """Return the first booster's share of the time. In a short limit, more trees gain the most."""
    if task.rows.roles is not None:
        return 0.3  # so that it can be grown again on what a `cv` held out, often the latest rows
    return 0.5 if budget.has_time_for_networks(len(task.rows), times=3) else 0.85


def _run(jobs: Sequence[tuple[Member, Callable[[Budget], Result]]], budget: Budget) -> list[Result]:
    """Run each member's job. With cores to spare, trees grow on a thread beside the networks.

    A network's steps are too small to keep several cores busy.
    """
    results: dict[int, Result] = {}
    trees = [index for index, (member, _) in enumerate(jobs) if not member.is_network]
    networks = [index for index in range(len(jobs)) if index not in trees]
    budget = dataclasses.replace(budget, cancelled=threading.Event())

    def run_in_turn(indices: list[int], of_time: float, of_progress: float) -> None:
        parts = budget.part(of_time, of_progress).split(len(indices))
        results.update({index: jobs[index][1](next(parts)) for index in indices})

    def run_trees_on(threads: int) -> None:
        with budget.cancelled_on_error(), threadpoolctl.threadpool_limits(threads, "openmp"):
            run_in_turn(trees, 1, 0.3)

    if trees and networks and (cores := _usable_cores()) > 1:
        with concurrent.futures.ThreadPoolExecutor(1) as pool, budget.cancelled_on_error():
            growing = pool.submit(run_trees_on, cores // 2)
            run_in_turn(networks, 1, 0.7)  # Keras keeps its dtype policy on the calling thread
            growing.result()
    else:
        run_in_turn(trees, 0.7 if networks else 1, 0.3 if networks else 1)
        run_in_turn(networks, 1, 0.7 if trees else 1)
    return [results[index] for index in range(len(jobs))]


def _usable_cores() -> int:
    """Return the machine's cores, or fewer if the user has limited OpenMP or TensorFlow."""
    if has_strategy():  # its scope belongs to one thread
        return 1
    limits = [joblib.cpu_count(), tf.config.threading.get_intra_op_parallelism_threads()]
    openmp = threadpoolctl.ThreadpoolController().select(user_api="openmp")
    limits += [pool["num_threads"] for pool in openmp.info()]
    limits.append(int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0))
    return min(limit for limit in limits if limit > 0)
