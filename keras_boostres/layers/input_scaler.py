from typing import Any

import keras
from keras import ops

from keras_boostres._backend.ops import replica_sum
from keras_boostres._typing import Shape, Tensor


def soft_clip(z: Tensor) -> Tensor:
    """Close to `z` near 0, and never beyond ±3."""
    z = ops.clip(z, -1e4, 1e4)
    return z * ops.rsqrt(1 + ops.square(z / 3))


@keras.saving.register_keras_serializable(package="keras_boostres")
class InputScaler(keras.layers.Layer):
    """Centres and scales each feature by the rows that it has been trained on, and clips softly.

    The scale is the mean absolute deviation, which heavy tails inflate less than a variance.
    A NaN counts for nothing, and comes out as 0.

    Shapes: `(batch, features)` in and out.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def build(self, input_shape: Shape) -> None:
        self.count, self.center, self.spread = (
            self.add_weight(
                name=name,
                shape=input_shape[-1:],
                initializer="zeros",
                trainable=False,
                aggregation="only_first_replica",
            )
            for name in ("count", "center", "spread")
        )

    def adapt(self, rows: Tensor) -> None:
        """Take `rows` into the statistics, as a training call does."""
        rows = ops.stop_gradient(ops.convert_to_tensor(rows))
        present = ops.isfinite(rows)

        def total(values: Tensor) -> Tensor:
            return replica_sum(ops.sum(ops.where(present, values, 0.0), axis=0))

        count = self.count + total(ops.ones_like(rows))
        step = 1 / ops.maximum(count, 1)
        center = self.center + step * total(rows - self.center)
        self.spread.assign(self.spread + step * total(ops.abs(rows - center) - self.spread))
        self.center.assign(center)
        self.count.assign(count)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if training and self.trainable:
            self.adapt(inputs)
        # Rounding leaves a constant feature a trace of spread.
        spread = ops.convert_to_tensor(self.spread)
        z = (inputs - self.center) / ops.where(spread > 1e-7 * ops.abs(self.center), spread, 1.0)
        return soft_clip(ops.where(ops.isnan(z), 0.0, z))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
