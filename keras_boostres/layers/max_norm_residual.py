from typing import Any, Self

import keras
import numpy as np

from keras_boostres._checks import check_number
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.norms import cap_norm


@keras.saving.register_keras_serializable(package="keras_boostres")
class MaxNormResidual(keras.layers.Layer):
    """A residual module whose output is bounded, as the regret bound of online boosting needs.

    Computes `r * min(1, max_norm / |r|)` for `r = module(x)`, where `|r|` is the Euclidean norm
    over every axis but the batch. It adds no skip: pair it with `ShrinkageAdd`.

    Args:
        module: The layer or model to bound.
        max_norm: The largest norm that an example's output may have.

    Shapes: those of `module`.

    Example:
        >>> layer = kb.layers.MaxNormResidual(keras.layers.Identity(), max_norm=1.0)
        >>> keras.ops.convert_to_numpy(layer(np.array([[3.0, 4.0]]))).round(2)
        array([[0.6, 0.8]], dtype=float32)
    """

    def __init__(self, module: keras.layers.Layer, max_norm: float = 4.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(module, keras.layers.Layer):
            raise ValueError(
                f"`module` must be a Keras layer or model. Received: module={module!r}."
            )
        check_number("max_norm", max_norm)
        self.module = module
        self.max_norm = max_norm
        self.supports_masking = module.supports_masking

    def build(self, input_shape: Shape) -> None:
        if not self.module.built:
            # A symbolic call also builds a module that has no `build` of its own.
            self.module(keras.KerasTensor(input_shape, self.compute_dtype))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return cap_norm(self.module(inputs, training=training), self.max_norm)

    def save_own_variables(self, store: Any) -> None:
        store["max_norm"] = np.float64(self.max_norm)

    def load_own_variables(self, store: Any) -> None:
        """Refuse weights that were trained under another bound. Older files do not record it."""
        if "max_norm" not in store.keys():  # noqa: SIM118  (a store is not a dict)
            return
        if not np.isclose(trained := float(np.asarray(store["max_norm"])), self.max_norm):
            raise ValueError(
                f"These weights were trained with max_norm={trained}, and compute something else "
                f"with another. Received: max_norm={self.max_norm}."
            )

    def get_config(self) -> Config:
        module = keras.saving.serialize_keras_object(self.module)
        return {**super().get_config(), "module": module, "max_norm": self.max_norm}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        module = keras.saving.deserialize_keras_object(config["module"])
        return cls(**{**config, "module": module})
