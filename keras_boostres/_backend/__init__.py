"""What differs between Keras's backends, and the parts of Keras that are private."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["is_tf_dataset", "require", "require_tensorflow", "tf"]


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


def require(module: str, need: str, package: str) -> None:
    """Raise an `ImportError`, with the `need` and what to install, if a module is missing."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{need}. Install it with `pip install {package}`.")


def require_tensorflow(purpose: str) -> None:
    """Require TensorFlow, which exporting, tf.data and the estimators need on every backend."""
    require("tensorflow", f"{purpose} needs TensorFlow", "tensorflow")


def is_tf_dataset(data: Any) -> bool:
    """Return whether `data` is a `tf.data.Dataset`, without importing TensorFlow to find out."""
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(data, tensorflow.data.Dataset)
