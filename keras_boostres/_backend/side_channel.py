"""Carries a model's intermediate results to its loss.

Keras hands `compute_loss` only the model's output. A loss that needs more, such as the logits of
every module, would have to run the model twice, or replace the training step of every backend. So
the model notes its results beside its output, as Keras itself does with masks and logits.
"""

import threading
from typing import Any

import keras

from keras_boostres._typing import Tensor

_latest = threading.local()  # replicas run in threads


def attach(output: Tensor, intermediate: Tensor) -> Tensor:
    """Note what led to `output`, for `recall`, and return `output`."""
    _latest.output, _latest.intermediate = output, intermediate
    return output


def recall(model: keras.Model, x: Any, y_pred: Tensor, training: bool) -> Any:
    """Return what `model` attached to `y_pred`. For any other tensor, run it on `x` again."""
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
