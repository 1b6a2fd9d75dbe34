from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_boostres._utils.checks import check_integer
from keras_boostres._utils.typing import Config, Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class SharedHead(keras.layers.Layer):
    """One linear classifier that reads the features after every module.

    Computes `mean(f_i) @ kernel + bias` for each input `f_i`, where the mean runs over any axes
    between the batch and the channels. With `trainable=False` it is a frozen random projection.

    Args:
        units: Outputs of each read-out.
        kernel_initializer: Initializer of the `(channels, units)` kernel.

    Shapes: a list of `(batch, ..., channels)` tensors in, `(batch, modules, units)` out.

    Example:
        >>> features = [np.ones((2, 8, 8, 4)), np.ones((2, 4))]
        >>> tuple(kb.layers.SharedHead(10)(features).shape)
        (2, 2, 10)
    """

    def __init__(
        self, units: int, *, kernel_initializer: Any = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_integer("units", units)
        self.units = units
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, input_shape: Sequence[Any]) -> None:
        is_list = all(isinstance(s, tuple | list) and len(s) >= 2 for s in input_shape)
        if not is_list or len({shape[-1] for shape in input_shape}) != 1:
            raise ValueError(
                "SharedHead takes a list of (batch, ..., channels) tensors with one number of "
                f"channels; project the narrower ones first. Received shapes: {input_shape}."
            )
        self.kernel = self.add_weight(
            name="kernel",
            shape=(input_shape[0][-1], self.units),
            initializer=self.kernel_initializer,
        )
        self.bias = self.add_weight(name="bias", shape=(self.units,), initializer="zeros")

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        pooled = [
            ops.mean(f, axis=tuple(range(1, len(f.shape) - 1))) if len(f.shape) > 2 else f
            for f in inputs
        ]
        return ops.matmul(ops.stack(pooled, axis=1), self.kernel) + self.bias

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (input_shape[0][0], len(input_shape), self.units)

    def get_config(self) -> Config:
        initializer = keras.initializers.serialize(self.kernel_initializer)
        return {**super().get_config(), "units": self.units, "kernel_initializer": initializer}
