"""Copies of layers and models."""

from typing import Any, TypeVar

import keras

Layer = TypeVar("Layer", bound=keras.Layer)


def rebuilt(layer: Layer, **changes: Any) -> Layer:
    """A new layer from the same config. A user's objective need not be registered for this."""
    kind = type(getattr(layer, "objective", None))
    with keras.saving.custom_object_scope({kind.__name__: kind}):
        return type(layer).from_config({**layer.get_config(), **changes})


def copied(layer: Layer) -> Layer:
    """With the same weights, and no optimizer or loss."""
    copy = rebuilt(layer)
    if not copy.built and (config := layer.get_build_config()):
        copy.build_from_config(config)
    copy.set_weights(layer.get_weights())
    return copy
