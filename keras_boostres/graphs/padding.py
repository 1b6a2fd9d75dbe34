"""Finds which positions of a graph's sequences are padding."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import Call, mask_of
from keras_boostres._typing import Tensor
from keras_boostres.graphs.residuals import is_addition, symbolic_tensors


def padding_masks(
    calls: Sequence[Call], known: Mapping[int, Tensor] | None = None
) -> dict[int, Tensor]:
    """Return the symbolic `(batch, length)` mask of each sequence that has one, by its id.

    The mask is one that is `known`; or one that the sequence's layer was given, as a transformer
    is given `padding_mask`; or the one that Keras carries; or that of an earlier sequence, since
    `x + y` drops Keras's.
    """
    masks = dict(known or {})
    for call in calls:
        inputs = symbolic_tensors(call.arguments)
        earlier = [masks.get(id(x), mask_of(x)) for x in inputs if len(x.shape) == 3]
        keeps_length = is_addition(call.operation) or getattr(
            call.operation, "supports_masking", False
        )
        for output in (each for each in call.outputs if len(each.shape) == 3):
            inherited = earlier if keeps_length or output.shape[1] is not None else []
            candidates = [*mask_arguments(call), mask_of(output), *inherited]
            for mask in (each for each in candidates if fits(each, output)):
                masks.setdefault(id(output), mask)
    return masks


def fits(mask: Any, sequence: Tensor) -> bool:
    """Whether `mask` has one value for each position of a `(batch, length, channels)` tensor."""
    is_symbolic = isinstance(mask, keras.KerasTensor)
    return is_symbolic and len(sequence.shape) == 3 and mask.shape[1:] == sequence.shape[1:2]


def mask_arguments(call: Call) -> list[Any]:
    """Return the arguments of a layer's call whose names end in "mask"."""
    if not isinstance(call.operation, keras.Layer):
        return []
    args, kwargs = call.arguments
    named = (
        dict(zip(inspect.signature(call.operation.call).parameters, args, strict=False)) | kwargs
    )
    return [value for name, value in named.items() if name.endswith("mask")]
