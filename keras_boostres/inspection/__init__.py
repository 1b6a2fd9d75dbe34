"""Seeing the boosting."""

from keras_boostres.inspection.stages import staged_predict, truncate

__all__ = ["staged_predict", "truncate"]
