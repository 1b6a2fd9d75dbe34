"""Functional graphs, rewired around their own layers."""

import warnings
from typing import Any

import keras

from keras_boostres._backend.keras_internals import calls_of
from keras_boostres._conversion.copies import rewired
from keras_boostres._typing import Tensor
from keras_boostres.graphs.replay import new_inputs
from keras_boostres.graphs.residuals import ResidualFinder


def with_layer(model: keras.Model, old: keras.Layer, new: keras.Layer) -> keras.Model:
    """Return the model with one of its layers replaced."""

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (new if operation is old else operation)(*args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Inside another model")  # as it was before
        if isinstance(model, keras.Sequential):
            layers = [new if layer is old else layer for layer in model.layers]
            return keras.Sequential([new_inputs(model), *layers], model.trainable, model.name)
        return rewired(model, call)


def first_branches(model: keras.Model, stages: int) -> keras.Model:
    """Return the model with only its first residual additions."""
    finder, additions = ResidualFinder(), 0

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal additions
        if sides := finder.skip_and_branch(operation, *args, **kwargs):
            additions += 1
            if additions > stages:
                return sides[0]
        return finder.call(operation, *args, **kwargs)

    return rewired(model, call)


def residual_branches(model: keras.Model) -> tuple[Any, list[Tensor]]:
    """Return the model's input, and the branch that each residual addition computes from it."""
    finder, branches = ResidualFinder(), []
    for operation, (args, kwargs), outputs in calls_of(model):
        if sides := finder.skip_and_branch(operation, *args, **kwargs):
            branches.append(sides[1])
        finder.note(operation, (args, kwargs), outputs)
    return model.input, branches
