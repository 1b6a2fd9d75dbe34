from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.side_channel import attach
from keras_boostres._checks import check_choice, check_number
from keras_boostres._outputs import LOGITS
from keras_boostres._typing import Config, Shape, Tensor

ModuleWeights = str | Sequence[float]


@keras.saving.register_keras_serializable(package="keras_boostres")
class ReadOut(keras.layers.Layer):
    """Turns a `SharedHead`'s logits into the last module's prediction.

    Args:
        activation: The name of the link from logits to predictions.
        module_weights: Each module's weight in the loss of a `SharedHeadModel`.
        distillation: The part of each earlier module's loss that comes from the last one's
            prediction, and not from the labels.

    Shapes: `(batch, modules, units)` in, `(batch, units)` out.
    """

    def __init__(
        self,
        activation: str,
        module_weights: Sequence[float],
        distillation: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("distillation", distillation, 0, 1, ends="[]")
        self.activation, self.distillation = activation, distillation
        self.module_weights = tuple(module_weights)

    def link(self, logits: Tensor) -> Tensor:
        return keras.activations.get(self.activation)(logits)

    def divergences(self, logits: Tensor) -> Tensor:
        """`(batch, modules)`: how far each read-out is from the last, which stays as it is."""
        last = ops.stop_gradient(logits[:, -1:])
        if self.activation == "sigmoid":
            logits, last = (ops.stack([z, ops.zeros_like(z)], -1) for z in (logits, last))
        elif self.activation != "softmax" and not (self.name == LOGITS and logits.shape[-1] > 1):
            return ops.mean(ops.square(logits - last), axis=-1)
        # No temperature: a weak stage that learns softened answers is far too sure without it.
        student, teacher = ops.log_softmax(logits), ops.log_softmax(last)
        divergences = ops.sum(ops.exp(teacher) * (teacher - student), axis=-1)
        return ops.mean(divergences, axis=-1) if self.activation == "sigmoid" else divergences

    def call(self, inputs: Tensor) -> Tensor:
        return attach(self.link(inputs[:, -1]), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[2])

    def get_config(self) -> Config:
        config = {"activation": self.activation, "module_weights": self.module_weights}
        return {**super().get_config(), **config, "distillation": self.distillation}


def loss_weights(module_weights: ModuleWeights, modules: int) -> list[float]:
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
