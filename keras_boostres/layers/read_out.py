import threading
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._typing import Config, Shape, Tensor

# A Keras model hands its loss only its output, so the earlier read-outs travel beside it.
# Replicas run in threads, hence one record a thread.
_latest = threading.local()


def staged_logits_of(output: Tensor) -> Tensor | None:
    """Every module's logits, if `output` came from this thread's latest `ReadOut` call."""
    return _latest.logits if getattr(_latest, "output", None) is output else None


@keras.saving.register_keras_serializable(package="keras_boostres")
class ReadOut(keras.layers.Layer):
    """Turns a `SharedHead`'s logits into the last module's prediction.

    Args:
        activation: The name of the link from logits to predictions.
        module_weights: Each module's share of the loss of a `SharedHeadModel`.

    Shapes: `(batch, modules, units)` in, `(batch, units)` out.
    """

    def __init__(self, activation: str, module_weights: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation
        self.module_weights = tuple(module_weights)

    def link(self, logits: Tensor) -> Tensor:
        return keras.activations.get(self.activation)(logits)

    def call(self, inputs: Tensor) -> Tensor:
        output = self.link(inputs[:, -1])
        _latest.output, _latest.logits = output, inputs
        return output

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[2])

    def get_config(self) -> Config:
        config = {"activation": self.activation, "module_weights": self.module_weights}
        return {**super().get_config(), **config}
