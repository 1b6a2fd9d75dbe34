"""GrowNet's weak learners, applied to `[features, hidden]` or to `[features]`."""

import functools
from typing import Any

import keras
from keras import ops

from keras_boostres._typing import Tensor


def dense_learner(
    units: int, depth: int, dropout: float, dtype: Any, inputs: list[Tensor]
) -> Tensor:
    dense = functools.partial(keras.layers.Dense, units, dtype=dtype)

    def activated(x: Tensor) -> Tensor:
        return keras.layers.Dropout(dropout, dtype=dtype)(ops.relu(x)) if dropout else ops.relu(x)

    # One product an input: on their concatenation, the features would get a gradient too.
    features, *passed = inputs
    x = sum((dense(use_bias=False)(hidden) for hidden in passed), dense()(features))
    if depth == 1:
        return activated(x)
    # The last layer is linear, so that the sum that is passed on does not only grow.
    for _ in range(depth - 1):
        x = dense()(activated(x))
    return x


def own_learner(learner: keras.Layer, units: int, inputs: list[Tensor]) -> Tensor:
    joined = ops.concatenate(inputs, axis=-1)
    hidden = type(learner).from_config(learner.get_config())(joined)
    if hidden.shape != (None, units):
        raise ValueError(
            f"`learner` must map {joined.shape} to (None, hidden_units={units}). "
            f"Its output has the shape {hidden.shape}."
        )
    return hidden
