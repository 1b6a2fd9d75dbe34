"""Finds the residual additions of a functional graph while it is being cloned."""

from typing import Any

import keras

from keras_boostres._utils.typing import Tensor
from keras_boostres.layers import ShrinkageAdd


class ResidualFinder:
    """Run each operation through `call`, in order; ask `skip_and_branch` before you do."""

    def __init__(self) -> None:
        self._kernels: list[int] = []  # how many each call holds
        # Tensors are kept, so that their ids stay unique.
        self._upstream: dict[int, tuple[Tensor, frozenset[int]]] = {}

    def call(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        upstream = frozenset().union(*map(self._calls_behind, symbolic_tensors([args, kwargs])))
        kernels = sum(len(w.shape) > 1 for w in getattr(operation, "weights", []))
        calls = upstream | {self._new_call(kernels)}
        self._upstream |= {id(tensor): (tensor, calls) for tensor in symbolic_tensors(outputs)}
        return outputs

    def skip_and_branch(self, operation: Any, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
        """The two sides of a residual addition, or None if `operation` is not one."""
        sides = symbolic_tensors([args, kwargs])
        if isinstance(operation, ShrinkageAdd):
            return sides
        # The layer and the operation behind `x + y` share this name; only the layer is public.
        is_sum = type(operation).__name__ == "Add" and len(sides) == 2
        if not is_sum or sides[0].shape != sides[1].shape:
            return None
        first, second = map(self._calls_behind, sides)
        if not first & second:
            return None
        # Since the fork, the skip has met fewer kernels: none, or a projection.
        depths = [
            (sum(self._kernels[call] for call in own), bool(own))
            for own in (first - second, second - first)
        ]
        if depths[0] == depths[1]:
            return None
        return sides if depths[0] < depths[1] else sides[::-1]

    def _calls_behind(self, tensor: Tensor) -> frozenset[int]:
        if id(tensor) not in self._upstream:  # an input of the model
            self._upstream[id(tensor)] = (tensor, frozenset({self._new_call(0)}))
        return self._upstream[id(tensor)][1]

    def _new_call(self, kernels: int) -> int:
        self._kernels.append(kernels)
        return len(self._kernels) - 1


def symbolic_tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]
