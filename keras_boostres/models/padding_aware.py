from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from keras_boostres._backend.ops import has_strategy, replica_count, replica_sum
from keras_boostres._typing import Tensor

# A mixin: Keras rewrites every Model among the bases of a class that is used functionally.
if TYPE_CHECKING:
    _Model = keras.Model
else:
    _Model = object


class PaddingAware(_Model):
    """Under a strategy, rows of weight 0 pad the batches, and Keras's mean would count them."""

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if sample_weight is not None and has_strategy():
            rows = ops.sum(ops.ones_like(sample_weight)) * replica_count()
            sample_weight = sample_weight * rows / ops.maximum(_real_rows(sample_weight), 1.0)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def test_step(self, *args: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(args[-1])
        if weights is None or not has_strategy():
            return super().test_step(*args)
        y_pred = self(x, training=False)
        loss = self.compute_loss(x, y, y_pred, weights, training=False) * replica_count()
        self.metrics[0].update_state(loss, _real_rows(weights))  # Keras's "loss"
        return self.compute_metrics(x, y, y_pred, weights)


class Part(PaddingAware, keras.Model):
    """The functional model that one round trains."""


def _real_rows(weights: Tensor) -> Tensor:
    return replica_sum(ops.sum(ops.cast(weights > 0, "float32")))
