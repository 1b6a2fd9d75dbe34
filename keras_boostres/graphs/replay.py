"""Reads a functional model as a flat list of calls, and runs those calls again.

A `Call` is one node of a graph: an operation, its arguments and its symbolic outputs. Symbolic
tensors overload `==`, so sets and dictionaries hold their ids.
"""

import collections
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import keras

from keras_boostres._backend.keras_internals import (
    Call,
    calls_of,
    graph_of,
    has_graph,
    mask_of,
    producer_of,
)
from keras_boostres._outputs import Logits, is_hub_task, logits_for
from keras_boostres._typing import Tensor


def symbolic_tensors(structure: Any) -> list[Tensor]:
    """Return the symbolic tensors in a nested structure."""
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]


def ids_of(structure: Any) -> set[int]:
    """Return the ids of the symbolic tensors in a nested structure."""
    return set(map(id, symbolic_tensors(structure)))


def is_addition(operation: Any) -> bool:
    """Return whether this is an `Add` layer, or the private operation behind `x + y`."""
    return type(operation).__name__ == "Add" and type(operation).__module__.startswith("keras.")


def symbolic_inputs(model: keras.Model) -> Any:
    """Return the model's symbolic inputs, arranged as it takes them."""
    if hasattr(model, "declared_inputs") and (declared := model.declared_inputs()) is not None:
        return declared
    if (inputs := getattr(graph_of(model) or model, "input", None)) is not None:
        return inputs
    config = model.get_build_config() or {}
    if "input_shape" not in config:
        raise ValueError(
            "Expected a functional model, or a built one with a single input. "
            f"Received: {type(model).__name__}."
        )
    return keras.Input(config["input_shape"][1:], name="features")


def new_inputs(model: keras.Model) -> Any:
    """Return inputs like the model's own, with a free batch size."""
    return keras.tree.map_structure(
        lambda x: keras.Input(x.shape[1:], dtype=x.dtype, name=x.name), symbolic_inputs(model)
    )


def replay(
    model: keras.Model,
    inputs: Any,
    call: Callable[..., Any] = operator.call,
    training: bool | None = None,
    watch: Callable[[Any, Any], None] | None = None,
) -> Any:
    """Run a model's graph on new inputs, and return its outputs.

    Args:
        model: A functional or built Sequential model. The models nested in it are inlined.
        inputs: Symbolic inputs.
        call: It is called as `call(operation, *args, **kwargs)` for each node, and returns the
            node's outputs.
        training: If it is given, it is passed to each layer that takes this argument.
        watch: It is called with each operation or nested model, and the outputs that it gave.
    """
    graph = graph_of(model)
    known = zip(graph.inputs, ordered_inputs(inputs, graph.input), strict=True)
    outputs = run_calls(
        calls_of(graph), known, graph.output, flattening_caller(call, training, watch)
    )
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def flattening_caller(
    call: Callable[..., Any], training: bool | None, watch: Callable[[Any, Any], None] | None
) -> Callable[..., Any]:
    """Return a function that inlines a nested model, and gives any other node to `call`."""

    def visit(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A node that was built with `training=True` keeps that, as Keras has it.
        mode = kwargs.get("training") or training
        if _can_be_inlined(operation, args, kwargs):
            mode = kwargs.get("training") if mode is None else mode
            outputs = replay(operation, args[0] if args else kwargs["inputs"], call, mode, watch)
        else:
            if mode is not None and _takes_training(operation):
                kwargs["training"] = mode
            outputs = call(operation, *args, **kwargs)
        if watch:
            watch(operation, outputs)
        return outputs

    return visit


def ordered_inputs(values: Any, inputs: Any) -> list[Any]:
    """List a model's arguments in the order of its symbolic `inputs`. A dict is matched by name."""
    flat = keras.tree.flatten(inputs)
    is_plain_dict = isinstance(inputs, dict) and len(inputs) == len(flat)
    if isinstance(values, dict) and (is_plain_dict or not isinstance(inputs, dict)):
        keys = {id(x): key for key, x in inputs.items()} if is_plain_dict else {}
        names = [keys.get(id(x), x.name) for x in flat]
        if missing := [name for name in names if name not in values]:
            raise ValueError(f"The model needs the inputs {missing}. Received: {list(values)}.")
        return [values[name] for name in names]
    listed = keras.tree.flatten(values)
    if len(listed) != len(flat):
        raise ValueError(
            f"The model takes the inputs {[x.name for x in flat]}. Received {len(listed)} arrays."
        )
    return listed


def _can_be_inlined(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether `operation` is a nested model, and this call only runs its graph."""
    if not has_graph(operation) or operation.activity_regularizer:
        return False
    inputs = symbolic_tensors(args[0] if args else kwargs["inputs"])
    masks = symbolic_tensors([args[1:], kwargs.get("mask")])
    has_own_masks = all(any(mask is mask_of(x) for x in inputs) for mask in masks)
    own_inputs = graph_of(operation).inputs
    return has_own_masks and sorted(map(_rank_and_dtype, inputs)) == sorted(
        map(_rank_and_dtype, own_inputs)
    )


def run_calls(
    calls: Iterable[Call],
    known: Iterable[tuple[Tensor, Tensor]],
    wanted: Any,
    call: Callable[..., Any] = operator.call,
) -> Any:
    """Run `calls` from the `(symbolic, value)` pairs in `known`, and evaluate `wanted`."""
    values = {id(symbolic): value for symbolic, value in known}

    def value_of(x: Any) -> Any:
        return values.get(id(x), x) if isinstance(x, keras.KerasTensor) else x

    for operation, arguments, outputs in calls:
        args, kwargs = keras.tree.map_structure(value_of, arguments)
        results = keras.tree.flatten(call(operation, *args, **kwargs))
        values |= dict(zip(map(id, outputs), results, strict=True))
    return keras.tree.map_structure(value_of, wanted)


def calls_between(inputs: Any, outputs: Any, known: set[int] | None = None) -> list[Call]:
    """Return the calls that lead from `inputs` to `outputs`, in an order that can be run.

    The search also stops at the tensors whose ids are in `known`, and it adds to that set the ids
    of all the tensors that it meets.
    """
    known = set() if known is None else known
    known |= ids_of(inputs)
    calls, waiting = [], symbolic_tensors(outputs)[::-1]
    while waiting:
        if id(waiting[-1]) in known:
            waiting.pop()
            continue
        call = producer_of(waiting[-1])
        if missing := [x for x in symbolic_tensors(call.arguments) if id(x) not in known]:
            waiting += missing[::-1]
        else:
            calls.append(call)
            known |= {id(waiting.pop()), *map(id, call.outputs)}
    return calls


def needed_calls(calls: Sequence[Call], wanted: Any, known: Set[int] = frozenset()) -> list[Call]:
    """Return the calls that it takes to compute `wanted` from the tensors whose ids are `known`.

    Where two calls give one tensor, the later call is chosen.
    """
    needed, chosen = ids_of(wanted) - known, []
    for call in reversed(calls):
        if needed & ids_of(call.outputs):
            needed = (needed - ids_of(call.outputs)) | (ids_of(call.arguments) - known)
            chosen.append(call)
    return chosen[::-1]


def readers_of(calls: Sequence[Call]) -> dict[int, list[Call]]:
    """Return the calls that read each symbolic tensor, by its id."""
    readers = collections.defaultdict(list)
    for call in calls:
        for tensor in symbolic_tensors(call.arguments):
            readers[id(tensor)].append(call)
    return readers


class Recorder:
    """Records the calls that `replay` makes, when it is passed as the `call` argument.

    It keeps the model's own order, which matters because some layers take the mask off their input.
    """

    def __init__(self, inputs: Any) -> None:
        self.calls: list[Call] = []
        self.inputs, self.known = inputs, set[int]()

    def __call__(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.include(operation(*args, **kwargs))

    def include(self, outputs: Any) -> Any:
        """Record all the calls behind `outputs`, even those for masks, and return `outputs`."""
        self.calls += calls_between(self.inputs, outputs, self.known)
        return outputs


class UniqueNames:
    """Makes names unique, by adding a number to any that has been taken before."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        free = next(each for each in itertools.chain([name], numbered) if each not in self._taken)
        self._taken.add(free)
        return free


def name_uniquely(inputs: Any, outputs: Any) -> None:
    """Rename operations whose names clash, as they may once nested models have been flattened."""
    names = UniqueNames()
    for tensor in symbolic_tensors(inputs):
        names.take(tensor.name)
    # The last layer keeps its name, since losses and metrics may be keyed by it.
    calls = calls_between(inputs, outputs)
    for operation in {id(call.operation): call.operation for call in calls[-1:] + calls}.values():
        operation.name = names.take(operation.name)


def _takes_training(operation: Any) -> bool:
    """Return whether `training` can be passed. Some layers refuse it in `compute_output_spec`."""
    symbolic = inspect.signature(operation.compute_output_spec).parameters.values()
    is_accepted = any(each.name == "training" or each.kind is each.VAR_KEYWORD for each in symbolic)
    return is_accepted and "training" in inspect.signature(operation.call).parameters


def _rank_and_dtype(tensor: Tensor) -> tuple[int, str]:
    """Return what a nested model would adjust in an input. Layers cast floats themselves."""
    return len(tensor.shape), "float" if "float" in tensor.dtype else tensor.dtype


def has_text_preprocessor(model: keras.Model) -> bool:
    """Return whether `model` is a KerasHub task whose preprocessor cannot join a graph."""
    preprocessor = getattr(model, "preprocessor", None)
    is_task = is_hub_task(model) and isinstance(preprocessor, keras.Layer)
    has_tokenizer = getattr(preprocessor, "tokenizer", None) is not None
    return is_task and (has_tokenizer or not hasattr(preprocessor, "image_converter"))


def with_preprocessing(model: keras.Model) -> keras.Model:
    """Return a model that shares the layers of `model`, and takes what its `predict` takes.

    A KerasHub task keeps its preprocessing outside its graph, where only `predict` runs it. Any
    other model is returned as it is.
    """
    if not is_hub_task(model):
        return model
    preprocessor = model.preprocessor if isinstance(model.preprocessor, keras.Layer) else None
    activation = logits_for(model)
    if preprocessor is None and activation is None:
        return model
    if has_text_preprocessor(model):
        raise ValueError(
            f"{type(preprocessor).__name__} cannot become part of a graph. Set "
            "`model.preprocessor = None`, and preprocess the inputs yourself."
        )
    graph = keras.Model(model.input, model.output, name=f"{model.name}_graph")
    converter = preprocessor and preprocessor.image_converter
    if converter:
        inputs = keras.Input((None, None, model.input_shape[-1]), name="images")
        outputs = graph(converter(inputs))
    else:
        outputs = graph(inputs := new_inputs(model))
    if activation:
        outputs = Logits(activation, name="logits")(outputs)
    return keras.Model(inputs, outputs, name=model.name)


def padding_masks(
    calls: Sequence[Call], known: Mapping[int, Tensor] | None = None
) -> dict[int, Tensor]:
    """Return the symbolic `(batch, length)` mask of each sequence that has one, by its id.

    The first of these that exists is taken: a mask in `known`; one that the sequence's layer was
    given, as a transformer is given `padding_mask`; the one that Keras carries; and that of an
    earlier sequence, which is needed because `x + y` drops Keras's mask.
    """
    masks = dict(known or {})
    for call in calls:
        inputs = symbolic_tensors(call.arguments)
        earlier = [masks.get(id(x), mask_of(x)) for x in inputs if len(x.shape) == 3]
        keeps_length = is_addition(call.operation) or getattr(
            call.operation, "supports_masking", False
        )
        for output in (each for each in call.outputs if len(each.shape) == 3):
            inherited = earlier if keeps_length or output.shape[1] is not None else []
            candidates = [*mask_arguments(call), mask_of(output), *inherited]
            for mask in (each for each in candidates if is_mask_for(each, output)):
                masks.setdefault(id(output), mask)
    return masks


def is_mask_for(mask: Any, sequence: Tensor) -> bool:
    """Return whether `mask` has a value for each position of `(batch, length, channels)`."""
    is_symbolic = isinstance(mask, keras.KerasTensor)
    return is_symbolic and len(sequence.shape) == 3 and mask.shape[1:] == sequence.shape[1:2]


def mask_arguments(call: Call) -> list[Any]:
    """Return the arguments of a layer's call whose names end in "mask"."""
    if not isinstance(call.operation, keras.Layer):
        return []
    args, kwargs = call.arguments
    named = (
        dict(zip(inspect.signature(call.operation.call).parameters, args, strict=False)) | kwargs
    )
    return [value for name, value in named.items() if name.endswith("mask")]
