"""Resizes images by two matrix products, which XLA, ONNX and LiteRT all support."""

from collections.abc import Sequence

from keras import ops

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
