"""Carries a model's intermediate results to its loss, which Keras hands only the output."""

import threading
from typing import Any

import keras

from keras_boostres._typing import Tensor

_latest = threading.local()  # replicas run in threads


def attach(output: Tensor, intermediate: Tensor) -> Tensor:
    _latest.output, _latest.intermediate = output, intermediate
    return output


def recall(model: keras.Model, x: Any, y_pred: Tensor, training: bool) -> Any:
    """What `model` attached to `y_pred`; for any other tensor, to a new pass over `x`."""
    if getattr(_latest, "output", None) is not y_pred:
        if x is None:
            raise ValueError(
                f"{type(model).__name__}'s loss needs more than its output. Pass `x` to "
                "`compute_loss`, or as `y_pred` the very tensor that the model last returned."
            )
        _latest.intermediate = None
        model(keras.tree.map_structure(keras.ops.convert_to_tensor, x), training=training)
    if _latest.intermediate is None:
        raise ValueError(f"{model.name} has lost the layer that its loss reads.")
    return _latest.intermediate
