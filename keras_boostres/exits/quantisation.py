"""Chooses what LiteRT computes in int8, and how the weights are rounded.

The recipe is dynamic: weights are stored in int8, and a layer's input is rounded by its own range,
so nothing is learnt from rows.
"""

import contextlib
import dataclasses
import functools
import io
from typing import Any

import keras
import numpy as np

from keras_boostres._backend import require, tf
from keras_boostres._backend.keras_internals import Call, layers_within
from keras_boostres.exits.cascade import Cascade
from keras_boostres.exits.layers import Exit
from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.folding import InferenceConvolution
from keras_boostres.graphs.replay import symbolic_tensors

_FLOAT32 = "kept_in_float32"
# LiteRT's other int8 operations, such as a depthwise convolution, are slower than in float32.
_QUANTISED_OPERATIONS = ("FULLY_CONNECTED", "CONV_2D", "BATCH_MATMUL")
# Its int8 convolution reads eight channels at once, so float32 is quicker on an image's colours.
_MOST_COLOURS = 4
_ROUNDED_LAYERS = (keras.layers.Conv1D, keras.layers.Conv2D)


def require_int8() -> None:
    """Raise an error that says what is missing, unless a model can be quantised here."""
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError('precision="int8" needs KERAS_BACKEND=tensorflow to convert the model.')
    for module in ("ai_edge_litert", "ai_edge_quantizer"):
        require(module, f"int8 needs {module.replace('_', '-')}", "'keras-boostres[litert]'")


def quantised(content: bytes) -> bytes:
    """Return a LiteRT file with its matrix products and convolutions in int8."""
    require_int8()
    from ai_edge_quantizer import qtyping, quantizer

    recipe = quantizer.Quantizer(bytearray(content))
    for name in _QUANTISED_OPERATIONS:
        recipe.add_dynamic_config(f"^(?!.*{_FLOAT32})", qtyping.TFLOperationName(name), num_bits=8)
    with contextlib.redirect_stderr(io.StringIO()):  # One of its progress bars has no switch.
        return bytes(recipe.quantize(enable_progress_report=False).quantized_model)


def unquantised(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function so that `quantised` leaves alone the operations that it makes."""
    with tf.name_scope(_FLOAT32):
        return function(*args, **kwargs)


def for_int8(cascade: Cascade) -> Cascade:
    """Return the same stages with rounded kernels, and with their stem and exits in float32."""
    return Cascade(
        [dataclasses.replace(s, calls=list(map(_for_int8, s.calls))) for s in cascade.stages]
    )


def _for_int8(call: Call) -> Call:
    layer = call.operation
    shapes = [x.shape for x in symbolic_tensors(call.arguments)]
    reads_colours = any(len(s) == 4 and 0 < (s[-1] or 0) <= _MOST_COLOURS for s in shapes)
    if isinstance(layer, Exit) or (reads_colours and _count_products(layer) <= 1):
        return call._replace(operation=functools.partial(unquantised, layer))
    is_folded = isinstance(layer, InferenceConvolution) and layer.as_constants
    if is_folded and type(layer.layer) in _ROUNDED_LAYERS:
        rounded = copied(layer.layer)  # Its first weight is the kernel.
        rounded.weights[0].assign(on_the_int8_grid(layer.constants[0]))
        return call._replace(operation=rounded)
    return call


def _count_products(operation: Any) -> int:
    """Count the layers with a kernel. A stem has one, beside any table of positions."""
    parts = layers_within(operation) if isinstance(operation, keras.Layer) else []
    return sum(hasattr(part, "kernel") for part in parts)


def on_the_int8_grid(kernel: np.ndarray) -> np.ndarray:
    """Round a convolution's kernel so that its errors cancel, before the quantiser rounds it.

    Neighbouring pixels are alike, and channels share a positive mean, so the sums of the errors
    matter more than their sizes (Guo and others, "SQuant", 2022).
    """
    step = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(axis=0) / 127 + 1e-30
    taps = (kernel / step).reshape(-1, *kernel.shape[-2:])
    channels = _rounded_to(np.round(taps.sum(axis=(0, 1))), taps.sum(axis=0))
    return _rounded_to(channels, taps).clip(-127, 127).reshape(kernel.shape) * step


def _rounded_to(totals: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Round so that the first axis adds up to `totals`, by turning the values nearest to a half."""
    rounded = np.round(values)
    missing = totals - rounded.sum(axis=0)
    ranks = np.argsort(np.argsort((rounded - values) * np.sign(missing), axis=0), axis=0)
    return rounded + np.sign(missing) * (ranks < np.abs(missing))
