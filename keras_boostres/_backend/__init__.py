"""What differs between Keras's backends, and the parts of Keras that are private."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["is_tf_dataset", "require_tensorflow", "tf"]


class _LazyTensorFlow:
    """Stands for the module, which is imported on first use, so that JAX can do without it."""

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # doctest and `inspect` ask every global of a module for this
            raise AttributeError(name)
        return getattr(importlib.import_module("tensorflow"), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()


def require_tensorflow(purpose: str) -> None:
    """Raise an `ImportError` of one line, which names `purpose`, if TensorFlow is missing.

    Exporting, tf.data and the estimators need it on every backend. Nothing else may use it,
    unless it is Keras's backend.
    """
    if importlib.util.find_spec("tensorflow") is None:
        raise ImportError(f"{purpose} needs TensorFlow. Install it with `pip install tensorflow`.")


def is_tf_dataset(data: Any) -> bool:
    """Return whether `data` is a `tf.data.Dataset`, without importing TensorFlow to find out."""
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(data, tensorflow.data.Dataset)
