"""What is inspected: a Keras model and its inputs, which an estimator has inside."""

from typing import Any

import keras
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted


def keras_model(subject: Any) -> keras.Model:
    if isinstance(subject, BaseEstimator) and hasattr(subject, "encode"):
        check_is_fitted(subject)
        return subject.model_
    if not isinstance(subject, keras.Model):
        raise ValueError(
            "Expected a Keras model or a fitted BoostRes estimator; `kb.from_trees` imports other "
            f"trees. Received: {type(subject).__name__}."
        )
    return subject


def inputs(subject: Any, x: Any) -> np.ndarray:
    keras_model(subject)
    is_ours = any(kind.__module__.startswith("keras_boostres.") for kind in type(subject).__mro__)
    return np.asarray(subject.encode(x) if is_ours and hasattr(subject, "encode") else x, "float32")


def labels(subject: Any, y: Any) -> np.ndarray:
    """`(rows, targets)` numbers; a classifier's are its class numbers."""
    is_model = subject is keras_model(subject)
    numbers = np.asarray(y) if is_model else subject.target_scale_.to_model(subject._targets(y))
    return numbers.astype("float32").reshape(len(numbers), -1)


def in_target_units(subject: Any, outputs: np.ndarray) -> np.ndarray:
    """An estimator's model may have learnt shifted targets."""
    return outputs if subject is keras_model(subject) else subject.target_scale_.from_model(outputs)
