"""Copies layers and models whole, including all that their configs leave out."""

import collections
import dataclasses
import functools
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_boostres._backend import keras_internals as internals
from keras_boostres._backend.keras_internals import private

Layer = TypeVar("Layer", bound=keras.Layer)

_HALF_PRECISION = ("float16", "bfloat16")
# Objects whose attributes may lead to a layer or a variable. All others are shared by the copy.
_HOLDERS = (
    keras.random.SeedGenerator,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
    keras.DTypePolicy,
    types.SimpleNamespace,
)


def copied(layer: Layer, *, in_float32: bool = False) -> Layer:
    """Return a whole copy of a layer or model, with weights of its own and not compiled.

    The layer needs no `get_config`. With `in_float32`, the copy has float32 for half precision.
    """
    return (_WideningCopier() if in_float32 else Copier())(layer)


def rewired(model: Layer, call: Callable[..., Any]) -> Layer:
    """Return a new graph of the same layers, made by `call(operation, ...)` for each node."""
    return _Rewirer(model, call)(model)


def rebuilt(layer: Layer, **changes: Any) -> Layer:
    """Return a new, untrained layer from the same config. Its objective need not be registered."""
    kind = type(getattr(layer, "objective", None))
    with keras.saving.custom_object_scope({kind.__name__: kind}):
        return type(layer).from_config({**layer.get_config(), **changes})


def guard_saving(model: keras.Model) -> None:
    """Make `model.save` raise an error where it would write a file that cannot be loaded.

    This is for a model that is made of another's inner layers. A layer that is only ever built by
    its owner, as those of KerasHub's ViT are, may have a config that its own constructor rejects.
    """
    model.get_config = types.MethodType(_config_that_loads, model)


class NestingWarning(UserWarning):
    """A model behaves otherwise inside another. A copy of the outer model does not repeat it."""


class Copier:
    """Copies layers attribute by attribute, as `copy.deepcopy` would if Keras let it.

    Keras copies through a layer's config, which loses whatever is not in one: lookup tables, ties
    between layers, what is frozen, and layers that have no config. Here each object is copied once,
    however it is reached, so what the original shares within itself the copy shares too.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id; keeping the original keeps it unique
        self._tensors: dict[int, Any] = {}  # the copies of the current graph's symbolic tensors

    def __call__(self, value: Any) -> Any:
        """Return the copy of a layer, of a variable, or of anything that holds them."""
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, keras.KerasTensor):
            return self._tensors.get(id(value), value)
        if isinstance(value, keras.Variable):
            return self._variable(value)
        if isinstance(value, keras.layers.InputLayer):
            return self._remember(value, rebuilt(value, dtype=self.dtype_for(value.dtype)))
        if isinstance(value, private("Functional")):
            with warnings.catch_warnings(action="ignore", category=NestingWarning):
                return self._graph(value)
        is_part = isinstance(value, (private("KerasSaveable"), private("Tracker"), *_HOLDERS))
        if is_part or _is_dataclass_instance(value):
            return self._object(value)
        if isinstance(value, list | dict | set | tuple):
            return self._container(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        if type(value).__name__ == "TrackableReference":  # an entry of a TensorFlow checkpoint
            return type(value)(value.name, self(value.ref))
        return value

    def _remember(self, original: Any, copy: Any) -> Any:
        """Let `copy` stand for `original` from now on, and return it."""
        self._copies[id(original)] = (original, copy)
        return copy

    def caller_for(self, graph: keras.Model) -> Any:
        """Return what calls each copied operation of `graph`. A subclass rewires graphs with it."""
        return operator.call

    def changes(self, graph: keras.Model) -> bool:
        """Return whether `caller_for` may change the graph."""
        return False

    def dtype_for(self, dtype: str) -> str:
        """Return the dtype of a variable's or an input's copy."""
        return dtype

    def _object(self, original: Any) -> Any:
        base: Any = types.SimpleNamespace if isinstance(original, types.SimpleNamespace) else object
        copy = self._remember(original, base.__new__(type(original)))
        state = internals.lasting_state(original)
        vars(copy).update({name: self(value) for name, value in state.items()})
        internals.finish_copy(copy)
        return copy

    def _variable(self, original: keras.Variable) -> keras.Variable:
        copy = self._object(original)
        internals.hold_own_value(copy, original, self.dtype_for(original.dtype))
        return copy

    def _container(self, original: Any) -> Any:
        kind: Any = type(original)
        if isinstance(original, tuple):
            items = [self(item) for item in original]
            if all(new is old for new, old in zip(items, original, strict=True)):
                return original
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        copy = self._remember(original, kind.__new__(kind))
        # The methods of the base classes go around Keras's tracking, which is copied as it stands.
        if isinstance(original, list):
            list.extend(copy, map(self, original))
        elif isinstance(original, set):
            # Keras keeps what a layer tracks in sets of ids.
            ids = {each for each in original if type(each) is int and each in self._copies}
            set.update(copy, map(self, set(original) - ids))
            set.update(copy, (id(self._copies[each][1]) for each in ids))
        else:
            base: Any = collections.OrderedDict if hasattr(kind, "move_to_end") else dict
            for key, value in original.items():
                base.__setitem__(copy, self(key), self(value))
            if isinstance(original, collections.defaultdict):
                copy.default_factory = original.default_factory
        for name, value in getattr(original, "__dict__", {}).items():
            vars(copy)[name] = self(value)
        return copy

    def _function(self, original: types.FunctionType) -> types.FunctionType:
        """Copy a function if it refers to a layer or variable, as a Lambda's may to tie weights."""

        def is_state(value: Any) -> bool:
            owner = value.__self__ if isinstance(value, types.MethodType) else value
            return isinstance(owner, keras.Layer | keras.Variable)

        cells = original.__closure__ or ()
        names = [n for n in original.__code__.co_names if is_state(original.__globals__.get(n))]
        held = [is_state(_content(cell)) for cell in cells]
        if not (names or any(held) or any(map(is_state, original.__defaults__ or ()))):
            return original
        self._remember(original, original)  # in case it leads back to itself
        scope = original.__globals__
        copy = types.FunctionType(
            original.__code__,
            scope | {name: self(scope[name]) for name in names} if names else scope,
            original.__name__,
            self(original.__defaults__),
            tuple(
                types.CellType(self(cell.cell_contents)) if is_held else cell
                for cell, is_held in zip(cells, held, strict=True)
            ),
        )
        copy.__kwdefaults__ = original.__kwdefaults__
        vars(copy).update(self(vars(original)))
        return self._remember(original, copy)

    def _graph(self, original: keras.Model) -> keras.Model:
        """Copy a functional model, by calling the copies of its operations on new inputs."""
        kind = type(original)
        # A class that builds its own graph would load a saved copy without the changes.
        is_unsaveable = self.changes(original) and not internals.is_saved_as_a_graph(kind)
        if is_unsaveable and not _has_own_behaviour(kind):
            kind, is_unsaveable = private("Functional"), False
        copy = self._remember(original, keras.Layer.__new__(kind))
        call, outer, self._tensors = self.caller_for(original), self._tensors, {}
        for tensor in original.inputs:
            self._tensors[id(tensor)] = self(internals.producer_of(tensor).operation).output
        for operation, arguments, outputs in internals.calls_of(original):
            args, kwargs = keras.tree.map_structure(self, arguments)
            results = keras.tree.flatten(call(self(operation), *args, **kwargs))
            self._tensors |= dict(zip(map(id, outputs), results, strict=True))
        inputs, outputs = keras.tree.map_structure(self, (original.input, original.output))
        internals.start_graph(copy, inputs, outputs, original, self)
        if kind is type(original):
            for name, value in internals.added_state(original, copy).items():
                setattr(copy, name, self(value))
        if is_unsaveable:
            copy.get_config = functools.partial(_refuse_to_save, kind)
        self._tensors = outer
        return copy


class _Rewirer(Copier):
    """Copies one model's graph, and shares its layers and variables with the copy."""

    def __init__(self, model: keras.Layer, call: Callable[..., Any]) -> None:
        super().__init__()
        self._model, self._call = model, call

    def __call__(self, value: Any) -> Any:
        is_shared = isinstance(value, keras.Operation | keras.Variable) and value is not self._model
        if is_shared and not isinstance(value, keras.layers.InputLayer):
            return value
        return super().__call__(value)

    def caller_for(self, graph: keras.Model) -> Any:
        return self._call

    def changes(self, graph: keras.Model) -> bool:
        return True


class _WideningCopier(Copier):
    """Copies in float32 whatever is in half precision."""

    def dtype_for(self, dtype: str) -> str:
        return "float32" if dtype in _HALF_PRECISION else dtype

    def __call__(self, value: Any) -> Any:
        if isinstance(value, keras.DTypePolicy) and value.compute_dtype in _HALF_PRECISION:
            mode = value.quantization_mode
            return keras.dtype_policies.get(f"{mode}_from_float32" if mode else "float32")
        # Casts, and some layers, hold their dtype as a string.
        return self.dtype_for(value) if isinstance(value, str) else super().__call__(value)


def _has_own_behaviour(kind: type) -> bool:
    steps = ("call", "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")
    return any(getattr(kind, step) is not getattr(private("Functional"), step) for step in steps)


def _refuse_to_save(kind: type) -> None:
    raise NotImplementedError(
        f"{kind.__name__} builds its own graph, so a .keras file of this changed copy would load "
        "without the changes. Use `save_weights`, and convert again before `load_weights`."
    )


def _config_that_loads(model: keras.Model) -> dict[str, Any]:
    kinds = {type(layer).__name__: type(layer) for layer in internals.layers_within(model)}
    for layer in (each for each in model.layers if not type(each).__module__.startswith("keras.")):
        try:
            with keras.saving.custom_object_scope(kinds):
                rebuilt(layer)
        except (TypeError, ValueError) as error:
            raise NotImplementedError(
                f"Keras could not load {type(layer).__name__} from its config. Export this model, "
                "or save the one that it was made from and convert that again after loading."
            ) from error
    return type(model).get_config(model)


def _is_dataclass_instance(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and hasattr(value, "__dict__")


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the name has no value yet
        return None
