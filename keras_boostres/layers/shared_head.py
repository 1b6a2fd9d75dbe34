from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_boostres._checks import check_integer
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.pooling import masked_mean


@keras.saving.register_keras_serializable(package="keras_boostres")
class SharedHead(keras.layers.Layer):
    """One linear classifier that reads the features after every module.

    Computes `mean(f_i) @ kernel + bias` for each input `f_i`, where the mean runs over any axes
    between the batch and the channels, and leaves out what a mask marks as padding. With
    `trainable=False` it is a frozen random projection. To train a model that ends in this layer on
    plain labels, pass it to `kb.boostify(model, shared_head=True)`.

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
        self.supports_masking = True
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

    def call(self, inputs: Sequence[Tensor], mask: Sequence[Tensor] | None = None) -> Tensor:
        pooled = list(map(masked_mean, inputs, mask or [None] * len(inputs)))
        return ops.matmul(ops.stack(pooled, axis=1), self.kernel) + self.bias

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: Any) -> None:
        return None

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (input_shape[0][0], len(input_shape), self.units)

    def get_config(self) -> Config:
        initializer = keras.initializers.serialize(self.kernel_initializer)
        return {**super().get_config(), "units": self.units, "kernel_initializer": initializer}


@keras.saving.register_keras_serializable(package="keras_boostres")
class SharedClassifier(keras.layers.Layer):
    """A `SharedHead` made of a model's own last layer, whatever that layer holds or computes.

    Args:
        classifier: The layer, which maps `(batch, features)` to `(batch, units)`.
        link: "softmax" or "sigmoid" if the layer ends in one, which is then undone to give logits.

    Shapes: a list of `(batch, features)` tensors in, `(batch, modules, units)` out.
    """

    def __init__(self, classifier: keras.Layer, link: str = "linear", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classifier, self.link = classifier, link

    def build(self, input_shape: Sequence[Shape]) -> None:
        if not self.classifier.built:
            self.classifier(keras.KerasTensor((None, input_shape[0][-1])))

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        # One call on all modules' rows, so that a penalty on the layer's activity counts once.
        rows = ops.reshape(ops.stack(inputs, axis=1), (-1, inputs[0].shape[-1]))
        outputs = ops.cast(self.classifier(rows), self.compute_dtype)
        logits = as_logits(outputs, self.link)
        return ops.reshape(logits, (-1, len(inputs), outputs.shape[-1]))

    def get_config(self) -> Config:
        classifier = keras.saving.serialize_keras_object(self.classifier)
        return {**super().get_config(), "classifier": classifier, "link": self.link}

    @classmethod
    def from_config(cls, config: Config) -> "SharedClassifier":
        return cls(**config | {"classifier": keras.layers.deserialize(config["classifier"])})


def as_logits(outputs: Tensor, link: str) -> Tensor:
    """Undo a softmax or a sigmoid, as far as float32 allows. Other outputs stay as they are."""
    if link not in ("softmax", "sigmoid"):
        return outputs
    logs = ops.log(ops.maximum(outputs, 1e-30))
    return logs if link == "softmax" else logs - ops.log(ops.maximum(1 - outputs, 1e-7))
