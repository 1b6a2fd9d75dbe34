"""Calls of a model that is used too briefly for a trace to pay."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def in_chunks(function: Callable[..., Any], x: np.ndarray) -> np.ndarray:
    """Apply a layer or model eagerly, to a few thousand rows or a few hundred images at a time."""
    if isinstance(function, keras.Layer):  # augmentation layers train unless they are told not to
        function = functools.partial(function, training=False)
    size = 4096 if x.ndim == 2 else 128
    chunks = (keras.ops.convert_to_tensor(x[i : i + size]) for i in range(0, len(x), size))
    return np.concatenate([keras.ops.convert_to_numpy(function(chunk)) for chunk in chunks])
