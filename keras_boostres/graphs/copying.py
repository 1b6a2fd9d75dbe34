"""Copies a model, with a `ShrinkageAdd` in place of each residual addition."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import graph_of
from keras_boostres._conversion.copies import Copier
from keras_boostres._typing import Tensor
from keras_boostres.graphs.residuals import ResidualFinder, count_kernels, is_addition
from keras_boostres.layers import ShrinkageAdd


class BoostingCopier(Copier):
    """Boosts a model's graph and those nested in it. The theta of a frozen block is frozen.

    A graph that a layer keeps to itself is copied as it is, since that layer's config would not
    record a change.
    """

    def __init__(self, model: keras.Model, theta_bounds: Sequence[float] | None) -> None:
        super().__init__()
        self.theta_bounds, self.additions = theta_bounds, 0
        self._graphs = {id(graph) for graph in _graphs_with_additions(model)}
        self._is_in_frozen_block = False

    def changes(self, graph: keras.Model) -> bool:
        return id(graph) in self._graphs

    def caller_for(self, graph: keras.Model) -> Any:
        if not self.changes(graph):
            return super().caller_for(graph)
        finder, names = ResidualFinder(), UniqueNames()

        def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            sides = finder.skip_and_branch(operation, *args, **kwargs)
            if sides and not isinstance(operation, ShrinkageAdd) and "float" in sides[0].dtype:
                self.additions += 1
                # One Add layer may serve several blocks; each needs a theta and a name of its own.
                return finder.call(self._like(operation, sides, names.take(operation.name)), sides)
            if count_kernels(operation):
                self._is_in_frozen_block = not operation.trainable_weights
            return finder.call(operation, *args, **kwargs)

        return call

    def _like(self, addition: Any, sides: list[Tensor], name: str) -> ShrinkageAdd:
        """Return a `ShrinkageAdd` with the dtype and the masking of an `Add` layer or of `+`."""
        if isinstance(addition, keras.Layer):
            options = {
                "trainable": addition.trainable,
                "dtype": addition.dtype_policy,
                "activity_regularizer": addition.activity_regularizer,
            }
        else:
            dtype = keras.backend.result_type(*(side.dtype for side in sides))
            options = {
                "trainable": not self._is_in_frozen_block,
                "dtype": f"mixed_{dtype}" if dtype in ("float16", "bfloat16") else dtype,
                "keep_mask": False,
            }
        return ShrinkageAdd(theta_bounds=self.theta_bounds, name=name, **options)


class UniqueNames:
    """Hands out each name once, and then with a number."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        free = next(each for each in itertools.chain([name], numbered) if each not in self._taken)
        self._taken.add(free)
        return free


def _graphs_with_additions(layer: Any) -> list[keras.Model]:
    """Return the graphs, this one and those nested in it, that have an addition at any depth."""
    if (graph := graph_of(layer)) is None:
        return []
    nested = [each for operation in graph.operations for each in _graphs_with_additions(operation)]
    return [graph, *nested] if nested or any(map(is_addition, graph.operations)) else []
