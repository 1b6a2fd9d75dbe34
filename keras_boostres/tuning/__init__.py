"""KerasTuner hypermodels."""

from keras_boostres.tuning.hypermodels import (
    GrowNetHyperModel,
    ResNetDTHyperModel,
    ResNetHyperModel,
)

__all__ = ["GrowNetHyperModel", "ResNetDTHyperModel", "ResNetHyperModel"]
