"""The model that trains a shared head at every module."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import replica_count
from keras_boostres._backend.side_channel import recall
from keras_boostres._typing import Rates, Tensor
from keras_boostres.graphs.copies import NestingWarning, rewired
from keras_boostres.layers.residual import thetas_of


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
        logits = recall(self, x, y_pred, training)
        # Modules are folded into the batch, so any loss works and regularisers count once.
        read_out = self.layers[-1]
        _, modules, units = logits.shape
        relative = np.array(read_out.module_weights) / np.mean(read_out.module_weights)
        weights = ops.ones_like(logits[:, :, 0]) * ops.cast(relative, logits.dtype)
        if sample_weight is not None:
            weights = weights * ops.reshape(ops.cast(sample_weight, logits.dtype), (-1, 1))
        loss = 0.0
        if read_out.distillation:
            is_early = np.arange(modules) < modules - 1
            distilled = ops.cast(read_out.distillation * is_early, logits.dtype)
            loss = ops.mean(weights * distilled * read_out.divergences(logits)) / replica_count()
            weights = weights * (1 - distilled)
        return loss + super().compute_loss(
            x,
            ops.repeat(y, modules, axis=0),
            read_out.link(ops.reshape(logits, (-1, units))),
            ops.reshape(weights, (-1,)),
            training,
        )

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(
            f"Inside another model, only the last read-out of {self.name!r} gets a loss. To train "
            "them all, pass that model to kb.boostify(model, shared_head=True).",
            NestingWarning,
            stacklevel=2,
        )
        return super().compute_output_spec(*args, **kwargs)

    def count_stages(self) -> int:
        """Return the number of modules that the head reads."""
        return len(self.layers[-1].module_weights)

    def stage_rates(self) -> Rates:
        """Return the theta of each residual addition."""
        return thetas_of(self)

    def truncated(self, stages: int) -> keras.Model:
        """Return a model that ends after `stages` modules, and shares their layers."""
        head, read_out = self.layers[-2:]
        last = read_out.of_first(stages)

        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if operation is head:
                return head(args[0][:stages])
            return (last if operation is read_out else operation)(*args, **kwargs)

        return rewired(self, call)
