"""One classifier that reads every module of a network, and the layers around it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.side_channel import attach
from keras_boostres._checks import check_choice, check_integer, check_number
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.pooling import masked_mean


@keras.saving.register_keras_serializable(package="keras_boostres")
class SharedHead(keras.layers.Layer):
    """One linear classifier that reads the features after every module.

    Computes `mean(f_i) @ kernel + bias` for each input `f_i`, where the mean runs over any axes
    between the batch and the channels, and leaves out what a mask marks as padding. With
    `trainable=False` it is a frozen random projection. To train a model that ends in this layer on
    plain labels, pass it to `kb.boostify(model, shared_head=True)`. See "Residual Networks
    Behave Like Boosting Algorithms" (Siu, 2019).

    Args:
        units: The number of outputs of each read-out.
        kernel_initializer: The initializer of the `(channels, units)` kernel.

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
        # Call it once on all modules' rows, so that a penalty on its activity counts once.
        rows = ops.reshape(ops.stack(inputs, axis=1), (-1, inputs[0].shape[-1]))
        outputs = ops.cast(self.classifier(rows), self.compute_dtype)
        logits = outputs if self.link == "linear" else ops.log(ops.maximum(outputs, 1e-30))
        if self.link == "sigmoid":
            logits = logits - ops.log(ops.maximum(1 - outputs, 1e-7))
        return ops.reshape(logits, (-1, len(inputs), outputs.shape[-1]))

    def get_config(self) -> Config:
        classifier = keras.saving.serialize_keras_object(self.classifier)
        return {**super().get_config(), "classifier": classifier, "link": self.link}

    @classmethod
    def from_config(cls, config: Config) -> "SharedClassifier":
        return cls(**config | {"classifier": keras.layers.deserialize(config["classifier"])})


@keras.saving.register_keras_serializable(package="keras_boostres")
class Adapter(keras.layers.Layer):
    """A small network on an earlier block's pooled features, which lets a classifier read them.

    Its output starts as those features if they have `units` channels already, and otherwise as 0.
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


ModuleWeights = str | Sequence[float]


@keras.saving.register_keras_serializable(package="keras_boostres")
class ReadOut(keras.layers.Layer):
    """Turns a `SharedHead`'s logits into the last module's prediction.

    Args:
        activation: The name of the link from logits to predictions.
        module_weights: Each module's weight in the loss of a `SharedHeadModel`.
        distillation: The part of each earlier module's loss that comes from the last one's
            prediction, and not from the labels.
        logits_for: For a classifier with no activation, "softmax" or "sigmoid".

    Shapes: `(batch, modules, units)` in, `(batch, units)` out.
    """

    def __init__(
        self,
        activation: str,
        module_weights: Sequence[float],
        distillation: float = 0.0,
        logits_for: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("distillation", distillation, 0, 1, ends="[]")
        self.activation = activation
        self.module_weights = tuple(module_weights)
        self.distillation = distillation
        self.logits_for = logits_for

    def of_first(self, modules: int) -> "ReadOut":
        """Return the same read-out for a head that reads only the first modules."""
        config = self.get_config() | {"module_weights": self.module_weights[:modules]}
        return self.from_config(config)

    def link(self, logits: Tensor) -> Tensor:
        """Turn logits into predictions."""
        return keras.activations.get(self.activation)(logits)

    def divergences(self, logits: Tensor) -> Tensor:
        """Return how far each module's prediction is from the last one's, as `(batch, modules)`.

        It is the KL divergence for classes, and otherwise the squared error. The last module is
        the teacher, and gets no gradient from it.
        """
        last = ops.stop_gradient(logits[:, -1:])
        link = self.logits_for or self.activation
        if link == "sigmoid":
            logits, last = (ops.stack([z, ops.zeros_like(z)], -1) for z in (logits, last))
        elif link != "softmax":
            return ops.mean(ops.square(logits - last), axis=-1)
        # There is no temperature: a weak module trained with one would be overconfident.
        student, teacher = ops.log_softmax(logits), ops.log_softmax(last)
        divergences = ops.sum(ops.exp(teacher) * (teacher - student), axis=-1)
        return ops.mean(divergences, axis=-1) if link == "sigmoid" else divergences

    def call(self, inputs: Tensor) -> Tensor:
        return attach(self.link(inputs[:, -1]), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[2])

    def get_config(self) -> Config:
        names = ("activation", "module_weights", "distillation", "logits_for")
        return super().get_config() | {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: Config) -> "ReadOut":
        # A file that lacks `logits_for` declared a classifier's logits by this name.
        implied: Config = {"logits_for": "softmax"} if config["name"] == "class_logits" else {}
        return cls(**implied | config)


def loss_weights(module_weights: ModuleWeights, modules: int) -> list[float]:
    """Return each module's share of the loss, given "rising", "equal" or a number for each."""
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
