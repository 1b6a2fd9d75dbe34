"""Finds the places in a model at which a row could stop."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import has_graph, layers_in, layers_within, producer_of
from keras_boostres._typing import Tensor
from keras_boostres.exits.flat_graph import (
    Address,
    FlatGraph,
    Opening,
    call_name,
    flat_graph,
    layer_paths,
)
from keras_boostres.exits.layers import BlockSummary
from keras_boostres.graphs.replay import calls_between, ids_of, symbolic_tensors
from keras_boostres.graphs.residuals import after_activation, count_kernels, residual_additions
from keras_boostres.layers.shared_head import ReadOut


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Where a model's blocks are.

    Attributes:
        opened: The names of the `call` methods that have blocks inside them.
        ends: Where each block ends, in the order of depth. The last has no exit.
    """

    opened: tuple[str, ...]
    ends: tuple[Address, ...]

    def graph_of(self, model: keras.Model) -> tuple[FlatGraph, dict[Address, Tensor]]:
        """Return the model's graph, and its tensors by every address that they have."""
        graph = flat_graph(model, opens=lambda layer: call_name(layer) in self.opened)
        tensors = graph.addresses(layer_paths(model)) | graph.addresses({})
        if found := read_outs(graph):  # Its earlier read-outs would be computed for nothing.
            graph.output = found[-1][1]
        return graph, tensors

    def with_summaries(self, model: keras.Model) -> tuple[FlatGraph, list[Tensor], list[Tensor]]:
        """Return the graph, the output of each block but the last, and their summaries."""
        graph, tensors = self.graph_of(model)
        outputs = [tensors[end] for end in self.ends[:-1]]
        return graph, outputs, summaries_of(outputs, graph)


# A shared head needs no list of its blocks, since its read-outs show where they end.
READ_OUTS = Blocks(opened=(), ends=())


def summaries_of(tensors: Sequence[Tensor], graph: FlatGraph) -> list[Tensor]:
    """Return a `BlockSummary` of each of a graph's tensors, which leaves out its padding."""
    masks = graph.padding_masks()
    return [BlockSummary()(x, mask=masks.get(id(x))) for x in tensors]


def read_outs(graph: FlatGraph) -> list[tuple[Tensor, Tensor]]:
    """Return each block's output and the prediction from it, if the graph has a shared head."""
    read_out = graph.calls[-1].operation
    if not isinstance(read_out, ReadOut):
        return []
    head, ((features, *_), _), _ = graph.calls[-2]
    return [(each, read_out.link(head([each])[:, 0])) for each in features]


def find_blocks(
    model: keras.Model, blocks: Sequence[keras.Layer] | None = None, *, after_attention: bool = True
) -> Blocks:
    """Return the places in a model at which a row could stop.

    Args:
        model: A functional classifier.
        blocks: Layers of `model`, at any depth. By default, the residual additions and the layers
            of a kind that repeats, or else the concatenations.
        after_attention: Whether the exit of a transformer block moves to just after the next
            block's attention. Attention takes about a third of a block's time, and adds most of
            what an exit can read from that block.
    """
    named = set(map(id, blocks or []))

    def opens(layer: keras.Layer) -> bool:
        if after_attention and _is_transformer_block(layer):
            return True
        if blocks is None:
            return _holds_repeated_blocks(layer)
        return any(id(inner) in named for inner in layers_within(layer)[1:])

    graph = flat_graph(model, opens)
    sums = [total for _, total in residual_additions(graph.calls)]
    transformers = _outermost_transformer_blocks(graph)
    if blocks is None:
        inner = {id(x) for each in transformers for call in each.inside for x in call.outputs}
        inner -= {id(each.call.outputs[0]) for each in transformers}
        ends = [x for x in sums + _ends_of_repeated_layers(graph, model) if id(x) not in inner]
        ends = ends or _last_concatenations(graph)
    elif hidden := [block.name for block in blocks if not graph.ends[id(block)]]:
        raise ValueError(
            f"The blocks {hidden} are called inside a layer whose `call` cannot run on symbolic "
            "tensors. Write that `call` with `keras.ops` and layers alone."
        )
    else:
        ends = [end for block in blocks for end in graph.ends[id(block)]]

    ends = [x for x in after_activation(ends, graph.calls) if can_be_pooled(x)]
    moved = _after_next_attention(transformers, sums, graph)
    wanted = {id(moved.get(id(end), end)) for end in ends or [graph.output]}
    tensors = graph.addresses(layer_paths(model))
    addresses = tuple(address for address, x in tensors.items() if id(x) in wanted)
    opened = {call_name(each.call.operation) for each in graph.openings}
    return Blocks(tuple(sorted(opened)), addresses)


def _last_concatenations(graph: FlatGraph) -> list[Tensor]:
    """Return the ends of blocks such as DenseNet's: concatenations that no other one extends."""
    joins = [call for call in graph.calls if type(call.operation).__name__ == "Concatenate"]
    extended = ids_of([call.arguments for call in joins])
    return [call.outputs[0] for call in joins if id(call.outputs[0]) not in extended]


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
    """Return the sum that follows each transformer block's attention, by the id of its input."""
    is_sum = ids_of(sums)
    moved = {}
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
    """Return whether the layer that ends here is no branch: nothing later reads its input."""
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


def can_be_pooled(x: Tensor) -> bool:
    """Return whether a tensor has channels that a `BlockSummary` can describe."""
    return len(x.shape) > 1 and x.shape[-1] is not None and "float" in x.dtype
