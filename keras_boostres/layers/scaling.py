"""Layers that scale features and targets by the rows that training has seen."""

from typing import Any

import keras
from keras import ops

from keras_boostres._backend.ops import replica_sum
from keras_boostres._typing import Shape, Tensor
from keras_boostres.objectives import Objective


def soft_clip(z: Tensor) -> Tensor:
    """Return a value that is close to `z` near 0, and never beyond ±3."""
    z = ops.clip(z, -1e4, 1e4)
    return z * ops.rsqrt(1 + ops.square(z / 3))


@keras.saving.register_keras_serializable(package="keras_boostres")
class InputScaler(keras.layers.Layer):
    """Centres and scales each feature by the rows that it has been trained on, and clips softly.

    The scale is the mean absolute deviation, which heavy tails inflate less than a variance.
    A NaN is left out of the statistics, and comes out as 0.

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
        # A constant feature keeps a tiny spread from rounding, which must not become its scale.
        spread = ops.convert_to_tensor(self.spread)
        z = (inputs - self.center) / ops.where(spread > 1e-7 * ops.abs(self.center), spread, 1.0)
        return soft_clip(ops.where(ops.isnan(z), 0.0, z))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class TargetScaler(keras.layers.Layer):
    """Turns standardised scores into the units of all the targets that it has seen.

    Under the identity link a score is `mean + deviation * z`. Under the exponential link it is
    `log(mean) + z`. Before the first target it is `z`.
    """

    def __init__(self, objective: Objective, **kwargs: Any) -> None:
        super().__init__(**kwargs, dtype="float32")
        self.objective = objective
        self.total_weight, self.mean, self.variance = (
            self.add_weight(
                shape, "zeros", trainable=False, aggregation="only_first_replica", name=name
            )
            for name, shape in [
                ("total_weight", ()),
                ("mean", (objective.num_outputs,)),
                ("variance", (objective.num_outputs,)),
            ]
        )
        self.built = True

    @staticmethod
    def suits(objective: Objective) -> bool:
        """Return whether the objective's predictions are in the units of its labels."""
        is_regression = not (objective.num_classes or objective.listwise)
        return is_regression and objective.link_name in ("identity", "exponential")

    def adapt(self, targets: Tensor, weights: Tensor) -> None:
        """Take `(rows, outputs)` targets into the statistics, with a weight for each row."""
        if targets.shape[-1] != self.objective.num_outputs:  # such as a time beside an event
            return
        weights = weights[:, None]
        total_weight = self.total_weight + replica_sum(ops.sum(weights))
        shares = ops.divide_no_nan(weights, total_weight)
        mean = self.mean + replica_sum(ops.sum(shares * (targets - self.mean), axis=0))
        # The variance so far was taken around the old mean, so move it to the new one.
        earlier = ops.divide_no_nan(self.total_weight + 0.0, total_weight)
        variance = earlier * (self.variance + ops.square(mean - self.mean))
        variance += replica_sum(ops.sum(shares * ops.square(targets - mean), axis=0))
        self.variance.assign(variance)
        self.mean.assign(mean)
        self.total_weight.assign(total_weight)

    def call(self, standardised: Tensor) -> Tensor:
        center, scale = self._center_and_scale()
        return center + scale * standardised

    def gradient_unit(self) -> Tensor:
        """Return the size of the objective's gradient for an error of one standardised unit."""
        center, scale = (each[None] for each in self._center_and_scale())
        labels = self.objective.link(center)
        above, below = (self.objective.gradient(labels, center + s * scale) for s in (1, -1))
        unit = (above - below) / 2
        return ops.where(unit > 0, unit, 1.0)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):  # weights that were saved without a scaler need none
            super().load_own_variables(store)

    def _center_and_scale(self) -> tuple[Tensor, Tensor]:
        mean, deviation = ops.copy(self.mean), ops.sqrt(self.variance)
        if self.objective.link_name == "exponential":
            return ops.log(ops.where(mean > 0, mean, 1.0)), ops.ones_like(mean)
        return mean, ops.where(self.total_weight > 0, deviation, 1.0)
