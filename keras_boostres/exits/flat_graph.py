"""Lays a model out as one flat graph, in which every tensor has an address that a file can hold.

Blocks often lie inside a layer, such as an encoder. Such a layer is "opened": its `call` is run on
symbolic tensors, and the nodes that this makes take its place in the graph.
"""

import collections
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from keras_boostres._backend.keras_internals import Call, layers_in, mask_of
from keras_boostres._typing import Tensor
from keras_boostres.exits.layers import WithMask
from keras_boostres.graphs.copies import guard_saving
from keras_boostres.graphs.replay import (
    Recorder,
    calls_between,
    flattening_caller,
    is_mask_for,
    mask_arguments,
    name_uniquely,
    needed_calls,
    new_inputs,
    padding_masks,
    run_calls,
    symbolic_tensors,
)

# "Encoder:0/Dense:2#0 Add:1:0" is the first output of the second addition that follows the first
# call of that Dense layer. A change to the code elsewhere in the model does not move it.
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
        closing = collections.defaultdict(list)
        for call, inside in filter(lambda opening: opening.inside, self.openings):
            closing[id(inside[-1])].append(call)
        calls = []
        for call in self.calls_for(output):
            calls += [call, *closing[id(call)]]
        output = run_calls(needed_calls(calls, output), [], output)
        name_uniquely(self.inputs, output)
        guard_saving(model := keras.Model(self.inputs, output, name=name))
        return model

    def addresses(self, paths: Mapping[int, str]) -> dict[Address, Tensor]:
        """Return every tensor that the graph computes, in order.

        Args:
            paths: The layers to count from, as `layer_paths` gives them. With none, operations are
                counted from the model's input, as release 0.2.0 did.
        """
        tensors = dict[Address, Tensor]()
        counts = collections.Counter[str]()
        anchor = ""
        for call in self.calls:
            if path := paths.get(id(call.operation)):
                anchor = f"{path}#{counts[path]} "
                counts[path] += 1
            kind = anchor + type(call.operation).__name__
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


def layer_paths(layer: keras.Layer, prefix: str = "") -> dict[int, str]:
    """Return a path such as "Encoder:0/Dense:2" for each inner layer with weights, by its id.

    Layers' names may change when a model is loaded, so a path numbers the layers of each class.
    """
    paths = dict[int, str]()
    counts = collections.Counter[str]()
    for inner in (each for each in layers_in(layer) if each.weights):
        kind = type(inner).__name__
        path = f"{prefix}{kind}:{counts[kind]}"
        counts[kind] += 1
        paths = {id(inner): path} | layer_paths(inner, f"{path}/") | paths
    return paths


def call_name(layer: keras.Layer) -> str:
    """Return a name such as "Encoder.call". Keras would load a bare class's name as that class."""
    return f"{type(layer).__name__}.call"


def flat_graph(model: keras.Model, opens: Callable[[keras.Layer], bool]) -> FlatGraph:
    """Lay out a functional model, the models nested in it, and the layers that `opens` chooses."""
    recorder = Recorder(new_inputs(model))
    openings = list[Opening]()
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
