"""Walks a functional model operation by operation, through the models nested in it."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_boostres._utils.keras_internals import run_graph


class Call(NamedTuple):
    operation: Any
    arguments: Any  # (args, kwargs)
    outputs: Any


def has_graph(model: Any) -> bool:
    return isinstance(model, keras.Function | keras.Sequential)


def new_inputs(model: keras.Model) -> Any:
    """Like the model's own, with a free batch size."""
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return keras.tree.map_structure(
        lambda x: keras.Input(x.shape[1:], dtype=x.dtype, name=x.name), inputs
    )


def replay(model: Any, inputs: Any, call: Callable[..., Any], training: bool | None = None) -> Any:
    """The outputs, with `call(operation, *args, **kwargs)` for each operation that is no graph."""

    def visit(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if has_graph(operation):
            inner = args[0] if args else kwargs["inputs"]
            return replay(operation, inner, call, kwargs.get("training", training))
        if training is not None and "training" in inspect.signature(operation.call).parameters:
            kwargs["training"] = training
        return call(operation, *args, **kwargs)

    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            inputs = visit(layer, inputs)
        return inputs
    outputs = run_graph(model, inputs, visit)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs
