"""Pooling over the positions of a sequence or a feature map, which leaves padding out."""

from keras import ops

from keras_boostres._utils.typing import Tensor


def masked_mean(features: Tensor, mask: Tensor = None) -> Tensor:
    """Reduce `(batch, ..., channels)` to `(batch, channels)`. A row of padding alone gives 0."""
    positions = tuple(range(1, len(features.shape) - 1))
    if not positions:
        return features
    if mask is None:
        return ops.mean(features, axis=positions)
    is_real = _for_each_channel(mask, features)
    counts = ops.sum(
        ops.cast(is_real, features.dtype) * ops.ones_like(features[..., :1]), positions
    )
    return ops.sum(ops.where(is_real, features, 0), positions) / ops.maximum(counts, 1)


def _for_each_channel(mask: Tensor, features: Tensor) -> Tensor:
    is_real = ops.cast(mask, "bool")
    while len(is_real.shape) < len(features.shape):
        is_real = ops.expand_dims(is_real, -1)
    return is_real
