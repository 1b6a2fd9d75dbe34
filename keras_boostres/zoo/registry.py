"""The registry that finds a model's builder by its name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_boostres._checks import check_choice, check_keys

Builder = TypeVar("Builder", bound=Callable[..., keras.Model])

_builders: dict[str, Callable[..., keras.Model]] = {}


def register(builder: Builder) -> Builder:
    """Add a function that builds a model to the zoo, under the function's own name.

    Args:
        builder: A function that returns a Keras model. A recipe calls it with `input_shape` and
            `num_classes`.

    Example:
        ```py
        @kb.zoo.register
        def resnet56(**options):
            return kb.zoo.resnet(56, **options)
        ```
    """
    if builder.__name__ in _builders:
        raise ValueError(f"The zoo already has a model named {builder.__name__!r}.")
    _builders[builder.__name__] = builder
    return builder


def list_models() -> list[str]:
    """Return the names that `create` accepts.

    Example:
        >>> "resnet18" in kb.zoo.list_models()
        True
    """
    return sorted(_builders)


def create(name: str, **overrides: Any) -> keras.Model:
    """Build a model of the zoo by its name.

    Args:
        name: One of `list_models()`.
        **overrides: The arguments of that model's builder.

    Example:
        >>> kb.zoo.create("resnet", depth=8, num_classes=3).output_shape
        (None, 3)
    """
    check_choice("name", name, list_models())
    parameters = inspect.signature(_builders[name]).parameters
    if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
        check_keys(f"{name} option", overrides, parameters)
    return _builders[name](**overrides)
