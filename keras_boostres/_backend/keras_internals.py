"""Every private name of Keras that this package relies on. Each has a test that names it.

The one exception is a private method of Muon, which `StackedMuon` overrides.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_boostres._typing import Tensor

# Each private name that we import: its module under `keras.src`, and the features that need it.
_PRIVATE_NAMES = {
    "Functional": ("models.functional", "Reading a model's graph"),
    "functional_like_constructor": ("models.functional", "Changing a model's graph"),
    "Trainer": ("models.model", "Copying a model"),
    "KerasSaveable": ("saving.keras_saveable", "Copying a model, or early exit,"),
    "Tracker": ("utils.tracking", "Copying a model"),
    "get_keras_mask": ("backend.common.masking", "Following a model's masks"),
    "set_keras_mask": ("backend.common.masking", "Following a model's masks"),
    "get_data_adapter": ("trainers.data_adapters", "Reading the data for early exit"),
}
# A copy starts in no graph, and has been neither compiled nor trained.
_GRAPH_STATE = ("_inbound_nodes", "_outbound_nodes", "_losses")
_TRAINER_STATE = {
    *("optimizer", "loss", "history", "train_function", "test_function", "predict_function"),
    *("_compile_config", "_compile_loss", "_compile_metrics", "_loss_tracker", "_jax_state"),
    *("_compiled_trainable_state", "_eval_epoch_iterator"),
}


@functools.cache
def private(name: str) -> Any:
    """Import one of `_PRIVATE_NAMES` when it is needed, so that all else works if it has moved."""
    module, feature = _PRIVATE_NAMES[name]
    try:
        return getattr(importlib.import_module(f"keras.src.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{feature} needs keras.src.{module}.{name}, which Keras {keras.__version__} lacks. "
            "Upgrade keras-boostres, or install an earlier Keras."
        ) from error


class Call(NamedTuple):
    """One node of a functional graph."""

    operation: Any
    arguments: Any  # (args, kwargs)
    outputs: list[Tensor]


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layer, and all the layers that it holds at any depth."""
    return layer._flatten_layers()


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers that a layer holds directly."""
    return layer._flatten_layers(include_self=False, recursive=False)


def calls_of(graph: Any) -> list[Call]:
    """Return a functional model's nodes, in the order in which it runs them."""
    levels = sorted(graph._nodes_by_depth.items(), key=lambda level: -level[0])
    return [_as_call(node) for _, nodes in levels for node in nodes if not node.is_input]


def producer_of(tensor: Tensor) -> Call:
    """Return the node that made a symbolic tensor. That of an input has no arguments."""
    operation, index, _ = tensor._keras_history
    return _as_call(operation._inbound_nodes[index])


def _as_call(node: Any) -> Call:
    return Call(node.operation, (node.arguments.args, node.arguments.kwargs), node.outputs)


def graph_of(layer: Any) -> Any:
    """Return the functional model that a layer is, or that a built Sequential runs, or None."""
    inner = layer._functional if isinstance(layer, keras.Sequential) else layer
    return inner if isinstance(inner, keras.Model) and isinstance(inner, keras.Function) else None


def has_graph(model: Any) -> bool:
    """Return whether a model is functional or Sequential, and has no `call` of its own."""
    if graph_of(model) is None:
        return False
    return type(model).call in (private("Functional").call, keras.Sequential.call)


def is_saved_as_a_graph(kind: Any) -> bool:
    """Return whether the config of a functional model of this class lists its nodes."""
    has_own_config = kind.get_config is not private("Functional").get_config
    takes_arguments = bool(inspect.signature(kind.__init__).parameters.keys() - {"self"})
    # Keras 3.13 mistakes a constructor without arguments for that of a functional model.
    return private("functional_like_constructor")(kind) and takes_arguments and not has_own_config


def mask_of(tensor: Tensor) -> Tensor:
    """Return the mask that Keras carries beside a tensor, or None."""
    return private("get_keras_mask")(tensor)


def with_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    """Give a tensor a mask for Keras to carry, unless that is None, and return the tensor."""
    if mask is not None:
        private("set_keras_mask")(tensor, mask)
    return tensor


def numpy_batches(
    data: Any, labels: Any, batch_size: int, weights: Any = None
) -> tuple[Iterator[Any], int | None]:
    """Return the batches that `predict` would read from `data`, and their number if it is known."""
    adapter = private("get_data_adapter")(data, labels, weights, batch_size=batch_size)
    return iter(adapter.get_numpy_iterator()), adapter.num_batches


def take_inputs_as_given(layer: keras.Layer) -> None:
    """Stop Keras from converting a layer's arguments, as it does for a functional model."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def lasting_state(part: Any) -> dict[str, Any]:
    """Return the attributes that a copy of a layer, or of one of its parts, should have."""
    state: Any = {n: [] if n in _GRAPH_STATE else value for n, value in vars(part).items()}
    if not isinstance(part, keras.Model):
        return state
    compiled = [state.pop(name, None) for name in _TRAINER_STATE]
    stale = {id(each) for each in compiled if each is not None}
    # TensorFlow's checkpoints list a layer's attributes a second time.
    for name in state.keys() & {"_self_unconditional_checkpoint_dependencies"}:
        state[name] = [each for each in state[name] if id(each.ref) not in stale]
    for name in state.keys() & {"_self_unconditional_dependency_names"}:
        state[name] = {key: each for key, each in state[name].items() if id(each) not in stale}
    return state


def added_state(graph: keras.Model, blank: keras.Model) -> dict[str, Any]:
    """Return what a functional model holds that `blank`, a newly made one, does not."""
    state = lasting_state(graph) | vars(graph).get("_modules", {})  # PyTorch keeps layers apart
    own = (
        vars(blank).keys() | {"_torch_params", "_modules"} | vars(blank).get("_modules", {}).keys()
    )
    return {n: each for n, each in state.items() if n not in own and not n.startswith("_self_")}


def finish_copy(copy: Any) -> None:
    """Reset what a layer whose attributes were copied must not share, such as its trainer."""
    if isinstance(copy, keras.Model):
        for metric in (copy._metrics if copy.compiled else [])[:]:
            if metric.name in ("loss", "compile_metrics"):
                copy._tracker.untrack(metric)
        private("Trainer").__init__(copy)
        copy.train_function = copy.test_function = copy.predict_function = None
    if isinstance(copy, keras.Layer) and keras.backend.backend() == "torch":
        copy._track_variables()  # PyTorch lists a layer's parameters a second time


def start_graph(
    shell: keras.Model,
    inputs: Any,
    outputs: Any,
    original: keras.Model,
    copy_of: Callable[..., Any],
) -> None:
    """Make `shell` a functional model like `original`, without running its class's constructor."""
    private("Trainer").__init__(shell)
    private("Functional").__init__(shell, inputs, outputs, name=original.name)
    shell._trainable = original.trainable  # the setter would freeze or thaw every layer
    shell._dtype_policy = copy_of(original.dtype_policy)
    shell.activity_regularizer = original.activity_regularizer
    for variable in original._trainable_variables + original._non_trainable_variables:
        shell._tracker.track(copy_of(variable))  # These are its own, and not its layers'.


def hold_own_value(copy: keras.Variable, original: keras.Variable, dtype: str) -> None:
    """Give a variable, whose other attributes were copied, a buffer of its own."""
    copy._dtype = dtype
    copy._initialize(keras.ops.convert_to_tensor(np.array(original.numpy()), dtype))


def take_restored_epoch(model: keras.Model) -> int | None:
    """Return the epoch that BackupAndRestore left on the model, and hide it from later passes."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def loss_and_metrics(model: keras.Model) -> dict[str, Any]:
    """Return the arguments of `compile` by which a model's one output is evaluated."""
    arguments = model._compile_config.config
    chosen = {name: arguments[name] for name in ("loss", "metrics", "weighted_metrics")}
    return {n: next(iter(x.values())) if isinstance(x, dict) else x for n, x in chosen.items()}


def compiled_metrics(model: keras.Model, y: Any, y_pred: Any) -> list[list[keras.Metric]]:
    """Return the `metrics` and the `weighted_metrics` of a compiled model with one output."""
    compiled = model._compile_metrics
    if compiled is None:
        return [[], []]
    if not compiled.built:
        compiled.build(y, y_pred)
    return [
        [metric for group in filter(None, each) for metric in group.metrics]
        for each in (compiled._flat_metrics, compiled._flat_weighted_metrics)
    ]


def after_loading(function: Callable[[], None]) -> Any:
    """Return an object that calls `function` when Keras loads the layer that holds it.

    Keras has no hook for after a layer's weights are loaded. It visits attributes in alphabetical
    order, private ones last, so keep this in a private one, and the weights in public ones.
    """
    methods = {
        "_obj_type": lambda _: "Layer",
        "load_own_variables": lambda self, _: self.function(),
    }
    hook = type("AfterLoading", (private("KerasSaveable"),), methods)()
    hook.function = function
    return hook
