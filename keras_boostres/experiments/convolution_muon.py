import math

import keras
from keras import ops

from keras_boostres._backend.keras_internals import SelectiveMuon
from keras_boostres._typing import Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class ConvolutionMuon(SelectiveMuon):
    """Keras's Muon for convolutions, which the stock optimizer leaves to AdamW.

    A kernel is orthogonalised as a matrix with one column a filter. All else goes to AdamW.
    """

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        return len(variable.shape) == 4

    def zeropower_via_newtonschulz5(self, x: Tensor, steps: int) -> Tensor:
        filters = ops.reshape(x, (-1, x.shape[-1]))
        return ops.reshape(super().zeropower_via_newtonschulz5(filters, steps), x.shape)

    def lr_adjust(self, x: Tensor) -> Tensor:
        return x * (self.rms_rate * max(math.prod(x.shape[:-1]), x.shape[-1]) ** 0.5)
