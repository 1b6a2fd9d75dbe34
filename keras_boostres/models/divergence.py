"""A callback that keeps the last good weights when training diverges."""

from typing import Any

import keras
import numpy as np

from keras_boostres._backend.snapshot import Snapshot


class DivergenceGuard(keras.callbacks.Callback):
    """Undoes an epoch that leaves the loss or a weight NaN or infinite, and raises.

    Args:
        advice: The sentence that ends the error's message.
        unit: What the message calls an epoch.
    """

    def __init__(self, advice: str = "Lower the learning rate.", unit: str = "epoch") -> None:
        super().__init__()
        self.advice, self.unit = advice, unit

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._last_good = Snapshot([*self.model.weights, *self.model.optimizer.variables])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Imported trees pad their fixed tables with NaN, so only what was finite must stay so.
        if np.isfinite(logs["loss"]) and all(
            np.isfinite(weight.numpy()).all() or not np.isfinite(before).all()
            for weight, before in self._last_good.saved[: len(self.model.weights)]
        ):
            return
        self._last_good.restore()
        raise FloatingPointError(
            f"Training diverged in {self.unit} {epoch + 1}, and the model keeps its last good "
            f"weights. {self.advice}"
        )
