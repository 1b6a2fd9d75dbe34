"""For inference, a convolution and the batch normalisation after it as one convolution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_boostres._backend.keras_internals import Call, graph_of
from keras_boostres._conversion.copies import rebuilt
from keras_boostres._typing import Tensor
from keras_boostres.graphs.replay import (
    Recorder,
    has_graph,
    new_inputs,
    readers_of,
    replay,
    run_calls,
    symbolic_tensors,
)
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm

# Exactly these classes, since a subclass may compute anything.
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


class FoldedModel(keras.Layer):
    """Computes what a model does in inference, and holds only the weights that this takes."""

    def __init__(self, inputs: Any, calls: list[Call], outputs: Any, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.parts = list({id(c.operation): c.operation for c in calls if _is_layer(c)}.values())
        self._run = functools.partial(_run, inputs, calls, outputs)  # which Keras does not look in
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(inputs)


def with_norms_folded(model: keras.Model) -> keras.Layer:
    """Return a layer that predicts as `model` does now, or `model` if there is nothing to fold."""
    if hasattr(model, "with_norms_folded"):  # it has no graph, and knows its own layers
        return model.with_norms_folded()
    if not has_graph(model) or not _has_norms(model):
        return model
    inputs = new_inputs(model)
    outputs = replay(model, inputs, recorder := Recorder(inputs), training=False)
    calls = fold_norms(recorder.calls, outputs)
    is_shorter = len(calls) < len(recorder.calls)
    return FoldedModel(inputs, calls, outputs, model.name) if is_shorter else model


def fold_norms(calls: Sequence[Call], outputs: Any, *, follow_training: bool = False) -> list[Call]:
    """Make one call of each such pair, which saves passes over the whole feature map.

    Args:
        calls: A flat graph.
        outputs: The symbolic tensors that must still be computed.
        follow_training: Fold the layers' current weights in every call, and not once and for all.
    """
    readers, kept = readers_of(calls), set(map(id, symbolic_tensors(outputs)))
    make = functools.cache(_following if follow_training else _frozen)  # layers may be shared
    folded, absorbed = [], set()
    for call in calls:
        after = readers[id(call.outputs[0])]
        if len(after) == 1 and id(call.outputs[0]) not in kept and _can_fold(call, after[0]):
            both = make(call.operation, after[0].operation)
            folded.append(Call(both, call.arguments, after[0].outputs))
            absorbed.add(id(after[0]))
        elif id(call) not in absorbed:
            folded.append(call)
    return folded


def _can_fold(first: Call, second: Call) -> bool:
    convolution, norm = first.operation, second.operation
    return (
        type(convolution) in _CONVOLUTIONS
        and type(norm) in _NORMS
        and convolution.activation is keras.activations.linear
        and convolution.data_format == "channels_last"
        and norm.axis in (-1, convolution.rank + 1)
        and not second.arguments[1].get("training")
        # Half precision would round differently.
        and convolution.dtype_policy.name == norm.dtype_policy.name == "float32"
    )


def _frozen(convolution: Any, norm: Any) -> keras.Layer:
    both = _with_bias(convolution)
    for variable, value in zip(both.weights, _folded_weights(convolution, norm), strict=True):
        variable.assign(value)
    return both


def _following(convolution: Any, norm: Any) -> Callable[[Tensor], Tensor]:
    both = _with_bias(convolution)

    def call(inputs: Tensor) -> Tensor:
        weights = zip(both.weights, _folded_weights(convolution, norm), strict=True)
        with keras.StatelessScope(list(weights), initialize_variables=False):
            return both(inputs)

    return call


def _with_bias(convolution: Any) -> keras.Layer:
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


def _has_norms(model: Any) -> bool:
    inner = graph_of(model)
    return type(model) in _NORMS or (inner is not None and any(map(_has_norms, inner.operations)))


def _is_layer(call: Call) -> bool:
    return isinstance(call.operation, keras.Layer)


def _run(inputs: Any, calls: list[Call], outputs: Any, values: Any) -> Any:
    pairs = zip(keras.tree.flatten(inputs), keras.tree.flatten(values), strict=True)
    return run_calls(
        calls, ((x, keras.ops.convert_to_tensor(v, x.dtype)) for x, v in pairs), outputs
    )
