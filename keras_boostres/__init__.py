"""Boosting for Keras 3. Importing the package registers its classes with Keras."""

from keras_boostres import (
    data,
    distribute,
    experiments,
    inspection,
    layers,
    metrics,
    models,
    objectives,
    tabular,
    trees,
    tuning,
    zoo,
)
from keras_boostres._legacy import optimizers as _optimizers  # noqa: F401
from keras_boostres.boostifying import boostify
from keras_boostres.exits import early_exit
from keras_boostres.loading import load
from keras_boostres.serving import export
from keras_boostres.stages import staged_predict, truncate
from keras_boostres.tabular import BoostResClassifier, BoostResRanker, BoostResRegressor
from keras_boostres.trees import from_trees

__version__ = "0.3.0"

__all__ = [
    "BoostResClassifier",
    "BoostResRanker",
    "BoostResRegressor",
    "boostify",
    "data",
    "distribute",
    "early_exit",
    "experiments",
    "export",
    "from_trees",
    "inspection",
    "layers",
    "load",
    "metrics",
    "models",
    "objectives",
    "staged_predict",
    "tabular",
    "trees",
    "truncate",
    "tuning",
    "zoo",
]
