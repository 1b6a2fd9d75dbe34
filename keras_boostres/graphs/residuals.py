"""Finds the residual additions of a functional graph, and cuts the graph at them."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import Call, calls_of
from keras_boostres._typing import Tensor
from keras_boostres.graphs.copies import NestingWarning, rewired
from keras_boostres.graphs.replay import is_addition, new_inputs, readers_of, symbolic_tensors
from keras_boostres.layers import ShrinkageAdd

# A layer of these kinds that follows an addition is the last layer of that block.
_BLOCK_ENDINGS = (
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
    keras.layers.LayerNormalization,
)


class ResidualFinder:
    """Tells which additions of a graph are residual, as it is shown the nodes in order.

    For each node, ask `skip_and_branch` first. Then pass the node to `record`, or to `call` if you
    are building a new graph.
    """

    def __init__(self) -> None:
        self._kernels: list[int] = []  # the number of kernels in each call so far
        # For each tensor's id, the calls behind it. The tensor is kept so that its id stays unique.
        self._upstream: dict[int, tuple[Tensor, frozenset[int]]] = {}

    def call(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call an operation, record the new node, and return its outputs."""
        outputs = operation(*args, **kwargs)
        self.record(operation, (args, kwargs), outputs)
        return outputs

    def record(self, operation: Any, arguments: Any, outputs: Any) -> None:
        """Remember which calls lie behind a node's outputs."""
        upstream = frozenset().union(*map(self._calls_behind, symbolic_tensors(arguments)))
        calls = upstream | {self._new_call(count_kernels(operation))}
        self._upstream |= {id(tensor): (tensor, calls) for tensor in symbolic_tensors(outputs)}

    def skip_and_branch(self, operation: Any, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
        """Return the skip and the branch of a residual addition, or None for any other node."""
        sides = symbolic_tensors([args, kwargs])
        if isinstance(operation, ShrinkageAdd):
            return sides
        if not is_addition(operation) or len(sides) != 2 or sides[0].shape != sides[1].shape:
            return None
        first, second = map(self._calls_behind, sides)
        if not first & second:
            return None
        # Since the fork, the skip has met fewer kernels: none, or a projection.
        depths = [
            (sum(self._kernels[call] for call in own), bool(own))
            for own in (first - second, second - first)
        ]
        if depths[0] == depths[1]:
            return None
        return sides if depths[0] < depths[1] else sides[::-1]

    def _calls_behind(self, tensor: Tensor) -> frozenset[int]:
        if id(tensor) not in self._upstream:  # an input of the model
            self._upstream[id(tensor)] = (tensor, frozenset({self._new_call(0)}))
        return self._upstream[id(tensor)][1]

    def _new_call(self, kernels: int) -> int:
        self._kernels.append(kernels)
        return len(self._kernels) - 1


def after_activation(sums: Sequence[Tensor], calls: Sequence[Call]) -> list[Tensor]:
    """Return where each block ends: at its sum, or at an activation or norm that alone reads it."""
    readers = readers_of(calls)

    def end_of(tensor: Tensor) -> Tensor:
        after = readers[id(tensor)]
        is_ending = len(after) == 1 and isinstance(after[0].operation, _BLOCK_ENDINGS)
        return end_of(after[0].outputs[0]) if is_ending else tensor

    return [end_of(tensor) for tensor in sums]


def count_kernels(operation: Any) -> int:
    """Count an operation's weights of two axes or more, which leaves out biases and scales."""
    return sum(len(weight.shape) > 1 for weight in getattr(operation, "weights", []))


def with_layer(model: keras.Model, old: keras.Layer, new: keras.Layer) -> keras.Model:
    """Return the model with one of its layers replaced."""

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (new if operation is old else operation)(*args, **kwargs)

    if not isinstance(model, keras.Sequential):
        return rewired(model, call)
    layers = [new if layer is old else layer for layer in model.layers]
    with warnings.catch_warnings(action="ignore", category=NestingWarning):
        return keras.Sequential([new_inputs(model), *layers], model.trainable, model.name)


def first_branches(model: keras.Model, stages: int) -> keras.Model:
    """Return the model without the branches of its residual additions after `stages`."""
    finder, additions = ResidualFinder(), 0

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal additions
        if sides := finder.skip_and_branch(operation, *args, **kwargs):
            additions += 1
            if additions > stages:
                return sides[0]
        return finder.call(operation, *args, **kwargs)

    return rewired(model, call)


def residual_additions(calls: Sequence[Call]) -> list[tuple[Tensor, Tensor]]:
    """Return the branch and the sum of each residual addition among `calls`."""
    finder, additions = ResidualFinder(), []
    for operation, (args, kwargs), outputs in calls:
        if sides := finder.skip_and_branch(operation, *args, **kwargs):
            additions.append((sides[1], outputs[0]))
        finder.record(operation, (args, kwargs), outputs)
    return additions


def residual_branches(model: keras.Model) -> tuple[Any, list[Tensor]]:
    """Return the model's input, and the branch that each residual addition computes from it."""
    return model.input, [branch for branch, _ in residual_additions(calls_of(model))]
