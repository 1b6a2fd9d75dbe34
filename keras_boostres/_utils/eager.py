"""Calls of a model that is used too briefly for a trace to pay."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def in_chunks(function: Callable[..., Any], x: Any) -> np.ndarray:
    """Apply a layer or model eagerly, to a few thousand rows or a few hundred images at a time."""
    if isinstance(function, keras.Layer):  # augmentation layers train unless they are told not to
        return in_chunks(functools.partial(function.__call__, training=False), x)
    first = keras.tree.flatten(x)[0]
    size = 4096 if first.ndim == 2 else 128

    def output(start: int) -> np.ndarray:
        chunk = keras.tree.map_structure(
            lambda a: keras.ops.convert_to_tensor(a[start : start + size]), x
        )
        return keras.ops.convert_to_numpy(function(chunk))

    return np.concatenate([output(start) for start in range(0, len(first), size)])
