"""Further training of a fitted blend."""

from typing import Any

import keras

from keras_boostres._utils.backend import has_strategy, strategy_scope
from keras_boostres._utils.divergence import DivergenceGuard
from keras_boostres.data import query_batches
from keras_boostres.data.datasets import as_batch
from keras_boostres.data.padding import padded
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.rows import Rows

UPDATE_RATE = 5e-4


def learn_from(model: TableModel, rows: Rows, rate: float) -> None:
    """One pass, on the blend's own loss. The optimizer's state stays with the model."""
    with strategy_scope(model):
        if not model.compiled:
            model.compile(keras.optimizers.Adam(rate))
            model.optimizer.build(model.trainable_variables)  # so that the guard sees its state
        model.optimizer.learning_rate = rate
        batches = _batches(rows, int(model.optimizer.iterations.numpy()))
    guard = DivergenceGuard("Check the targets and weights for outliers.", "pass")
    model.fit(batches, shuffle=False, callbacks=[guard], verbose=0)


def _batches(rows: Rows, seed: int) -> Any:
    """Of a few sizes, whatever the number of rows."""
    if rows.queries is None:
        batches = ArrayPasses(as_batch(rows.x, rows.y, rows.weights), 256, True).batches(seed)
    else:
        batches = query_batches(
            rows.x, rows.y[:, 0], rows.queries, sample_weight=rows.weights, shuffle=True, seed=seed
        )
    return batches if has_strategy() else padded(batches, None)
