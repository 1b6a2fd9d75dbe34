"""Pooling over the positions of a sequence or a feature map, which leaves padding out."""

from keras import ops

from keras_boostres._typing import Tensor


def masked_mean(features: Tensor, mask: Tensor = None) -> Tensor:
    """Reduce `(batch, ..., channels)` to `(batch, channels)`. A row of padding alone gives 0."""
    positions = tuple(range(1, len(features.shape) - 1))
    if not positions:
        return features
    if mask is None:
        return ops.mean(features, axis=positions)
    is_real = ops.cast(mask, "bool")
    while len(is_real.shape) < len(features.shape):
        is_real = ops.expand_dims(is_real, -1)
    counts = ops.sum(
        ops.cast(is_real, features.dtype) * ops.ones_like(features[..., :1]), positions
    )
    return ops.sum(ops.where(is_real, features, 0), positions) / ops.maximum(counts, 1)


def masked_deviation(features: Tensor, mean: Tensor, mask: Tensor = None) -> Tensor:
    """Return each channel's standard deviation over the positions, given its `masked_mean`."""
    positions = tuple(range(1, len(features.shape) - 1))
    variance = masked_mean(ops.square(features - ops.expand_dims(mean, positions)), mask)
    return ops.sqrt(variance + 1e-12)


def first_position(sequences: Tensor, mask: Tensor = None) -> Tensor:
    """Return the first step of each `(length, channels)` sequence that is not padding."""
    if mask is None:
        return sequences[:, 0]
    is_real = ops.cast(mask, "bool")
    is_first = ops.logical_and(is_real, ops.equal(ops.cumsum(ops.cast(is_real, "int32"), 1), 1))
    return masked_mean(sequences, is_first)
