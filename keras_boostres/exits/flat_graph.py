"""Lays a model out as one graph, with the `call` of chosen layers replaced by its own nodes."""

import collections
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_boostres._backend.keras_internals import (
    Call,
    mask_of,
)
from keras_boostres._conversion.copies import guard_saving
from keras_boostres._typing import Tensor
from keras_boostres.exits.layers import WithMask
from keras_boostres.graphs.padding import fits, mask_arguments, padding_masks
from keras_boostres.graphs.replay import (
    Recorder,
    calls_between,
    flattening,
    name_uniquely,
    needed_calls,
    new_inputs,
    run_calls,
)
from keras_boostres.graphs.residuals import (
    symbolic_tensors,
)
from keras_boostres.layers.read_out import ReadOut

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
        recorder: Holds the nodes, and takes those that exits add.
        openings: The calls that have been laid open, each after those inside it.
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

    def including(self, tensors: Any) -> list[Call]:
        """Return the nodes, with those added that lead on to `tensors`."""
        self.recorder.include(tensors)
        return self.calls

    def model_up_to(self, output: Tensor, name: str) -> keras.Model:
        """Return a functional model that ends in `output`. It renames layers whose names clash.

        Each opened layer that runs whole is closed again, since what it holds may have no config.
        """
        closing, calls = collections.defaultdict(list), []
        for call, inside in filter(lambda opening: opening.inside, self.openings):
            closing[id(inside[-1])].append(call)
        for call in self.including(output):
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
        """As `padding.padding_masks`. A mask that an opened layer was given holds inside it."""
        given: dict[int, Tensor] = {}
        for call, inside in self.openings:
            outputs = [x for each in inside for x in each.outputs]
            for mask in mask_arguments(call):
                given = {id(x): mask for x in outputs if fits(mask, x)} | given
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

    def note_end(operation: Any, outputs: Any) -> None:
        ends[id(operation)] += symbolic_tensors(outputs)[:1]

    visit = flattening(record, training=False, watch=note_end)
    with warnings.catch_warnings():  # Keras has said it all before, when the model was built
        warnings.simplefilter("ignore")
        outputs = symbolic_tensors(visit(model, recorder.inputs))
    if len(outputs) != 1 or len(outputs[0].shape) != 2:
        raise ValueError(
            "early_exit takes a classifier with one output, of shape (batch, classes). "
            f"Received outputs of the shapes {[x.shape for x in outputs]}."
        )
    return FlatGraph(recorder.inputs, outputs[0], recorder, openings, ends)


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
