"""Finds the places in a model where a row could stop."""

import collections
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import layers_in, layers_within, producer_of
from keras_boostres._typing import Tensor
from keras_boostres.exits.flat_graph import Address, FlatGraph, Opening, call_name, flat_graph
from keras_boostres.graphs.replay import calls_between, has_graph
from keras_boostres.graphs.residuals import (
    ResidualFinder,
    after_activation,
    count_kernels,
    symbolic_tensors,
)


def find_blocks(
    model: keras.Model, blocks: Sequence[keras.Layer] | None = None, *, enter: bool = True
) -> tuple[list[str], list[Address]]:
    """Return the calls to open, and where each block's exit lies, in the order of depth.

    Args:
        model: A functional classifier.
        blocks: Layers of `model`, at any depth. By default, the residual additions and the layers
            of a kind that repeats.
        enter: Move the exit of a transformer block on, to after the next block's attention. That
            takes a third of a block's time, and adds most of what an exit can read from it.
    """
    named = set(map(id, blocks or []))

    def opens(layer: keras.Layer) -> bool:
        if enter and _is_transformer_block(layer):
            return True
        if blocks is None:
            return _holds_repeated_blocks(layer)
        return any(id(inner) in named for inner in layers_within(layer)[1:])

    graph = flat_graph(model, opens)
    sums, entered = _residual_sums(graph), _outermost_transformer_blocks(graph)
    if blocks is None:
        inner = {id(x) for each in entered for call in each.inside for x in call.outputs}
        inner -= {id(each.call.outputs[0]) for each in entered}
        ends = [x for x in sums + _ends_of_repeated_layers(graph, model) if id(x) not in inner]
    elif hidden := [block.name for block in blocks if not graph.ends[id(block)]]:
        raise ValueError(
            f"The blocks {hidden} are called inside a layer whose `call` cannot run on symbolic "
            "tensors. Write that `call` with `keras.ops` and layers alone."
        )
    else:
        ends = [end for block in blocks for end in graph.ends[id(block)]]

    ends = [x for x in after_activation(ends, graph.calls) if _can_be_pooled(x)]
    moved = _after_next_attention(entered, sums, graph)
    wanted = {id(moved.get(id(end), end)) for end in ends}
    addresses = [address for address, x in graph.addresses().items() if id(x) in wanted]
    if len(addresses) < 2:
        raise ValueError(
            f"Early exit needs two blocks or more, and found {len(addresses)} in {model.name!r}. "
            "It looks for residual additions, and for layers of one kind that repeat. Name the "
            "layers after which a row may stop, as in `blocks=[model.get_layer('block1'), ...]`."
        )
    return sorted({call_name(each.call.operation) for each in graph.openings}), addresses


def _residual_sums(graph: FlatGraph) -> list[Tensor]:
    finder, sums = ResidualFinder(), []
    for operation, (args, kwargs), outputs in graph.calls:
        if finder.skip_and_branch(operation, *args, **kwargs):
            sums.append(outputs[0])
        finder.note(operation, (args, kwargs), outputs)
    return sums


def _ends_of_repeated_layers(graph: FlatGraph, model: keras.Model) -> list[Tensor]:
    by_kind = collections.defaultdict[Any, list[Tensor]](list)
    for layer in layers_within(model):
        if kind := _block_kind(layer):
            by_kind[kind] += graph.ends[id(layer)]
    ends = [end for group in by_kind.values() if len(group) > 1 for end in group]
    return [end for end in ends if _is_on_the_trunk(end, graph)]


def _outermost_transformer_blocks(graph: FlatGraph) -> list[Opening]:
    blocks = [each for each in graph.openings if _is_transformer_block(each.call.operation)]
    held = {id(inner) for each in blocks for inner in layers_within(each.call.operation)[1:]}
    return [each for each in blocks if id(each.call.operation) not in held]


def _after_next_attention(
    blocks: list[Opening], sums: list[Tensor], graph: FlatGraph
) -> dict[int, Tensor]:
    """Return the first sum in each block that has more to do after it, by the id of its input."""
    is_sum, moved = set(map(id, sums)), {}
    for call, inside in blocks:
        own = [x for each in inside for x in each.outputs if id(x) in is_sum][:1]
        for first in after_activation(own, graph.calls):
            later = calls_between([graph.inputs, first], call.outputs)
            if any(count_kernels(each.operation) for each in later):
                moved[id(symbolic_tensors(call.arguments)[0])] = first
    return moved


def _is_transformer_block(layer: keras.Layer) -> bool:
    attends = any("Attention" in type(inner).__name__ for inner in layers_within(layer)[1:])
    return attends and isinstance(_block_kind(layer), type) and not _holds_repeated_blocks(layer)


def _is_on_the_trunk(end: Tensor, graph: FlatGraph) -> bool:
    """Whether the block's input reaches the output only through it, which a branch's does not."""
    opened = (each.call for each in reversed(graph.openings) if each.call.outputs[0] is end)
    features = symbolic_tensors(next(opened, producer_of(end)).arguments)[0]
    after = calls_between([graph.inputs, end], graph.output)
    return not any(x is features for call in after for x in symbolic_tensors(call.arguments))


def _holds_repeated_blocks(layer: keras.Layer) -> bool:
    kinds = collections.Counter(filter(None, map(_block_kind, layers_in(layer))))
    if isinstance(layer, keras.Model) or any(count > 1 for count in kinds.values()):
        return True
    return any(_holds_repeated_blocks(inner) for inner in layers_in(layer) if not has_graph(inner))


def _block_kind(layer: keras.Layer) -> type | tuple[type, ...] | None:
    """Return what a block shares with its siblings, or None for a layer that is no block."""
    if not count_kernels(layer):
        return None
    if has_graph(layer):
        return tuple(type(inner) for inner in layers_in(layer))
    return None if type(layer).__module__.startswith("keras.") else type(layer)


def _can_be_pooled(x: Tensor) -> bool:
    return len(x.shape) > 1 and x.shape[-1] is not None and "float" in x.dtype
