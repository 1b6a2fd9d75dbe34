"""Further training of a fitted table: `partial_fit`, and the later rows of a long file."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._backend.ops import has_strategy, strategy_scope
from keras_boostres._backend.snapshot import Snapshot
from keras_boostres.data import query_batches
from keras_boostres.data.datasets import as_batch, padded
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.models.divergence import DivergenceGuard
from keras_boostres.tabular.columns.copies import counts_for_privacy
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import QuantileConfig
from keras_boostres.tabular.fitted.calibration import outcomes_of, were_learnt
from keras_boostres.tabular.fitted.table import FittedTable, Labelled
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.task.monotone import feature_signs, make_monotone
from keras_boostres.trees.frames import as_table

_UPDATE_RATE = 5e-4
_BATCH_SIZE = 256


def update_table(fitted: FittedTable, data: Labelled, config: QuantileConfig) -> FittedTable:
    """Learn from more rows, in one pass.

    The Keras model is trained in place, and is put back as it was if anything fails.
    """
    with _undone_on_failure(fitted.model):
        data = data._replace(x=as_table(data.x))  # it is read several times, and converted once
        fitted = _with_new_categories(fitted, data)
        rows = fitted.reader.read(data)
        rows = rows[rows.weights > 0]
        if fitted.error_distributions is None:
            return learn_rows(fitted, rows)
        return _learn_rows_and_errors(fitted, rows, config)


def learn_rows(fitted: FittedTable, rows: Rows, rate: float = _UPDATE_RATE) -> FittedTable:
    """Train on encoded rows, and let the target encoder learn those that are new.

    The encoder already holds the targets of seen rows, so those are encoded from each other.
    """
    model, target_encoder, seen = fitted.model, fitted.target_encoder, fitted.seen_rows
    model.objective.check_labels(rows.y)
    is_old = fitted.were_seen(rows)
    old, new = rows[is_old], rows[~is_old]
    repeated = len(old) if were_learnt(fitted, old) else 0
    if seen and len(old):
        # The rate falls from pass to pass, or the model would learn the rows by heart.
        slower = rate / (1 + seen.repeated_passes) ** 2 if repeated else rate
        train_one_pass(model, target_encoder.transform_seen(old) if target_encoder else old, slower)
    if len(new):
        train_one_pass(model, fitted.with_target_encoding(new), rate)
    for trees in model.trees if fitted.monotonic else ():
        make_monotone(trees, feature_signs(fitted.encoder, fitted.monotonic, trees.num_features))
    if target_encoder and len(new):
        target_encoder = target_encoder.updated(new)
    seen = seen and seen.after(fitted.encoder, new, repeated)
    return dataclasses.replace(fitted, target_encoder=target_encoder, seen_rows=seen)


def train_one_pass(model: TableModel, rows: Rows, rate: float) -> None:
    """Train every member on the blend's own loss. The optimizer's state stays with the model."""
    _compile(model)
    with strategy_scope(model):
        model.optimizer.learning_rate = rate
        batches = _batches(rows, int(model.optimizer.iterations.numpy()))
    guard = DivergenceGuard("Check the targets and weights for outliers.", "pass")
    model.rows_in_last_update = len(rows)
    model.fit(batches, shuffle=False, callbacks=[guard], verbose=0)


@contextlib.contextmanager
def _undone_on_failure(model: TableModel) -> Iterator[None]:
    """Restore the weights and the optimizer's state after an error or Ctrl-C."""
    _compile(model)
    before = Snapshot([*model.weights, *model.optimizer.variables])
    rows = model.rows_in_last_update
    try:
        yield
    except BaseException:
        before.restore()
        model.rows_in_last_update = rows
        raise


def _with_new_categories(fitted: FittedTable, data: Labelled) -> FittedTable:
    """Give indicators to the new categories of the rows that are neither seen nor weightless."""
    fitted = fitted.with_own_encoder()
    rows = fitted.reader.read(data, warn=False)
    is_new = (rows.weights > 0) & ~fitted.were_seen(rows)
    table = fitted.reader.align(data.x).rows(is_new)
    is_counted = counts_for_privacy(fitted.encoder, rows)[is_new]
    learnt = fitted.encoder.learn_categories(table.frame, is_counted, table.source)
    fitted.model.expansion.add_categories(learnt)
    return fitted


def _learn_rows_and_errors(fitted: FittedTable, rows: Rows, config: QuantileConfig) -> FittedTable:
    """Let the quantiles follow the errors that the model makes before it learns the rows."""
    is_seen = fitted.were_seen(rows)
    unlearnt = fitted.with_target_encoding(rows)
    before = fitted.model_outputs(unlearnt.x)
    outcomes = outcomes_of(fitted, unlearnt, before)
    updated = learn_rows(fitted, rows)
    after = updated.model_outputs(updated.with_target_encoding(rows).x)
    shifts = (after - before) * np.array(fitted.targets.scale.unit)

    distributions = []
    for index, distribution in enumerate(fitted.error_distributions or ()):
        each = outcomes[index]
        distribution = distribution.widened(each.y)
        # The errors of seen rows are too small, unless their targets have changed.
        have_changed = is_seen.any() and distribution.is_too_narrow_for(each.select(is_seen))
        if (is_used := ~is_seen | have_changed).any():
            shift = shifts[is_used, index].mean()
            distribution = distribution.updated(each.select(is_used), shift, config)
        distributions.append(distribution)
    return dataclasses.replace(updated, error_distributions=distributions)


def _compile(model: TableModel) -> None:
    """Give the model an Adam that has all its variables, unless it has an optimizer already."""
    if model.compiled:
        return
    # Keras would scale a float16 loss only if the model itself were in float16.
    is_half = any(layer.compute_dtype == "float16" for layer in layers_within(model))
    with strategy_scope(model):
        adam = keras.optimizers.Adam(_UPDATE_RATE)
        model.compile(keras.optimizers.LossScaleOptimizer(adam) if is_half else adam)
        model.optimizer.build(model.trainable_variables)


def _batches(rows: Rows, seed: int) -> Any:
    """Return shuffled batches of a few sizes, so that any number of rows needs few traces."""
    if rows.queries is None:
        arrays = as_batch(rows.x, rows.y, rows.weights)
        batches = ArrayPasses(arrays, _BATCH_SIZE, True).dataset(seed)
    else:
        batches = query_batches(
            rows.x, rows.y[:, 0], rows.queries, sample_weight=rows.weights, shuffle=True, seed=seed
        )
    return batches if has_strategy() else padded(batches, None)
