"""For inference, a convolution and the batch normalisation after it as one convolution."""

import collections
import functools
from typing import Any

from keras import layers, ops

from keras_boostres._utils.typing import Tensor
from keras_boostres.graphs.replay import Call
from keras_boostres.graphs.residuals import symbolic_tensors
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm


def with_norms_folded(calls: list[Call]) -> list[Call]:
    """Each such pair becomes one call, which saves passes over the whole feature map."""
    readers = collections.defaultdict(list)
    for call in calls:
        for tensor in symbolic_tensors(call.arguments):
            readers[id(tensor)].append(call)
    folded, absorbed = [], set()
    for call in calls:
        after = readers[id(call.outputs)]
        if len(after) == 1 and _can_fold(call.operation, after[0].operation):
            both = functools.partial(_normalised_convolution, call.operation, after[0].operation)
            folded.append(Call(both, call.arguments, after[0].outputs))
            absorbed.add(id(after[0]))
        elif id(call) not in absorbed:
            folded.append(call)
    return folded


def _can_fold(convolution: Any, norm: Any) -> bool:
    """A subclass may compute anything, and half precision would round differently."""
    return (
        type(convolution) is layers.Conv2D
        and type(norm) in (layers.BatchNormalization, FusedBatchNorm)
        and convolution.get_config()["activation"] == "linear"
        and convolution.data_format == "channels_last"
        and norm.axis in (-1, 3)
        and convolution.dtype_policy.name == norm.dtype_policy.name == "float32"
    )


def _normalised_convolution(convolution: Any, norm: Any, inputs: Tensor) -> Tensor:
    """From the layers' own variables, so that it follows their training."""
    scale = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
    bias = scale * ((convolution.bias if convolution.use_bias else 0) - norm.moving_mean)
    bias = bias + norm.beta if norm.center else bias
    return (
        convolution.convolution_op(ops.cast(inputs, "float32"), convolution.kernel * scale) + bias
    )
