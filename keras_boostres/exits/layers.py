"""The layers that early exit adds to a model's graph."""

from typing import Any

import keras
from keras import ops

from keras_boostres._typing import Config, Shape, Tensor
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
class Similarities(keras.layers.Layer):
    """Gives each row's Gaussian similarity to some landmarks, as a kernel regression needs.

    Computes `exp(-mean((z - landmark) ** 2) / 4)`, where `z = (features - centre) * scale`. A row
    that is unlike all the data is near no landmark, so an exit gives it about the mean logits.

    Shapes: `(batch, features)` in, `(batch, count)` out.
    """

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.count = count

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self.centre, self.scale = _weight(self, "centre", width), _weight(self, "scale", width)
        self.landmarks = _weight(self, "landmarks", width, self.count)
        self.lengths = _weight(self, "squared_lengths", self.count)

    def call(self, inputs: Tensor) -> Tensor:
        z = (inputs - self.centre) * self.scale
        own_lengths = ops.sum(ops.square(z), axis=-1, keepdims=True)
        distances = own_lengths - 2 * ops.matmul(z, self.landmarks) + self.lengths
        return ops.exp(distances / (-4.0 * inputs.shape[-1]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.count)

    def get_config(self) -> Config:
        return {**super().get_config(), "count": self.count}


@keras.saving.register_keras_serializable(package="keras_boostres")
class Exit(keras.layers.Layer):
    """Predicts a model's output from a `BlockSummary`, and scores how far to trust that.

    Computes `logits = similarities(features) @ kernel + bias`. The answer is
    `activation(sharpness * logits)`, and the score is `slope * margin(logits) + offset`, the
    log-odds that the whole model would give the same class. `sharpness` is an inverse
    temperature, which is fitted on the rows that stop here.

    Args:
        units: The number of the model's outputs.
        activation: "softmax", "log_softmax", "sigmoid" or "linear", as the model has it.
        landmarks: The number of `Similarities`.

    Shapes: `(batch, features)` in; the `(batch, units)` answer and the `(batch,)` score out.
    """

    def __init__(self, units: int, activation: str, landmarks: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.units, self.activation = units, activation
        self.similarities = Similarities(landmarks)

    def build(self, input_shape: Shape) -> None:
        self.similarities.build(input_shape)
        self.kernel = _weight(self, "kernel", self.similarities.count, self.units)
        self.bias, self.sharpness = _weight(self, "bias", self.units), _weight(self, "sharpness")
        self.slope, self.offset = _weight(self, "slope"), _weight(self, "offset")

    def call(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = ops.matmul(self.similarities(inputs), self.kernel) + self.bias
        answer = keras.activations.get(self.activation)(self.sharpness * logits)
        return answer, self.slope * margin(logits, self.activation) + self.offset

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, Shape]:
        return (input_shape[0], self.units), (input_shape[0],)

    def get_config(self) -> Config:
        config = {"units": self.units, "activation": self.activation}
        return {**super().get_config(), **config, "landmarks": self.similarities.count}


@keras.saving.register_keras_serializable(package="keras_boostres")
class WithMask(keras.layers.Layer):
    """Gives its input a mask, as an opened layer would have done."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.supports_masking = True

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return inputs

    def compute_output_spec(self, inputs: Tensor, mask: Tensor = None) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@keras.saving.register_keras_serializable(package="keras_boostres")
class FirstInput(keras.layers.Layer):
    """Returns the first of its inputs. Keras 3.13 cannot load a model with an input left unread."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})

    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0]

    def compute_output_spec(self, inputs: list[Tensor]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)


def has_binary_units(units: int, activation: str) -> bool:
    """Return whether each unit is its own yes or no, and not one of several classes."""
    return units == 1 or activation == "sigmoid"


def margin(logits: Tensor, activation: str) -> Tensor:
    """Return how far each row's logits are from giving another class."""
    if has_binary_units(logits.shape[-1], activation):
        return ops.min(ops.abs(logits), axis=-1)
    largest = ops.top_k(logits, 2)[0]
    return largest[:, 0] - largest[:, 1]


def _weight(layer: keras.Layer, name: str, *shape: Any) -> keras.Variable:
    return layer.add_weight(shape, "zeros", trainable=False, name=name)
