"""Further training of a fitted blend."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._backend.ops import has_strategy, strategy_scope
from keras_boostres.data import query_batches
from keras_boostres.data.datasets import as_batch, padded
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.models.divergence import DivergenceGuard
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.rare_values import FEW_ROWS
from keras_boostres.tabular.rows import Rows

UPDATE_RATE = 5e-4


def learn_from(model: TableModel, rows: Rows, rate: float) -> None:
    """One pass, on the blend's own loss. The optimizer's state stays with the model."""
    with strategy_scope(model):
        if not model.compiled:
            model.compile(_optimizer_for(model, rate))
            model.optimizer.build(model.trainable_variables)  # so that the guard sees its state
        model.optimizer.learning_rate = rate
        batches = _batches(rows, int(model.optimizer.iterations.numpy()))
    guard = DivergenceGuard("Check the targets and weights for outliers.", "pass")
    model.rows_in_last_update = len(rows)
    model.fit(batches, shuffle=False, callbacks=[guard], verbose=0)


@contextlib.contextmanager
def without_traces_of_few_rows(model: TableModel) -> Iterator[None]:
    """Reset Adam for a while, if its last update was of few rows.

    Its moments are averages of gradients, and one row's gradient spells out that row's features.
    """
    variables = []
    if model.compiled and 0 < model.rows_in_last_update <= FEW_ROWS:
        moments = [variable for variable in model.optimizer.variables if variable.ndim]
        variables = [*moments, model.optimizer.iterations]
    values = [np.array(variable.numpy()) for variable in variables]
    try:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(np.zeros_like(value))
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _optimizer_for(model: TableModel, rate: float) -> keras.Optimizer:
    """Keras scales the loss only if the model itself is in float16, and here its members are."""
    adam = keras.optimizers.Adam(rate)
    is_half = any(layer.compute_dtype == "float16" for layer in layers_within(model))
    return keras.optimizers.LossScaleOptimizer(adam) if is_half else adam


def _batches(rows: Rows, seed: int) -> Any:
    """Of a few sizes, whatever the number of rows."""
    if rows.queries is None:
        batches = ArrayPasses(as_batch(rows.x, rows.y, rows.weights), 256, True).dataset(seed)
    else:
        batches = query_batches(
            rows.x, rows.y[:, 0], rows.queries, sample_weight=rows.weights, shuffle=True, seed=seed
        )
    return batches if has_strategy() else padded(batches, None)
