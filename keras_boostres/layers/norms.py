"""Per-example norms."""

import keras
from keras import ops

from keras_boostres._typing import Tensor


def cap_norm(x: Tensor, max_norm: float) -> Tensor:
    """Project each example onto the Euclidean ball of radius `max_norm`."""
    # Squares overflow half precision.
    wide = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    squared = ops.sum(ops.square(wide), axis=tuple(range(1, len(x.shape))), keepdims=True)
    # The maximum comes before the root, whose gradient at zero is infinite.
    return ops.cast(wide * ops.rsqrt(ops.maximum(squared / max_norm**2, 1.0)), x.dtype)
