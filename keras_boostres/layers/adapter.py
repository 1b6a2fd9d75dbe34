from typing import Any

import keras

from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.pooling import masked_mean


@keras.saving.register_keras_serializable(package="keras_boostres")
class Adapter(keras.layers.Layer):
    """Lets a classifier read an earlier block: a small network on the block's pooled features.

    It starts as those features where they have `units` channels already, and otherwise as zero.
    Padding, which a mask marks, is left out of the pooling.

    Shapes: `(batch, ..., channels)` in, `(batch, units)` out.
    """

    def __init__(self, units: int, hidden_units: int = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.hidden_units = units, hidden_units
        self.supports_masking = True
        policy = self.dtype_policy
        self.norm = keras.layers.BatchNormalization(momentum=0.9, dtype=policy)
        self.hidden = keras.layers.Dense(hidden_units, "relu", dtype=policy)
        self.projection = keras.layers.Dense(units, kernel_initializer="zeros", dtype=policy)

    def build(self, input_shape: Shape) -> None:
        self.norm.build((None, input_shape[-1]))
        self.hidden.build((None, input_shape[-1]))
        self.projection.build((None, self.hidden_units))

    def call(self, inputs: Tensor, mask: Tensor = None, training: bool | None = None) -> Tensor:
        pooled = masked_mean(inputs, mask)
        outputs = self.projection(self.hidden(self.norm(pooled, training=training)))
        return outputs + pooled if inputs.shape[-1] == self.units else outputs

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.units)

    def get_config(self) -> Config:
        return {**super().get_config(), "units": self.units, "hidden_units": self.hidden_units}
