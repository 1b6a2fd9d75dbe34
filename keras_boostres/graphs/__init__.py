"""Reading and rewriting a functional model."""

from keras_boostres.graphs.boostify import boostify
from keras_boostres.graphs.early_exit import early_exit

__all__ = ["boostify", "early_exit"]
