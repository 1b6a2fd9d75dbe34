"""Other ways to compute some of Keras's layers, where LiteRT lacks their ops or runs them slowly.

A form takes the place of a layer's `call` while it is traced, so it also reaches the layers inside
other layers. It computes the same function, up to rounding.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._backend.ops import portable_ops
from keras_boostres._typing import Tensor
from keras_boostres.layers.image_input import ImageInput
from keras_boostres.layers.resizing import resized


@contextlib.contextmanager
def in_litert_forms(model: keras.Layer) -> Iterator[None]:
    """Declare that the model is being traced for LiteRT, and give its layers their forms."""
    with contextlib.ExitStack() as stack, portable_ops():
        for layer in layers_within(model):
            # A subclass may compute anything, and so may a layer that was given another `call`.
            if (form := _FORMS.get(type(layer))) and "call" not in layer.__dict__:
                layer.__dict__["call"] = functools.partial(form, layer, layer.call)
                stack.callback(layer.__dict__.pop, "call")
        yield


def _dense(layer: Any, own_call: Any, inputs: Tensor, **kwargs: Any) -> Tensor:
    """On a sequence of free length, the converter would not merge the bias into the product."""
    if len(inputs.shape) != 3 or inputs.shape[1] is not None:
        return own_call(inputs, **kwargs)
    outputs = own_call(ops.reshape(inputs, (-1, inputs.shape[-1])), **kwargs)
    return ops.reshape(outputs, (ops.shape(inputs)[0], -1, outputs.shape[-1]))


def _layer_norm(layer: Any, own_call: Any, inputs: Tensor) -> Tensor:
    """Keras's own form passes over the features twice as often."""
    rank = len(inputs.shape)
    is_over_channels = [axis % rank for axis in keras.tree.flatten(layer.axis)] == [rank - 1]
    if not (is_over_channels and layer.scale and layer.center) or layer.rms_scaling:
        return own_call(inputs)
    centred = inputs - ops.mean(inputs, axis=-1, keepdims=True)
    variance = ops.mean(ops.square(centred), axis=-1, keepdims=True)
    return centred * ops.rsqrt(variance + layer.epsilon) * layer.gamma + layer.beta


def _softmax(layer: Any, own_call: Any, inputs: Tensor, mask: Tensor = None) -> Tensor:
    """LiteRT applies attention's mask far sooner by arithmetic than by selecting."""
    if mask is None or mask.dtype != "bool" or inputs.dtype != "float32":
        return own_call(inputs, mask)
    is_kept = ops.cast(mask, inputs.dtype)
    return is_kept * own_call(inputs - 1e9 * (1 - is_kept))


def _scaling(layer: Any, own_call: Any, inputs: Tensor) -> Tensor:
    """LiteRT scales a whole line of pixels far sooner than it does three colours at a time."""
    resizes = isinstance(layer, ImageInput) and layer.record.size
    if (black := _black_line(inputs)) is None or resizes:
        return own_call(inputs)
    offsets = own_call(black)
    far = 2.0**24  # No offset then costs a factor any of its digits.
    return inputs * ((own_call(black + far) - offsets) / far) + offsets


def _normalization(layer: Any, own_call: Any, inputs: Tensor) -> Tensor:
    """This too takes a line at a time. It subtracts first, since a variance may be 0."""
    if (black := _black_line(inputs)) is None or layer.invert:
        return own_call(inputs)
    deviation = ops.maximum(ops.sqrt(layer.variance), keras.config.epsilon())
    return (inputs - (black + layer.mean)) * (black + 1 / deviation)


def _black_line(images: Tensor) -> Tensor | None:
    """Return one line of zeros for float32 images of a known width, and otherwise None."""
    has_lines = len(images.shape) == 4 and None not in images.shape[2:]
    return ops.zeros((1, 1, *images.shape[2:])) if has_lines and images.dtype == "float32" else None


def _resizing(layer: Any, own_call: Any, data: Any, **kwargs: Any) -> Any:
    """LiteRT has no bicubic or antialiased filter, which KerasHub's presets ask for."""
    is_lacking = layer.interpolation == "bicubic" or (
        layer.interpolation == "bilinear" and layer.antialias
    )
    is_batch = len(getattr(data, "shape", ())) == 4 and layer.data_format == "channels_last"
    if not (is_lacking and is_batch) or layer.pad_to_aspect_ratio:
        return own_call(data, **kwargs)
    if layer.crop_to_aspect_ratio:
        height, width = ops.shape(data)[1:3]
        rows = ops.maximum(ops.minimum(width * layer.height // layer.width, height), 1)
        columns = ops.maximum(ops.minimum(height * layer.width // layer.height, width), 1)
        top = (height - rows) // 2
        left = (width - columns) // 2
        data = data[:, top : top + rows, left : left + columns]
    pixels = ops.cast(data, layer.compute_dtype)
    return resized(pixels, (layer.height, layer.width), layer.interpolation, layer.antialias)


_FORMS: dict[type, Any] = {
    ImageInput: _scaling,
    keras.layers.Dense: _dense,
    keras.layers.LayerNormalization: _layer_norm,
    keras.layers.Normalization: _normalization,
    keras.layers.Rescaling: _scaling,
    keras.layers.Resizing: _resizing,
    keras.layers.Softmax: _softmax,
}
