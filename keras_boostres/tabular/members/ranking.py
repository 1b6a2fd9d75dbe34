"""The ranker's member."""

from typing import Any

import keras
import numpy as np

from keras_boostres import metrics, zoo
from keras_boostres._conversion.copies import copied
from keras_boostres.data import query_batches
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task


def ranking_grownet(
    task: Task,
    rows: Rows,
    validation: Rows | None,
    options: dict[str, Any],
    ndcg_at: int,
    budget: Budget,
) -> keras.Layer:
    """The paper's many narrow learners, which rank better than `GrowNetMember`'s few wide ones."""
    options = {"scale_inputs": False, **options}
    rate, decay = options.pop("learning_rate", 2e-3), options.pop("weight_decay", 0.1)
    model = zoo.grownet(task.expansion.width, task.objective, **options)
    optimizer, ndcg = (
        keras.optimizers.AdamW(rate, decay, beta_2=0.95),
        metrics.NDCG(ndcg_at, name="ndcg"),
    )
    model.compile(optimizer, metrics=[ndcg], **task.compile_options(xla=False))

    def lists(part: Rows, *, shuffle: bool) -> Any:
        x, y, weights = task.expanded(part)
        seed, queries = int(task.rng.integers(2**31)), np.asarray(part.queries)
        return query_batches(x, y[:, 0], queries, sample_weight=weights, shuffle=shuffle, seed=seed)

    batches, rounds = lists(rows, shuffle=True), model.num_stages
    if task.max_steps:
        rounds = int(np.clip(task.max_steps // (2 * len(batches)), 1, rounds))
    callbacks: list[keras.callbacks.Callback] = [Pacer(budget, 2 * rounds * len(batches))]
    if validation is not None:
        callbacks.append(
            keras.callbacks.EarlyStopping(
                "val_ndcg", patience=max(2, rounds // 5), mode="max", restore_best_weights=True
            )
        )
    held_out = validation and lists(validation, shuffle=False)
    model.fit(batches, epochs=rounds, validation_data=held_out, callbacks=callbacks, verbose=0)
    return copied(model)
