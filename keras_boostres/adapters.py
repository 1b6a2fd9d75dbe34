"""How `truncate`, `staged_predict`, the plots and `export` reach the model in an estimator."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from keras_boostres._typing import PathLike
from keras_boostres.models.growing_model import GrowingModel


@runtime_checkable
class ReadsOwnRows(Protocol):
    """A Keras model whose `predict` takes more kinds of rows than Keras's does."""

    def as_inputs(self, x: Any) -> Any:
        """Return the user's rows as the model's inputs."""


@dataclasses.dataclass
class Adapter:
    """Converts between the user's data and a Keras model's. An estimator has its own subclass."""

    model: keras.Model

    def inputs(self, x: Any) -> Any:
        """Return the user's rows as the arrays that the model takes."""
        if isinstance(self.model, ReadsOwnRows):
            x = self.model.as_inputs(x)
        # Named or several inputs keep their structure, and ids and strings their types.
        if isinstance(x, dict):
            return {name: np.asarray(part) for name, part in x.items()}
        declared = getattr(self.model, "inputs", None) or []
        if len(declared) > 1:
            return [np.asarray(part) for part in x]
        if isinstance(self.model, GrowingModel):
            takes_floats = not self.model.takes_exact_inputs
        else:
            takes_floats = all(keras.backend.is_float_dtype(each.dtype) for each in declared)
        return np.asarray(x, "float32" if takes_floats else None)

    def labels_and_weights(self, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(rows, targets)` labels that the model learns, and each row's weight."""
        return np.asarray(y, "float32").reshape(len(y), -1), np.ones(len(y))

    def in_user_units(self, x: Any, outputs: np.ndarray) -> np.ndarray:
        """Return the model's `(..., rows, outputs)` for the rows `x` as the user's predictions."""
        return outputs

    def with_model(self, model: keras.Layer) -> Any:
        """Return an object like the user's, which predicts with another Keras model."""
        return model


@runtime_checkable
class Estimator(Protocol):
    """An object that reads raw data, and predicts with a Keras model inside it."""

    def _keras_adapter(self) -> Adapter:
        """Return the adapter of the fitted model."""

    def export(self, path: PathLike, format: Any) -> Path | str:
        """Write a model that reads the raw data too, as `kb.export` does."""


def adapter_of(model: keras.Model | Estimator) -> Adapter:
    """Return the adapter of a Keras model or of a fitted estimator."""
    if isinstance(model, keras.Model):
        return Adapter(model)
    if isinstance(model, Estimator):
        return model._keras_adapter()
    raise ValueError(
        "Expected a Keras model or a fitted BoostRes estimator; `kb.from_trees` imports other "
        f"trees. Received: {type(model).__name__}."
    )
