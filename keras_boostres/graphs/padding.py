"""Finds which positions of a graph's sequences are padding."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._utils.keras_internals import Call, mask_of
from keras_boostres._utils.typing import Tensor
from keras_boostres.graphs.residuals import is_addition, symbolic_tensors


def padding_masks(calls: Sequence[Call]) -> dict[int, Tensor]:
    """Return the symbolic `(batch, length)` mask of each sequence that has one, by its id.

    The mask is one that the sequence's layer was given, as a transformer is given `padding_mask`;
    or the one that Keras carries; or that of an earlier sequence, since `x + y` drops Keras's.
    """
    masks: dict[int, Tensor] = {}
    for call in calls:
        inputs = symbolic_tensors(call.arguments)
        earlier = [masks.get(id(x), mask_of(x)) for x in inputs if len(x.shape) == 3]
        keeps_length = is_addition(call.operation) or getattr(call.operation, "supports_masking", 0)
        for output in (each for each in call.outputs if len(each.shape) == 3):
            inherited = earlier if keeps_length or output.shape[1] is not None else []
            for mask in [*_mask_arguments(call), mask_of(output), *inherited]:
                if isinstance(mask, keras.KerasTensor) and mask.shape[1:] == output.shape[1:2]:
                    masks.setdefault(id(output), mask)
    return masks


def _mask_arguments(call: Call) -> list[Any]:
    if not isinstance(call.operation, keras.Layer):
        return []
    args, kwargs = call.arguments
    named = (
        dict(zip(inspect.signature(call.operation.call).parameters, args, strict=False)) | kwargs
    )
    return [value for name, value in named.items() if name.endswith("mask")]
