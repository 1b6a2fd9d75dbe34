"""Functional graphs, rewired around their own layers."""

import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_boostres._utils.typing import Tensor
from keras_boostres.graphs.replay import new_inputs
from keras_boostres.graphs.residuals import ResidualFinder


def with_layer(model: keras.Model, old: keras.Layer, new: keras.Layer) -> keras.Model:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Inside another model")  # as it was before
        if isinstance(model, keras.Sequential):
            layers = [new if layer is old else layer for layer in model.layers]
            return keras.Sequential([new_inputs(model), *layers], name=model.name)
        return keras.models.clone_model(
            _uncompiled(model), clone_function=lambda layer: new if layer is old else layer
        )


def first_branches(model: keras.Model, stages: int) -> keras.Model:
    """The model with only its first residual additions."""
    return _rewired(model, lambda branches: len(branches) <= stages)[0]


def residual_branches(model: keras.Model) -> tuple[Any, list[Tensor]]:
    """A symbolic input, and the branch that each residual addition computes from it."""
    rewired, branches = _rewired(model, lambda branches: True)
    return rewired.input, branches


def _rewired(
    model: keras.Model, keeps_last: Callable[[list[Tensor]], bool]
) -> tuple[keras.Model, list[Tensor]]:
    finder, branches = ResidualFinder(), []

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if sides := finder.skip_and_branch(operation, *args, **kwargs):
            branches.append(sides[1])
            if not keeps_last(branches):
                return sides[0]
        return finder.call(operation, *args, **kwargs)

    rewired = keras.models.clone_model(
        _uncompiled(model), clone_function=lambda same: same, call_function=call
    )
    return rewired, branches


def _uncompiled(model: keras.Model) -> keras.Model:
    return keras.Model(model.input, model.output, name=model.name)
