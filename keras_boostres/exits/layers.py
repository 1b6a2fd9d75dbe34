"""The layers that early exit adds to a model's graph."""

from typing import Any

import keras
from keras import ops

from keras_boostres._utils.typing import Config, Shape, Tensor
from keras_boostres.layers.pooling import first_position, masked_deviation, masked_mean


@keras.saving.register_keras_serializable(package="keras_boostres")
class BlockSummary(keras.layers.Layer):
    """Pools a block's output into each channel's mean and standard deviation, without padding.

    A sequence also gives its first token, which is what most transformers classify.

    Shapes: `(batch, ..., channels)` in, `(batch, features)` out.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.supports_masking = True

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        if len(inputs.shape) == 2:
            return inputs
        mean = masked_mean(inputs, mask)
        parts = [mean, masked_deviation(inputs, mean, mask)]
        if len(inputs.shape) == 3:
            parts.append(first_position(inputs, mask))
        return ops.concatenate(parts, axis=-1)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (input_shape[0], input_shape[-1] * {2: 1, 3: 3}.get(len(input_shape), 2))


@keras.saving.register_keras_serializable(package="keras_boostres")
class Exit(keras.layers.Layer):
    """Predicts a model's output from a `BlockSummary`, and how likely it is to have the class.

    Computes `logits = features @ kernel + bias`. The answer is `activation(sharpness * logits)`,
    and the score is `slope * margin(logits) + offset`, the log-odds that the whole model would give
    the same class. Rows that stop are clearer than others, which `sharpness` allows for.

    Args:
        units: The model's outputs.
        activation: "softmax", "log_softmax", "sigmoid" or "linear", as the model has it.

    Shapes: `(batch, features)` in; the `(batch, units)` answer and the `(batch,)` score out.
    """

    def __init__(self, units: int, activation: str, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.units, self.activation = units, activation

    def build(self, input_shape: Shape) -> None:
        def weight(name: str, *shape: Any) -> keras.Variable:
            return self.add_weight(shape, "zeros", trainable=False, name=name)

        self.kernel = weight("kernel", input_shape[-1], self.units)
        self.bias, self.sharpness = weight("bias", self.units), weight("sharpness")
        self.slope, self.offset = weight("slope"), weight("offset")

    def call(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = ops.matmul(inputs, self.kernel) + self.bias
        answer = keras.activations.get(self.activation)(self.sharpness * logits)
        return answer, self.slope * margin(logits, self.activation) + self.offset

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, Shape]:
        return (input_shape[0], self.units), (input_shape[0],)

    def get_config(self) -> Config:
        return {**super().get_config(), "units": self.units, "activation": self.activation}


@keras.saving.register_keras_serializable(package="keras_boostres")
class WithMask(keras.layers.Layer):
    """Gives its input a mask, as the layer whose `call` has been laid open would have done."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.supports_masking = True

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return inputs

    def compute_output_spec(self, inputs: Tensor, mask: Tensor = None) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


def has_binary_units(units: int, activation: str) -> bool:
    """Whether each unit is a yes or a no of its own, and not one of the classes to choose from."""
    return units == 1 or activation == "sigmoid"


def margin(logits: Tensor, activation: str) -> Tensor:
    """Return how far each row's logits are from giving another class."""
    if has_binary_units(logits.shape[-1], activation):
        return ops.min(ops.abs(logits), axis=-1)
    largest = ops.top_k(logits, 2)[0]
    return largest[:, 0] - largest[:, 1]
