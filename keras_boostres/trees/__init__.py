"""Fitted scikit-learn, LightGBM and XGBoost trees as Keras models."""

from keras_boostres.trees.importing import encode, from_trees
from keras_boostres.trees.softening import soften

__all__ = ["encode", "from_trees", "soften"]
