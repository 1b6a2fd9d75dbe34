"""Prepares convolutions for inference, which is what exports and early exit run.

A convolution and the batch normalisation after it become one convolution, which saves passes over
the whole feature map. On TensorFlow its weights also become constants. That keeps a lone
image off the path of oneDNN that `is_slow_alone` describes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_boostres._backend.keras_internals import Call, graph_of, has_graph
from keras_boostres._backend.ops import runs_on_tensorflow_kernels
from keras_boostres._typing import Tensor
from keras_boostres.graphs.copies import rebuilt
from keras_boostres.graphs.replay import (
    Recorder,
    ids_of,
    new_inputs,
    readers_of,
    replay,
    run_calls,
)
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm

# Only these exact classes are folded, since a subclass may compute anything.
_CONVOLUTIONS = (
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
)
_NORMS = (layers.BatchNormalization, FusedBatchNorm)
_MAX_CONSTANTS = 2**27  # 512 MiB of weights. A whole graph must fit in 2 GiB.


class FoldedModel(keras.Layer):
    """Computes what a model does in inference. It does not track a convolution's variables."""

    def __init__(self, inputs: Any, calls: list[Call], outputs: Any, name: str) -> None:
        # Under a global half-precision policy, Keras would round the folded kernels.
        super().__init__(name=name, autocast=False, dtype="float32")
        operations = {id(call.operation): call.operation for call in calls}.values()
        self.parts = [each for each in operations if isinstance(each, keras.Layer)]
        # Keras would track all the layers of an attribute, but it does not look into a function.
        self._run = functools.partial(_run, inputs, calls, outputs)
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(inputs)


def with_norms_folded(model: keras.Model) -> keras.Layer:
    """Return a layer that predicts as `model` does now, or `model` if there is nothing to fold."""
    if not has_graph(model) or not _has_convolutions(model):
        return model
    inputs = new_inputs(model)
    outputs = replay(model, inputs, recorder := Recorder(inputs), training=False)
    return FoldedModel(inputs, fold_norms(recorder.calls, outputs), outputs, model.name)


def fold_norms(calls: Sequence[Call], outputs: Any, *, follow_training: bool = False) -> list[Call]:
    """Return `calls` with each convolution prepared for inference.

    Args:
        calls: A flat graph.
        outputs: The symbolic tensors that must still be computed.
        follow_training: Whether every call reads the layers' current weights. Otherwise the weights
            must not change afterwards.
    """
    readers, kept = readers_of(calls), ids_of(outputs)
    convolutions = [call.operation for call in calls if _is_convolution(call.operation)]
    is_small = sum(layer.count_params() for layer in convolutions) <= _MAX_CONSTANTS
    # JAX would compile constants again for each size of batch, and PyTorch would copy them.
    as_constants = keras.backend.backend() == "tensorflow" and is_small and not follow_training
    prepare = functools.cache(InferenceConvolution)  # a layer may be called several times
    folded, absorbed = [], set()
    for call in calls:
        after = readers[id(call.outputs[0])]
        if len(after) == 1 and id(call.outputs[0]) not in kept and _can_fold(call, after[0]):
            both = prepare(call.operation, after[0].operation, as_constants)
            folded.append(Call(both, call.arguments, after[0].outputs))
            absorbed.add(id(after[0]))
        elif as_constants and _is_convolution(call.operation):
            folded.append(call._replace(operation=prepare(call.operation, None, as_constants)))
        elif id(call) not in absorbed:
            folded.append(call)
    return folded


def _is_convolution(layer: Any) -> bool:
    """Return whether it is a stock convolution in float32. Half precision would round otherwise."""
    return type(layer) in _CONVOLUTIONS and layer.dtype_policy.name == "float32"


def _can_fold(first: Call, second: Call) -> bool:
    convolution, norm = first.operation, second.operation
    return (
        _is_convolution(convolution)
        and type(norm) in _NORMS
        and convolution.activation is keras.activations.linear
        and convolution.data_format == "channels_last"
        and norm.axis in (-1, convolution.rank + 1)
        and not second.arguments[1].get("training")
        and norm.dtype_policy.name == "float32"
    )


@dataclasses.dataclass
class InferenceConvolution:
    """Computes a convolution, and then `norm` unless that is None, in one call of `layer`."""

    convolution: Any
    norm: Any
    as_constants: bool

    def __post_init__(self) -> None:
        self.layer = self.convolution
        self.constants = []
        if self.as_constants:
            self.constants = list(map(ops.convert_to_numpy, self._weights()))
        if self.norm is not None:
            self.layer = _with_bias(self.convolution)
            if self.as_constants:
                self.layer.set_weights(self.constants)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.as_constants and not runs_on_tensorflow_kernels():
            return self.layer(*args, **kwargs)  # Converters make dozens of copies of a constant.
        weights = zip(self.layer.weights, self.constants or self._weights(), strict=True)
        with keras.StatelessScope(list(weights), initialize_variables=False):
            return self.layer(*args, **kwargs)

    def _weights(self) -> list[Tensor]:
        if self.norm is None:
            return self.convolution.weights
        return _folded_weights(self.convolution, self.norm)


def _with_bias(convolution: Any) -> keras.Layer:
    """Return a new convolution of the same shape, which has a bias."""
    blank = {name: "zeros" for name in convolution.get_config() if name.endswith("_initializer")}
    without_lora = {"lora_rank": None} if getattr(convolution, "lora_rank", None) else {}
    layer = rebuilt(convolution, use_bias=True, **blank, **without_lora)
    layer.build(convolution.get_build_config()["input_shape"])
    return layer


def _folded_weights(convolution: Any, norm: Any) -> list[Tensor]:
    scale = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
    bias = scale * ((convolution.bias if convolution.use_bias else 0) - norm.moving_mean)
    bias = bias + norm.beta if norm.center else bias
    if hasattr(convolution, "pointwise_kernel"):
        return [convolution.depthwise_kernel.value, convolution.pointwise_kernel * scale, bias]
    if hasattr(convolution, "depth_multiplier"):  # its last two axes make up the output channels
        scale = ops.reshape(scale, tuple(convolution.kernel.shape)[-2:])
    return [convolution.kernel * scale, bias]


def _has_convolutions(model: Any) -> bool:
    graph = graph_of(model)
    return any(map(_has_convolutions, graph.operations)) if graph else _is_convolution(model)


def _run(inputs: Any, calls: list[Call], outputs: Any, values: Any) -> Any:
    pairs = zip(keras.tree.flatten(inputs), keras.tree.flatten(values), strict=True)
    return run_calls(
        calls, ((x, keras.ops.convert_to_tensor(v, x.dtype)) for x, v in pairs), outputs
    )
