"""The Muon optimizer, for kernels that are not plain matrices."""

import keras

from keras_boostres._backend.keras_internals import SelectiveMuon
from keras_boostres._typing import Tensor

_NARROWEST = 8  # below this a matrix is closer to a vector, which Adam suits better


@keras.saving.register_keras_serializable(package="keras_boostres")
class StackedMuon(SelectiveMuon):
    """Keras's Muon, for kernels that are stacked along a first axis, as GrowNet's are.

    The stock optimizer leaves every variable with three axes to AdamW. This one orthogonalises
    the update of each matrix in a stack. Its arguments are those of `keras.optimizers.Muon`.

    Example:
        >>> model = kb.zoo.grownet(10, num_stages=4, hidden_units=96)
        >>> model.compile(kb.models.StackedMuon(0.03, momentum=0.8))
    """

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        return len(variable.shape) == 3 and min(variable.shape[1:]) >= _NARROWEST

    def lr_adjust(self, x: Tensor) -> Tensor:
        return x if self.rms_rate is None else x * (self.rms_rate * max(x.shape[1:]) ** 0.5)
