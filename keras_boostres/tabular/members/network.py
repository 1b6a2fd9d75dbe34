"""What the neural members share."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_boostres.models.divergence import DivergenceGuard
from keras_boostres.tabular.budget import Budget, Pacer
from keras_boostres.tabular.task import Task

if TYPE_CHECKING:
    import tensorflow as tf

PEAK_RATE = 0.01


def standard_loss(task: Task) -> Any:
    """The objective of a network's raw outputs; in regression, relative to the baseline's loss."""
    baseline, scale = task.baseline.astype("float32"), task.scale.astype("float32")
    unit = 1.0
    if (scale != 1).any():
        constant = np.tile(baseline, (len(task.rows), 1))
        losses = task.objective.value(
            *map(ops.convert_to_tensor, (task.rows.y.astype("float32"), constant))
        )
        unit = float(ops.mean(losses)) or 1.0
    return lambda y, outputs: task.objective.value(y, baseline + scale * outputs) / unit


def run_steps(
    model: keras.Model, batches: "tf.data.Dataset", budget: Budget, rate: float = PEAK_RATE
) -> None:
    """One cycle of the learning rate over `batches`."""
    if not model.optimizer.built:  # or TensorFlow traces the step twice
        model.optimizer.build(model.trainable_variables)
    pacer = Pacer(budget, len(batches), rate)
    guard = DivergenceGuard("Check the targets and weights for outliers.", "run")
    model.fit(batches, shuffle=False, callbacks=[pacer, guard], verbose=0)
