"""Runs a `TableModel` through one trace, which serves every number of rows."""

import weakref
from typing import Any

import numpy as np

from keras_boostres._backend import tf
from keras_boostres._backend.ops import are_unchanged, snapshot_of
from keras_boostres._backend.prediction import ROWS_AT_ONCE, in_chunks, served
from keras_boostres._typing import Tensor
from keras_boostres.tabular.fitted.table_model import TableModel

_traces = weakref.WeakKeyDictionary[TableModel, Any]()


def traced_outputs(model: TableModel, x: np.ndarray) -> np.ndarray:
    """Return the model's outputs. It is traced again whenever its trees' splits have changed."""
    if model not in _traces:
        # The trace can read neither another backend's variables nor those of a strategy.
        if not all(type(weight.value).__name__ == "ResourceVariable" for weight in model.weights):
            return in_chunks(model, x)
        _traces[model] = _trace(model, x.shape[1])

    def predict(rows: Tensor) -> Tensor:
        output, is_current = _traces[model](rows)
        if is_current:
            return output
        _traces[model] = _trace(model, x.shape[1])
        return predict(rows)

    return in_chunks(predict, np.asarray(x, "float32"), ROWS_AT_ONCE)


def _trace(model: TableModel, width: int) -> Any:
    """Trace a function that also returns whether the splits, which it holds, are still true."""
    weak: Any = weakref.proxy(model)
    splits = [weight for layer in model.trees for weight in layer.non_trainable_weights]
    snapshot = snapshot_of(splits)

    def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
        return served(weak, rows), are_unchanged(splits, snapshot)

    return tf.function(predict, autograph=False).get_concrete_function(tf.TensorSpec([None, width]))
