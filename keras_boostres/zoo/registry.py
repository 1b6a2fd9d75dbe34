"""Builders by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_boostres._checks import check_choice, check_keys

Builder = TypeVar("Builder", bound=Callable[..., keras.Model])

_builders: dict[str, Callable[..., keras.Model]] = {}


def register(builder: Builder) -> Builder:
    """Add a function that builds a model to the zoo, under its own name. Use as a decorator."""
    if builder.__name__ in _builders:
        raise ValueError(f"The zoo already has a model named {builder.__name__!r}.")
    _builders[builder.__name__] = builder
    return builder


def list_models() -> list[str]:
    """The names that `create` accepts."""
    return sorted(_builders)


def create(name: str, **overrides: Any) -> keras.Model:
    """Build the zoo's model `name`, passing `overrides` to its builder.

    Example:
        >>> kb.zoo.create("resnet20", num_classes=3).output_shape
        (None, 3)
    """
    check_choice("name", name, list_models())
    parameters = inspect.signature(_builders[name]).parameters
    if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
        check_keys(f"{name} option", overrides, parameters)
    return _builders[name](**overrides)
