"""Calls of a model that is used again and again."""

import weakref
from typing import Any

import keras
import numpy as np

from keras_boostres._utils.eager import in_chunks

ROWS_AT_ONCE = 1024  # whose activations stay in the processor's cache
_functions = weakref.WeakKeyDictionary[keras.Model, Any]()


def in_compiled_chunks(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """`in_chunks` of a float32 matrix, through one trace that serves every number of rows."""
    import tensorflow as tf

    if model not in _functions:
        # Another backend's variables, or a strategy's, which lie on several devices.
        if not all(type(weight.value).__name__ == "ResourceVariable" for weight in model.weights):
            return in_chunks(model, x)
        weak = weakref.proxy(model)
        function = tf.function(lambda rows: weak(rows, training=False), autograph=False)
        _functions[model] = function.get_concrete_function(tf.TensorSpec([None, x.shape[1]]))
    chunks = (
        tf.constant(x[i : i + ROWS_AT_ONCE], "float32") for i in range(0, len(x), ROWS_AT_ONCE)
    )
    return np.concatenate([_functions[model](chunk).numpy() for chunk in chunks])
