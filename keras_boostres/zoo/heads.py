"""The heads that residual models end in. They stay in float32 under mixed precision."""

import keras

from keras_boostres._typing import Tensor
from keras_boostres.layers import SharedHead
from keras_boostres.layers.shared_head import ModuleWeights, ReadOut, loss_weights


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
    distillation: float = 0.0,
    name: str = "read_out",
) -> Tensor:
    logits = SharedHead(units, trainable=not frozen, dtype="float32", name="head")(features)
    weights = loss_weights(module_weights, len(features))
    return ReadOut(activation, weights, distillation, dtype="float32", name=name)(logits)
