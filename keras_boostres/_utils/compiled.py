"""Calls of a model on so many rows that compiling it pays."""

import weakref
from typing import Any

import keras
import numpy as np

from keras_boostres._utils.eager import in_chunks

_ROWS = 512  # every chunk has as many, so XLA compiles once
_functions = weakref.WeakKeyDictionary[keras.Model, Any]()


def in_compiled_chunks(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """`in_chunks` of a matrix, under XLA, which walks imported trees about ten times as fast."""
    import tensorflow as tf

    # Another backend's variables, or a strategy's, which lie on several devices.
    if not all(type(weight.value).__name__ == "ResourceVariable" for weight in model.weights):
        return in_chunks(model, x)
    if model not in _functions:
        weak = weakref.proxy(model)
        _functions[model] = tf.function(
            lambda rows: weak(rows, training=False), jit_compile=True, autograph=False
        )
    chunks = (np.resize(x[i : i + _ROWS], (_ROWS, x.shape[1])) for i in range(0, len(x), _ROWS))
    return np.concatenate([_functions[model](tf.constant(chunk)) for chunk in chunks])[: len(x)]
