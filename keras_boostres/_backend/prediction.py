"""Predicts a few rows at a time, eagerly or inside a graph."""

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_boostres._backend import tf
from keras_boostres._backend.ops import runs_on_tensorflow_kernels
from keras_boostres._typing import Tensor

ROWS_AT_ONCE = 1024  # whose activations stay in the processor's cache
_is_serving = contextvars.ContextVar("is_serving", default=False)


def in_chunks(function: Callable[..., Any], x: Any, size: int | None = None) -> Any:
    """Apply a function, layer or model to `size` rows at a time, and join the results.

    Arrays give an array, and nothing is traced. A tensor of a TensorFlow graph gives a tensor, from
    a loop in that graph. By default a chunk is a few thousand rows, or about a hundred images.
    """
    if isinstance(function, keras.Layer):  # augmentation layers train unless they are told not to
        return in_chunks(functools.partial(function.__call__, training=False), x, size)
    first = keras.tree.flatten(x)[0]
    size = size or (4096 if len(first.shape) == 2 else 128)
    if _is_traced(first):
        return _loop_in_graph(function, x, size)

    def output(start: int) -> np.ndarray:
        chunk = keras.tree.map_structure(
            lambda a: keras.ops.convert_to_tensor(a[start : start + size]), x
        )
        return keras.ops.convert_to_numpy(never_alone(function, chunk))

    return np.concatenate([output(start) for start in range(0, max(len(first), 1), size)])


def _loop_in_graph(function: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    if not runs_on_tensorflow_kernels() or (rows.shape[0] or size + 1) <= size:
        return function(rows)
    traced = tf.function(function, autograph=False).get_concrete_function(
        tf.TensorSpec([None, *rows.shape[1:]], rows.dtype)
    )
    count = tf.maximum(-(-tf.shape(rows)[0] // size), 1)
    output = traced.structured_outputs
    chunks = tf.while_loop(
        lambda i, _: i < count,
        lambda i, chunks: (i + 1, chunks.write(i, traced(rows[i * size : (i + 1) * size]))),
        (0, tf.TensorArray(output.dtype, count, infer_shape=False, element_shape=output.shape)),
        parallel_iterations=1,
    )[1]
    return tf.ensure_shape(chunks.concat(), [rows.shape[0], *output.shape[1:]])


def is_slow_alone(inputs: Any) -> bool:
    """Return whether one row of these tensors, arrays or specs may take far longer than two.

    For a batch of exactly one image, TensorFlow hands oneDNN a kernel that is a variable in a
    layout that only its AVX-512 code can read. Other processors then take hundreds of times as
    long. A graph cannot know whether the server that runs it has turned oneDNN on.
    """
    images = [each for each in keras.tree.flatten(inputs) if len(each.shape) >= 4]
    if not images or keras.backend.backend() != "tensorflow":
        return False
    return _is_traced(images[0]) or os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"


def never_alone(function: Callable[[Any], Any], x: Any) -> Any:
    """Return `function(x)`, but give it a lone row twice if that `is_slow_alone`."""
    first = keras.tree.flatten(x)[0]
    if first.shape[0] not in (1, None) or not is_slow_alone(x):
        return function(x)
    count = tf.shape(first)[0]
    copies = tf.where(count == 1, 2, 1)

    def repeated(rows: Tensor) -> Tensor:
        tiled = tf.tile(rows, [copies] + [1] * (len(rows.shape) - 1))
        return tf.ensure_shape(tiled, [None, *rows.shape[1:]])

    outputs = function(keras.tree.map_structure(repeated, x))
    return keras.tree.map_structure(lambda y: y[:count], outputs)


def _is_traced(x: Any) -> bool:
    return keras.backend.backend() == "tensorflow" and tf.is_symbolic_tensor(x)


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
