"""The Muon optimizer, for kernels that are not plain matrices."""

from typing import Any

import keras
from keras import ops

from keras_boostres._typing import Config, Tensor

_NARROWEST = 8  # below this a matrix is closer to a vector, which Adam suits better


@keras.saving.register_keras_serializable(package="keras_boostres")
class StackedMuon(keras.optimizers.Muon):
    """Keras's Muon, for kernels that are stacked along a first axis, as GrowNet's are.

    Muon (Jordan and others, 2024) orthogonalises the update of each weight matrix. The stock
    optimizer leaves every variable with more than two axes to AdamW. This one orthogonalises each
    matrix of a `(stack, inputs, outputs)` variable, and leaves all other variables to AdamW.

    Args:
        *args: The arguments of `keras.optimizers.Muon`.
        convolutions: Orthogonalise the kernels of 2D convolutions in place of stacks, each as one
            matrix with a column for each filter.
        **kwargs: The arguments of `keras.optimizers.Muon`.

    Example:
        >>> model = kb.zoo.grownet(10, num_stages=4, hidden_units=96)
        >>> model.compile(kb.models.StackedMuon(0.03, momentum=0.8))
    """

    def __init__(self, *args: Any, convolutions: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.convolutions = convolutions

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        """Return whether Muon updates this variable. AdamW updates all the others."""
        if self.convolutions:
            return len(variable.shape) == 4
        return len(variable.shape) == 3 and min(variable.shape[1:]) >= _NARROWEST

    def zeropower_via_newtonschulz5(self, x: Tensor, steps: int) -> Tensor:
        return ops.reshape(super().zeropower_via_newtonschulz5(self._matrices(x), steps), x.shape)

    def lr_adjust(self, x: Tensor) -> Tensor:
        if self.rms_rate is None:
            return x
        return x * (self.rms_rate * max(self._matrices(x).shape[-2:]) ** 0.5)

    def get_config(self) -> Config:
        return {**super().get_config(), "convolutions": self.convolutions}

    def _matrices(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (-1, x.shape[-1])) if self.convolutions else x

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        # Keras has no public way to choose, so this overrides a private method.
        return not self.is_orthogonalised(variable)
