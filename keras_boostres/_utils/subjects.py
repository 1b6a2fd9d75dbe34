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
    return np.asarray(x, "float32") if subject is keras_model(subject) else subject.encode(x)


def labels(subject: Any, y: Any) -> np.ndarray:
    """`(rows, targets)` numbers; a classifier's are its class numbers."""
    numbers = np.asarray(y) if subject is keras_model(subject) else subject._targets(y)
    return numbers.astype("float32").reshape(len(numbers), -1)
