"""Boosting for Keras 3. Importing the package registers its classes with Keras."""

from keras_boostres import data, distribute, experiments, layers, models, zoo
from keras_boostres._boostify import boostify
from keras_boostres.serving import export

__all__ = ["boostify", "data", "distribute", "experiments", "export", "layers", "models", "zoo"]
