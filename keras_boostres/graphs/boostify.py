"""Shrinkage for a user's own ResNet."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres.graphs.residuals import ResidualFinder
from keras_boostres.layers import ShrinkageAdd


def boostify(model: keras.Model, *, theta_bounds: Sequence[float] | None = None) -> keras.Model:
    """A copy of a functional ResNet with a `ShrinkageAdd` at every residual addition.

    The copy has the same weights and every theta at 0, so it predicts the same until it is
    trained. An addition is residual when its two inputs, of one shape, fork from one tensor and
    one of them, the skip, has met fewer kernels since. Other additions stay as they are. Nested
    functional models are searched too, but not the inside of a layer's `call`.

    Args:
        model: A functional or Sequential model. It is left unchanged.
        theta_bounds: The interval that each theta stays in. Defaults to `(0, 1)`.

    Example:
        >>> kb.boostify(kb.zoo.resnet20()).count_params()
        274451
    """
    if not _has_graph(model):
        raise ValueError(
            "boostify takes a functional or Sequential model, whose graph it can read. "
            f"Received: {type(model).__name__}."
        )
    copier = _BoostingCopier(theta_bounds)
    boosted = copier.copy(model)
    if not copier.additions:
        raise ValueError(
            f"{model.name!r} has no residual addition left to boost: no `Add` or `+` whose two "
            "inputs fork from one tensor, one through more kernels than the other."
        )
    for original, copy in copier.layers.values():
        copy.set_weights(original.get_weights())
    return boosted


def _has_graph(model: Any) -> bool:
    return isinstance(model, keras.Function | keras.Sequential)


class _BoostingCopier:
    def __init__(self, theta_bounds: Sequence[float] | None) -> None:
        self.theta_bounds = theta_bounds
        self.layers: dict[int, tuple[keras.Layer, keras.Layer]] = {}  # (original, copy)
        self.additions = 0

    def copy(self, operation: Any) -> Any:
        if isinstance(operation, keras.Sequential):
            return keras.models.clone_model(operation, clone_function=self.copy)
        if _has_graph(operation):
            return self._copy_graph(operation)
        if not isinstance(operation, keras.Layer):
            return operation  # stateless
        if id(operation) not in self.layers:
            copy = type(operation).from_config(operation.get_config())
            self.layers[id(operation)] = (operation, copy)
        return self.layers[id(operation)][1]

    def _copy_graph(self, model: keras.Model) -> keras.Model:
        finder = ResidualFinder()
        names: set[str] = set()

        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            sides = finder.skip_and_branch(operation, *args, **kwargs)
            if sides is None or isinstance(operation, ShrinkageAdd):
                return finder.call(operation, *args, **kwargs)
            self.additions += 1
            # One Add layer may serve several blocks; each needs a theta, and a name, of its own.
            name = operation.name + (f"_{self.additions}" if operation.name in names else "")
            names.add(name)
            dtype = getattr(operation, "dtype_policy", None)
            add = ShrinkageAdd(theta_bounds=self.theta_bounds, dtype=dtype, name=name)
            return finder.call(add, sides)

        return keras.models.clone_model(model, clone_function=self.copy, call_function=call)
