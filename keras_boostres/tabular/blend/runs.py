"""Runs members, one after another or side by side, each within its part of a budget."""

import concurrent.futures
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import joblib
import keras
import numpy as np

from keras_boostres._backend.ops import has_strategy
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.members import Member
from keras_boostres.tabular.rows import Rows

Result = TypeVar("Result")


class Trial(NamedTuple):
    """A member's `(rows, predictors, outputs)` held-out scores; its last split's layer and time."""

    member: Member
    scores: np.ndarray
    layer: keras.Layer
    seconds: float


def tried(splits: Sequence[tuple[Rows, Rows]], member: Member, budget: Budget) -> Trial:
    scores = []
    for index, (rows, held_out) in enumerate(splits):
        start = time.monotonic()
        part = budget.part(1 / (len(splits) - index), 1 / len(splits))
        layer = member.train(rows, held_out, part)
        seconds = time.monotonic() - start
        scores.append(
            in_chunks(TableModel.for_task(member.task, [layer]).member_scores, held_out.x)
        )
    return Trial(member, np.concatenate(scores), layer, seconds)


def for_each(
    members: Sequence[Member], run: Callable[[Member, Budget], Result], budget: Budget
) -> list[Result]:
    """Networks run side by side, since their steps are too small to keep several cores busy."""
    costs = np.array([member.cost for member in members])
    shares = costs / costs.sum()
    if len(members) < 2 or not all(m.reads_expansion for m in members) or not _has_spare_cores():
        return [
            run(member, budget.part(costs[index] / costs[index:].sum(), shares[index]))
            for index, member in enumerate(members)
        ]
    shared = dataclasses.replace(budget, cancelled=threading.Event())
    with concurrent.futures.ThreadPoolExecutor(len(members)) as pool:
        try:
            parts = (shared.part(1, share) for share in shares)
            futures = [pool.submit(run, *each) for each in zip(members, parts, strict=True)]
            concurrent.futures.wait(futures, return_when="FIRST_EXCEPTION")
        finally:  # after an error or Ctrl-C, the others stop at their next step
            shared.cancelled.set()
    return [future.result() for future in futures]


def _has_spare_cores() -> bool:
    if keras.backend.backend() != "tensorflow" or has_strategy():
        return False
    import tensorflow as tf

    threads = tf.config.threading
    limits = [
        threads.get_intra_op_parallelism_threads(),
        threads.get_inter_op_parallelism_threads(),
    ]
    names = ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"]
    return 1 not in [joblib.cpu_count(), *limits] and "1" not in map(os.environ.get, names)
