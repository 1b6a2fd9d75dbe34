"""Lays a model out as one flat graph, and finds the places in it where a row could stop.

Blocks often lie inside a layer, such as an encoder. Such a layer is "opened": its `call` is run on
symbolic tensors, and the nodes that this makes take its place in the graph.
"""

import collections
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_boostres._backend.keras_internals import (
    Call,
    layers_in,
    layers_within,
    mask_of,
    producer_of,
)
from keras_boostres._typing import Tensor
from keras_boostres.exits.layers import BlockSummary, WithMask
from keras_boostres.graphs.copies import guard_saving
from keras_boostres.graphs.replay import (
    Recorder,
    calls_between,
    flattening_caller,
    has_graph,
    is_mask_for,
    mask_arguments,
    name_uniquely,
    needed_calls,
    new_inputs,
    padding_masks,
    run_calls,
    symbolic_tensors,
)
from keras_boostres.graphs.residuals import (
    after_activation,
    count_kernels,
    residual_additions,
)
from keras_boostres.layers.shared_head import ReadOut

# Where a block ends, in a form that a file can hold. "ReLU:3:0" is the first output of the fourth
# call of any ReLU. Layers' names would not do, as they may change when a model is loaded.
Address = str


class Opening(NamedTuple):
    """One call of a layer, and the nodes of its own `call` that stand in for it."""

    call: Call
    inside: list[Call]


@dataclasses.dataclass
class FlatGraph:
    """A model in inference mode, as a list of nodes.

    Attributes:
        inputs: Symbolic inputs, arranged as the model takes them.
        output: The model's one output.
        recorder: The list of nodes, which grows as exits are added.
        openings: The calls that have been opened, each listed after those inside it.
        ends: The main output of each call of a layer, nested models included, by the layer's id.
    """

    inputs: Any
    output: Tensor
    recorder: Recorder
    openings: list[Opening]
    ends: dict[int, list[Tensor]]

    @property
    def calls(self) -> list[Call]:
        return self.recorder.calls

    def calls_for(self, tensors: Any) -> list[Call]:
        """Add the nodes that lead to `tensors`, such as those of exits, and return all nodes."""
        self.recorder.include(tensors)
        return self.calls

    def model_up_to(self, output: Tensor, name: str) -> keras.Model:
        """Return a functional model that ends in `output`. It renames layers whose names clash.

        Each opened layer that runs whole is closed again, since what it holds may have no config.
        """
        closing, calls = collections.defaultdict(list), []
        for call, inside in filter(lambda opening: opening.inside, self.openings):
            closing[id(inside[-1])].append(call)
        for call in self.calls_for(output):
            calls += [call, *closing[id(call)]]
        output = run_calls(needed_calls(calls, output), [], output)
        name_uniquely(self.inputs, output)
        guard_saving(model := keras.Model(self.inputs, output, name=name))
        return model

    def addresses(self) -> dict[Address, Tensor]:
        """Return every tensor that the graph computes, in order."""
        counts, tensors = collections.Counter[str](), dict[Address, Tensor]()
        for call in self.calls:
            kind = type(call.operation).__name__
            tensors |= {f"{kind}:{counts[kind]}:{i}": x for i, x in enumerate(call.outputs)}
            counts[kind] += 1
        return tensors

    def padding_masks(self) -> dict[int, Tensor]:
        """Return each sequence's mask, by its id. An opened layer's mask holds inside it too."""
        given: dict[int, Tensor] = {}
        for call, inside in self.openings:
            outputs = [x for each in inside for x in each.outputs]
            for mask in mask_arguments(call):
                given = {id(x): mask for x in outputs if is_mask_for(mask, x)} | given
        return padding_masks(self.calls, given)


def call_name(layer: keras.Layer) -> str:
    """Return a name such as "Encoder.call". Keras would load a bare class's name as that class."""
    return f"{type(layer).__name__}.call"


def flat_graph(model: keras.Model, opens: Callable[[keras.Layer], bool]) -> FlatGraph:
    """Lay out a functional model, the models nested in it, and the layers that `opens` chooses."""
    recorder, openings = Recorder(new_inputs(model)), list[Opening]()
    ends = collections.defaultdict[int, list[Tensor]](list)

    def record(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(operation, keras.Layer) and opens(operation)):
            return recorder(operation, *args, **kwargs)
        try:
            outputs = _symbolic_call(operation, args, kwargs)
            nodes = calls_between(recorder.inputs, outputs, set(recorder.known))
        except Exception:  # a `call` that needs real tensors fails with any error, and stays closed
            return recorder(operation, *args, **kwargs)
        first = len(recorder.calls)
        outputs = recorder.include(run_calls(nodes, [], outputs, visit))
        call = Call(operation, (args, kwargs), symbolic_tensors(outputs))
        openings.append(Opening(call, recorder.calls[first:]))
        return outputs

    def record_end(operation: Any, outputs: Any) -> None:
        ends[id(operation)] += symbolic_tensors(outputs)[:1]

    visit = flattening_caller(record, training=False, watch=record_end)
    with warnings.catch_warnings():  # Keras has said it all before, when the model was built
        warnings.simplefilter("ignore")
        outputs = symbolic_tensors(visit(model, recorder.inputs))
    if len(outputs) != 1 or len(outputs[0].shape) != 2:
        raise ValueError(
            "early_exit takes a classifier with one output, of shape (batch, classes). "
            f"Received outputs of the shapes {[x.shape for x in outputs]}."
        )
    return FlatGraph(recorder.inputs, outputs[0], recorder, openings, ends)


def with_summaries(
    model: keras.Model, opened: Sequence[str], ends: Sequence[Address]
) -> tuple[FlatGraph, list[Tensor], list[Tensor]]:
    """Return the model's graph, the output of each block but the last, and their summaries.

    `opened` and `ends` are what `find_blocks` returned.
    """
    graph = flat_graph(model, opens=lambda layer: call_name(layer) in opened)
    tensors, masks = graph.addresses(), graph.padding_masks()
    blocks = [tensors[end] for end in ends[:-1]]
    if found := shared_head_of(graph):  # its earlier read-outs would be computed for nothing
        head, features, read_out = found
        graph.output = read_out.link(head(features[-1:])[:, 0])
    return graph, blocks, [BlockSummary()(x, mask=masks.get(id(x))) for x in blocks]


def shared_head_of(graph: FlatGraph) -> tuple[Any, list[Tensor], ReadOut] | None:
    """Return the head, the features that it reads and the `ReadOut`, if the graph ends in them."""
    head, last = graph.calls[-2:] if len(graph.calls) > 1 else graph.calls * 2
    if not isinstance(last.operation, ReadOut):
        return None
    return head.operation, list(head.arguments[0][0]), last.operation


def _symbolic_call(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a layer's own `call`, and pass masks into and out of it as Keras would have."""
    mask = kwargs.get("mask")
    mask = keras.tree.map_structure(mask_of, args[0]) if mask is None else mask
    if "mask" in inspect.signature(layer.call).parameters and len(args) == 1:
        kwargs = kwargs | {"mask": mask}
    outputs = layer.call(*args, **kwargs)
    if not layer.supports_masking or not symbolic_tensors(mask):
        return outputs
    flat = keras.tree.flatten(outputs)
    for index, own in enumerate(keras.tree.flatten(layer.compute_mask(args[0], mask))[: len(flat)]):
        if own is not None and mask_of(flat[index]) is None:
            flat[index] = WithMask()(flat[index], mask=own)
    return keras.tree.pack_sequence_as(outputs, flat)


def find_blocks(
    model: keras.Model, blocks: Sequence[keras.Layer] | None = None, *, after_attention: bool = True
) -> tuple[list[str], list[Address]]:
    """Return the calls to open, and where each block's exit lies, in the order of depth.

    Args:
        model: A functional classifier.
        blocks: Layers of `model`, at any depth. By default, the residual additions and the layers
            of a kind that repeats.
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
    elif hidden := [block.name for block in blocks if not graph.ends[id(block)]]:
        raise ValueError(
            f"The blocks {hidden} are called inside a layer whose `call` cannot run on symbolic "
            "tensors. Write that `call` with `keras.ops` and layers alone."
        )
    else:
        ends = [end for block in blocks for end in graph.ends[id(block)]]

    ends = [x for x in after_activation(ends, graph.calls) if _can_be_pooled(x)]
    moved = _after_next_attention(transformers, sums, graph)
    wanted = {id(moved.get(id(end), end)) for end in ends}
    addresses = [address for address, x in graph.addresses().items() if id(x) in wanted]
    if len(addresses) < 2:
        raise ValueError(
            f"Early exit needs two blocks or more, and found {len(addresses)} in {model.name!r}. "
            "It looks for residual additions, and for layers of one kind that repeat. Name the "
            "layers after which a row may stop, as in `blocks=[model.get_layer('block1'), ...]`."
        )
    return sorted({call_name(each.call.operation) for each in graph.openings}), addresses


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


def _can_be_pooled(x: Tensor) -> bool:
    return len(x.shape) > 1 and x.shape[-1] is not None and "float" in x.dtype
