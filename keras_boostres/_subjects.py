"""One view of a *subject*, which is a Keras model or a fitted estimator that has one inside."""

from typing import Any

import keras
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted


def keras_model(subject: Any) -> keras.Model:
    """Return a Keras model itself, or the one inside an estimator."""
    if isinstance(subject, BaseEstimator) and hasattr(subject, "encode"):
        check_is_fitted(subject)
        return subject.model_
    if not isinstance(subject, keras.Model):
        raise ValueError(
            "Expected a Keras model or a fitted BoostRes estimator; `kb.from_trees` imports other "
            f"trees. Received: {type(subject).__name__}."
        )
    return subject


def fitted_table(subject: Any) -> Any:
    """Return an estimator's `FittedTable`, or None for a Keras model."""
    return None if subject is keras_model(subject) else subject.table_


def with_keras_model(subject: Any, model: keras.Layer) -> Any:
    """Return `model`, or for an estimator a copy of it that predicts with `model`."""
    if subject is keras_model(subject):
        return model
    other = object.__new__(type(subject))
    vars(other).update(vars(subject), table_=subject.table_.with_model(model))
    return other


def inputs(subject: Any, x: Any) -> Any:
    """Return the user's rows as the arrays that `keras_model(subject)` takes."""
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
    """Return the `(rows, 1)` exposures, or a `(1, 1)` array of 1 for a subject that has none."""
    fitted = fitted_table(subject)
    has_exposure = fitted and fitted.encoder.exposure
    return fitted.encode(x).exposure[:, None] if has_exposure else np.ones((1, 1))


def labels(subject: Any, y: Any, exposure: np.ndarray) -> np.ndarray:
    """Return `(rows, targets)` labels as the model learnt them: rates, or class numbers."""
    if subject is keras_model(subject):
        return np.asarray(y, "float32").reshape(len(y), -1)
    rates = subject.table_.targets.encode(y) / np.where(exposure > 0, exposure, 1)
    return subject.table_.targets.scale.to_model(rates).astype("float32")


def in_target_units(subject: Any, outputs: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Return outputs as totals in the user's units. An estimator may learn scaled rates."""
    is_model = subject is keras_model(subject)
    return outputs if is_model else subject.table_.targets.scale.from_model(outputs) * exposure
