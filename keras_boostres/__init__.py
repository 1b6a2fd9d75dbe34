"""Boosting for Keras 3. Importing the package registers its classes with Keras."""

from keras_boostres import (
    data,
    distribute,
    experiments,
    layers,
    metrics,
    models,
    objectives,
    trees,
    zoo,
)
from keras_boostres._boostify import boostify
from keras_boostres.serving import export
from keras_boostres.trees import from_trees

__all__ = [
    "boostify",
    "data",
    "distribute",
    "experiments",
    "export",
    "from_trees",
    "layers",
    "metrics",
    "models",
    "objectives",
    "trees",
    "zoo",
]
