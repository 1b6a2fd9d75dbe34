"""The heads that residual models end in. They stay in float32 under mixed precision."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_boostres._utils.checks import check_choice
from keras_boostres._utils.typing import Tensor
from keras_boostres.layers import SharedHead
from keras_boostres.layers.read_out import ReadOut

ModuleWeights = str | Sequence[float]


def plain_head(features: Tensor, units: int, activation: str, *, frozen: bool) -> Tensor:
    return keras.layers.Dense(
        units, activation, trainable=not frozen, dtype="float32", name="head"
    )(features)


def shared_head(
    features: list[Tensor],
    units: int,
    activation: str,
    *,
    frozen: bool,
    module_weights: ModuleWeights,
) -> Tensor:
    logits = SharedHead(units, trainable=not frozen, dtype="float32", name="head")(features)
    weights = _loss_weights(module_weights, len(features))
    return ReadOut(activation, weights, dtype="float32", name="read_out")(logits)


def _loss_weights(module_weights: ModuleWeights, modules: int) -> list[float]:
    if isinstance(module_weights, str):
        check_choice("module_weights", module_weights, ["rising", "equal"])
        weights = np.arange(1.0, modules + 1) ** (3 if module_weights == "rising" else 0)
    else:
        weights = np.asarray(module_weights, float)
    if weights.shape != (modules,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"`module_weights` must be 'rising', 'equal' or {modules} non-negative numbers, one a "
            f"module and not all zero. Received: module_weights={module_weights!r}."
        )
    return (weights / weights.sum()).tolist()
