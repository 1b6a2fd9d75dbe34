"""Keras's `class_weight`, as weights of rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_boostres._typing import Tensor


def class_table(class_weight: Mapping[Any, float], num_classes: int | None) -> dict[float, float]:
    """Keys may be text, as JSON makes them."""
    try:
        table = {float(label): float(weight) for label, weight in class_weight.items()}
    except (TypeError, ValueError, AttributeError):
        table = {np.nan: np.nan}
    is_known = all(
        label in range(num_classes) if num_classes else label == label for label in table
    )
    if not (is_known and all(0 <= weight < np.inf for weight in table.values())):
        raise ValueError(
            "`class_weight` must map class numbers, from 0, to non-negative weights. "
            f"Received: class_weight={class_weight!r}."
        )
    return table


def weighted_by_class(table: dict[float, float], x: Any, y: Tensor, weights: Tensor = None) -> Any:
    """A batch of (x, y, weights). Labels are class numbers or one-hot."""
    import tensorflow as tf

    is_one_hot = len(y.shape) == 2 and y.shape[1] != 1
    labels = tf.cast(tf.argmax(y, 1) if is_one_hot else tf.reshape(y, [-1]), "float32")
    result = tf.ones_like(labels) if weights is None else tf.cast(weights, "float32")
    for label, weight in table.items():
        result = tf.where(labels == label, result * weight, result)
    return x, y, result
