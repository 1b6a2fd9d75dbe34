"""Predicts a few rows at a time: eagerly, or through a trace for a model that is used often."""

import contextvars
import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_boostres._backend import tf
from keras_boostres._backend.ops import are_unchanged, snapshot_of
from keras_boostres._typing import Tensor

ROWS_AT_ONCE = 1024  # whose activations stay in the processor's cache
_functions = weakref.WeakKeyDictionary[keras.Model, Any]()
_is_serving = contextvars.ContextVar("is_serving", default=False)


def in_chunks(function: Callable[..., Any], x: Any, size: int | None = None) -> np.ndarray:
    """Apply a function, layer or model to arrays, `size` rows at a time, and join the results.

    Nothing is traced, which suits a model that is used only briefly. By default a chunk is a few
    thousand rows of a table, or about a hundred images.
    """
    if isinstance(function, keras.Layer):  # augmentation layers train unless they are told not to
        return in_chunks(functools.partial(function.__call__, training=False), x, size)
    first = keras.tree.flatten(x)[0]
    size = size or (4096 if first.ndim == 2 else 128)

    def output(start: int) -> np.ndarray:
        chunk = keras.tree.map_structure(
            lambda a: keras.ops.convert_to_tensor(a[start : start + size]), x
        )
        return keras.ops.convert_to_numpy(function(chunk))

    return np.concatenate([output(start) for start in range(0, len(first), size)])


def served(model: keras.Model, rows: Tensor) -> Tensor:
    """Predict at most `ROWS_AT_ONCE` rows, for a caller that traces anew if the trees change.

    Layers can then leave out their own loops and checks, which slow every op of a graph.
    """
    token = _is_serving.set(True)
    try:
        return model(rows, training=False)
    finally:
        _is_serving.reset(token)


def is_serving() -> bool:
    """Return whether the running code was called by `served`."""
    return _is_serving.get()


def in_compiled_chunks(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """Do what `in_chunks` does to a matrix, through one trace that serves every number of rows.

    The model is traced again whenever the weights in its `tree_structure` have changed.
    """
    if model not in _functions:
        # The trace can read neither another backend's variables nor those of a strategy.
        if not all(type(weight.value).__name__ == "ResourceVariable" for weight in model.weights):
            return in_chunks(model, x)
        _functions[model] = _traced(model, x.shape[1])

    def predict(rows: Tensor) -> Tensor:
        output, is_current = _functions[model](rows)
        if is_current:
            return output
        _functions[model] = _traced(model, x.shape[1])
        return predict(rows)

    return in_chunks(predict, np.asarray(x, "float32"), ROWS_AT_ONCE)


def _traced(model: keras.Model, width: int) -> Any:
    """Trace a function that also returns whether the trees are still those of the trace."""
    weak: Any = weakref.proxy(model)
    snapshot = snapshot_of(model.tree_structure)

    def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
        return served(weak, rows), are_unchanged(weak.tree_structure, snapshot)

    return tf.function(predict, autograph=False).get_concrete_function(tf.TensorSpec([None, width]))
