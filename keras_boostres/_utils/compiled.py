"""Calls of a model that is used again and again."""

import contextvars
import weakref
from typing import Any

import keras
import numpy as np

from keras_boostres._utils.eager import in_chunks
from keras_boostres._utils.typing import Tensor

ROWS_AT_ONCE = 1024  # whose activations stay in the processor's cache
_functions = weakref.WeakKeyDictionary[keras.Model, Any]()
_is_serving = contextvars.ContextVar("is_serving", default=False)


def served(model: keras.Model, rows: Tensor) -> Tensor:
    """Predict at most `ROWS_AT_ONCE` rows, in a trace that ends if the model's trees are replaced.

    Layers can then leave out their own loops and checks, which slow every op of a graph.
    """
    token = _is_serving.set(True)
    try:
        return model(rows, training=False)
    finally:
        _is_serving.reset(token)


def is_serving() -> bool:
    return _is_serving.get()


def forget_trace(model: keras.Model) -> None:
    _functions.pop(model, None)


def in_compiled_chunks(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """`in_chunks` of a float32 matrix, through one trace that serves every number of rows."""
    import tensorflow as tf

    if model not in _functions:
        # Another backend's variables, or a strategy's, which lie on several devices.
        if not all(type(weight.value).__name__ == "ResourceVariable" for weight in model.weights):
            return in_chunks(model, x)
        weak: Any = weakref.proxy(model)
        function = tf.function(lambda rows: served(weak, rows), autograph=False)
        _functions[model] = function.get_concrete_function(tf.TensorSpec([None, x.shape[1]]))
    chunks = (
        tf.constant(x[i : i + ROWS_AT_ONCE], "float32") for i in range(0, len(x), ROWS_AT_ONCE)
    )
    return np.concatenate([_functions[model](chunk).numpy() for chunk in chunks])
