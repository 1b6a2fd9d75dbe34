"""Reading and rewriting a functional model."""

from keras_boostres.graphs.boostify import boostify

__all__ = ["boostify"]
