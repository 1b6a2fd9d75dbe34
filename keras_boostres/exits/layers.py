"""The layers that early exit adds to a model's graph."""

from typing import Any

import keras
from keras import ops

from keras_boostres._outputs import OutputMeaning
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.exits.classes import logits_of
from keras_boostres.layers.pooling import first_position, masked_deviation, masked_mean


@keras.saving.register_keras_serializable(package="keras_boostres")
class BlockSummary(keras.layers.Layer):
    """Pools a block's output into each channel's mean and standard deviation, without padding.

    A sequence also gives its first token, which is what most transformers classify. Saved exits
    depend on these features, so any other needs a new layer, and a field of `Blocks` to ask for it.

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
    """Gives each row's Gaussian similarity to some landmarks, for the exits of release 0.2.0.

    Computes `exp(-mean((z - landmark) ** 2) / 4)`, where `z = (features - centre) * scale`. No new
    exit has landmarks, since they give away the rows that they were made from.

    Shapes: `(batch, features)` in, `(batch, count)` out.
    """

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.count = count

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self.centre = _weight(self, "centre", width)
        self.scale = _weight(self, "scale", width)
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

    Computes `logits = features @ kernel + bias`. The answer is `activation(sharpness * logits)`,
    where `sharpness` is an inverse temperature. The score is `slope * margin(logits) + offset`.

    Args:
        units: The number of the model's outputs.
        activation: "softmax", "log_softmax", "sigmoid" or "linear", as the model has it.
        landmarks: The number of `Similarities` that the summary passes first, in release 0.2.0.
        logits_for: "softmax" or "sigmoid", which says what a linear output means.
        is_last: Whether it reads the int8 model's own output, which then needs only a score.

    Shapes: `(batch, features)` in; the `(batch, units)` answer and the `(batch,)` score out.
    """

    def __init__(
        self,
        units: int,
        activation: str,
        landmarks: int = 0,
        logits_for: str | None = None,
        is_last: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.units = units
        self.meaning = declared_meaning(activation, units, logits_for)
        self.similarities = Similarities(landmarks) if landmarks else None
        self.is_last = is_last

    def build(self, input_shape: Shape) -> None:
        if self.similarities:
            self.similarities.build(input_shape)
            input_shape = self.similarities.compute_output_shape(input_shape)
        if not self.is_last:
            self.kernel = _weight(self, "kernel", input_shape[-1], self.units)
            self.bias = _weight(self, "bias", self.units)
        self.sharpness = self.add_weight((), "ones", trainable=False, name="sharpness")
        self.slope = _weight(self, "slope")
        self.offset = _weight(self, "offset")

    def logits(self, inputs: Tensor) -> Tensor:
        if self.is_last:
            return logits_of(inputs, self.meaning, ops)
        features = self.similarities(inputs) if self.similarities else inputs
        return ops.matmul(features, self.kernel) + self.bias

    def score(self, logits: Tensor) -> Tensor:
        """Return how far each row's logits are from giving another class, in the exit's scale."""
        if self.meaning.activation == "sigmoid":
            margin = ops.min(ops.abs(logits), axis=-1)
        else:
            largest = ops.top_k(logits, 2)[0]
            margin = largest[:, 0] - largest[:, 1]
        return self.slope * margin + self.offset

    def call(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(inputs)
        activation = keras.activations.get(self.meaning.applied)
        return inputs if self.is_last else activation(self.sharpness * logits), self.score(logits)

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, Shape]:
        return (input_shape[0], self.units), (input_shape[0],)

    def get_config(self) -> Config:
        return super().get_config() | {
            "units": self.units,
            "activation": self.meaning.applied,
            "landmarks": self.similarities.count if self.similarities else 0,
            "logits_for": self.meaning.activation,
            "is_last": self.is_last,
        }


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


def declared_meaning(applied: str, units: int, activation: str | None = None) -> OutputMeaning:
    """Return an output's meaning. Without `activation`, logits are taken for a softmax's."""
    is_binary = applied == "sigmoid" or units == 1
    return OutputMeaning(activation or ("sigmoid" if is_binary else "softmax"), applied)


def _weight(layer: keras.Layer, name: str, *shape: Any) -> keras.Variable:
    return layer.add_weight(shape, "zeros", trainable=False, name=name)
