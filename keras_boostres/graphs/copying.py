"""Copies a model's layers, with a `ShrinkageAdd` in place of each residual addition."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._utils.copies import rebuilt
from keras_boostres._utils.keras_internals import layers_within
from keras_boostres.graphs.replay import has_graph
from keras_boostres.graphs.residuals import ResidualFinder
from keras_boostres.layers import ShrinkageAdd


class BoostingCopier:
    """What is frozen in `model` is frozen in the copy, and so is the theta of a frozen block."""

    def __init__(self, model: keras.Model, theta_bounds: Sequence[float] | None) -> None:
        self.theta_bounds, self.additions = theta_bounds, 0
        frozen = (layer for layer in layers_within(model) if not layer.trainable)
        self._frozen = {id(inner) for layer in frozen for inner in layers_within(layer)}
        self._copies: dict[int, tuple[keras.Layer, keras.Layer]] = {}  # (original, copy)
        self._is_in_frozen_block = False

    def layer(self, operation: Any, name: str | None = None) -> Any:
        # A Lambda has no weights, and Keras will not rebuild its function from a config.
        if not isinstance(operation, keras.Layer) or isinstance(operation, keras.layers.Lambda):
            return operation
        if id(operation) not in self._copies:
            copy = rebuilt(operation, name=name or operation.name)
            if id(operation) in self._frozen:
                copy.trainable = False
            self._copies[id(operation)] = (operation, copy)
        return self._copies[id(operation)][1]

    def call(
        self, finder: ResidualFinder, name: str, operation: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a copied operation; for a residual addition, a `ShrinkageAdd` of this name."""
        sides = finder.skip_and_branch(operation, *args, **kwargs)
        if sides is None or isinstance(operation, ShrinkageAdd):
            outputs = finder.call(operation, *args, **kwargs)
            if getattr(operation, "weights", None):
                self._is_in_frozen_block = not operation.trainable
            return outputs
        self.additions += 1
        add = ShrinkageAdd(
            theta_bounds=self.theta_bounds,
            trainable=getattr(operation, "trainable", not self._is_in_frozen_block),  # `+` has none
            dtype=getattr(operation, "dtype_policy", None),
            name=name,
        )
        return finder.call(add, sides)

    def nested(self, operation: Any) -> Any:
        """A copy that keeps its nested models."""
        if not has_graph(operation):
            return self.layer(operation)
        finder, names = ResidualFinder(), UniqueNames()

        def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            # One Add layer may serve several blocks; each needs a theta, and a name, of its own.
            return self.call(finder, names.take(operation.name), operation, *args, **kwargs)

        if isinstance(operation, keras.Sequential):
            copy = keras.models.clone_model(operation, clone_function=self.nested)
        else:
            copy = keras.models.clone_model(
                operation, clone_function=self.nested, call_function=call
            )
        if id(operation) in self._frozen:
            copy.trainable = False
        return copy

    def copy_weights(self) -> None:
        for original, copy in self._copies.values():
            copy.set_weights(original.get_weights())
            for layer in layers_within(copy):
                if hasattr(layer, "finalize_state"):  # Normalization caches its weights
                    layer.finalize_state()


class UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        free = next(each for each in itertools.chain([name], numbered) if each not in self._taken)
        self._taken.add(free)
        return free
