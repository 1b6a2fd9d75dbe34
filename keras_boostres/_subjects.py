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


def inputs(subject: Any, x: Any) -> Any:
    if subject is keras_model(subject) and getattr(subject, "takes_exact_inputs", False):
        named = subject.as_inputs(x)
        return (
            {k: np.asarray(v) for k, v in named.items()}
            if isinstance(named, dict)
            else np.asarray(x)
        )
    is_ours = any(kind.__module__.startswith("keras_boostres.") for kind in type(subject).__mro__)
    if is_ours and hasattr(subject, "encode"):
        return np.asarray(subject.encode(x), "float32")
    # Named or several inputs keep their structure, and ids and strings their types.
    declared = getattr(subject, "inputs", None) or []
    if isinstance(x, dict):
        return {name: np.asarray(part) for name, part in x.items()}
    if len(declared) > 1:
        return [np.asarray(part) for part in x]
    takes_floats = all(keras.backend.is_float_dtype(each.dtype) for each in declared)
    return np.asarray(x, "float32" if takes_floats else None)


def exposure(subject: Any, x: Any) -> np.ndarray:
    """`(rows, 1)`, or `(1, 1)` ones for a subject that has none."""
    has_one = subject is not keras_model(subject) and subject.encoder_.exposure
    return subject._encoded(x).exposure[:, None] if has_one else np.ones((1, 1))


def labels(subject: Any, y: Any, exposure: np.ndarray) -> np.ndarray:
    """`(rows, targets)` numbers as the model learnt them; a classifier's are its class numbers."""
    if subject is keras_model(subject):
        return np.asarray(y, "float32").reshape(len(y), -1)
    rates = subject._targets(y) / np.where(exposure > 0, exposure, 1)
    return subject.target_scale_.to_model(rates).astype("float32")


def in_target_units(subject: Any, outputs: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """An estimator's model may have learnt shifted targets, or rates."""
    is_model = subject is keras_model(subject)
    return outputs if is_model else subject.target_scale_.from_model(outputs) * exposure
