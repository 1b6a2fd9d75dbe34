"""GrowNet: gradient boosting of shallow networks."""

from keras_boostres.models.grownet.model import GrowNet

__all__ = ["GrowNet"]
