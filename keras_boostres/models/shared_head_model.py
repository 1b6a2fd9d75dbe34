from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._side_channel import attached_to
from keras_boostres._typing import Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class SharedHeadModel(keras.Model):
    """A functional model, ending in a `ReadOut`, that applies its compiled loss at every module.

    Nested in another model it is an ordinary layer: the outer loss sees the last read-out alone.
    """

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        logits = attached_to(y_pred)
        if logits is None:  # predictions made elsewhere have no earlier read-outs
            return super().compute_loss(x, y, y_pred, sample_weight, training)

        # Modules are folded into the batch, so any loss works and regularisers count once.
        read_out = self.layers[-1]
        _, modules, units = logits.shape
        shares = np.array(read_out.module_weights) / np.mean(read_out.module_weights)
        weights = ops.ones_like(logits[:, :, 0]) * ops.cast(shares, logits.dtype)
        if sample_weight is not None:
            weights = weights * ops.reshape(ops.cast(sample_weight, logits.dtype), (-1, 1))
        return super().compute_loss(
            x,
            ops.repeat(y, modules, axis=0),
            read_out.link(ops.reshape(logits, (-1, units))),
            ops.reshape(weights, (-1,)),
            training,
        )
