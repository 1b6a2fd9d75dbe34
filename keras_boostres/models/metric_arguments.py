"""Lets Keras's binary metrics read a prediction of two columns."""

import keras
from keras import metrics, ops

from keras_boostres._typing import Tensor

_BINARY = (
    metrics.AUC,
    metrics.BinaryAccuracy,
    metrics.BinaryCrossentropy,
    metrics.BinaryIoU,
    metrics.FalseNegatives,
    metrics.FalsePositives,
    metrics.FBetaScore,
    metrics.Precision,
    metrics.PrecisionAtRecall,
    metrics.Recall,
    metrics.RecallAtPrecision,
    metrics.SensitivityAtSpecificity,
    metrics.SpecificityAtSensitivity,
    metrics.TrueNegatives,
    metrics.TruePositives,
)


def metric_arguments(metric: keras.Metric, y: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Of a classifier of two classes, whose labels are numbers or one-hot."""
    if not isinstance(metric, _BINARY):
        return y, y_pred
    positive = ops.cast(y[:, None] if len(y.shape) == 1 else y[:, -1:], y_pred.dtype)
    picks_a_column = (
        getattr(metric, "class_id", None) is not None
        or getattr(metric, "top_k", None)
        or (isinstance(metric, metrics.FBetaScore) and metric.threshold is None)
    )
    if picks_a_column:
        return ops.concatenate([1 - positive, positive], axis=1), y_pred
    return positive, y_pred[:, 1:]
