"""Resizes images by two matrix products, which XLA, ONNX and LiteRT all support."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._typing import Tensor

# The weight of a pixel at the distance d from a sample. The cubic filter is that of Keys (1981).
_FILTERS = {
    "bilinear": lambda d: ops.relu(1 - d),
    "bicubic": lambda d: ops.relu(2 - d) ** 2 * (1 - d) / 2 + ops.relu(1 - d) ** 2 * (2 * d - 1),
}


def resized(
    pixels: Tensor, size: Sequence[int], interpolation: str = "bilinear", antialias: bool = True
) -> Tensor:
    """Resize a batch of channels-last images as `tf.image.resize` does."""
    for axis, new in enumerate(size, 1):
        old = ops.shape(pixels)[axis]
        step = ops.cast(old, "float32") / new
        centres = (ops.arange(new, dtype="float32") + 0.5) * step - 0.5
        if not antialias:  # TensorFlow then reads its cubic filter from a table of 1,024 steps.
            centres = ops.round(1024 * centres) / 1024
        distances = ops.abs(ops.cast(ops.arange(old), "float32")[:, None] - centres)
        weights = _FILTERS[interpolation](distances / (ops.maximum(step, 1.0) if antialias else 1))
        weights = ops.cast(weights / ops.sum(weights, axis=0), pixels.dtype)
        pixels = ops.swapaxes(ops.matmul(ops.swapaxes(pixels, axis, 3), weights), axis, 3)
    return pixels


@contextlib.contextmanager
def resizing_by_products(model: keras.Layer) -> Iterator[None]:
    """Trace a model's bicubic or antialiased `Resizing` layers by `resized`.

    LiteRT has neither filter, and KerasHub's presets ask for them.
    """
    with contextlib.ExitStack() as stack:
        for layer in filter(_needs_products, layers_within(model)):
            layer.transform_images = functools.partial(_cropped_and_resized, layer)
            stack.callback(delattr, layer, "transform_images")
        yield


def _needs_products(layer: Any) -> bool:
    return (
        isinstance(layer, keras.layers.Resizing)
        and (layer.interpolation == "bicubic" or layer.antialias)
        and layer.interpolation in _FILTERS
        and layer.data_format == "channels_last"
        and not layer.pad_to_aspect_ratio
    )


def _cropped_and_resized(layer: Any, images: Tensor, **_: Any) -> Tensor:
    if layer.crop_to_aspect_ratio:
        height, width = ops.shape(images)[1:3]
        rows = ops.maximum(ops.minimum(width * layer.height // layer.width, height), 1)
        columns = ops.maximum(ops.minimum(height * layer.width // layer.height, width), 1)
        top = (height - rows) // 2
        left = (width - columns) // 2
        images = images[:, top : top + rows, left : left + columns]
    return resized(images, (layer.height, layer.width), layer.interpolation, layer.antialias)
