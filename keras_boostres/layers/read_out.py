from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._utils.side_channel import attach
from keras_boostres._utils.typing import Config, Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class ReadOut(keras.layers.Layer):
    """Turns a `SharedHead`'s logits into the last module's prediction.

    Args:
        activation: The name of the link from logits to predictions.
        module_weights: Each module's weight in the loss of a `SharedHeadModel`.

    Shapes: `(batch, modules, units)` in, `(batch, units)` out.
    """

    def __init__(self, activation: str, module_weights: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation
        self.module_weights = tuple(module_weights)

    def link(self, logits: Tensor) -> Tensor:
        return keras.activations.get(self.activation)(logits)

    def call(self, inputs: Tensor) -> Tensor:
        return attach(self.link(inputs[:, -1]), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[2])

    def get_config(self) -> Config:
        config = {"activation": self.activation, "module_weights": self.module_weights}
        return {**super().get_config(), **config}
