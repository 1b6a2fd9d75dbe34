"""Models with a training procedure of their own."""

from keras_boostres.models.adanet import AdaNet
from keras_boostres.models.grownet import GrowNet
from keras_boostres.models.muon import StackedMuon
from keras_boostres.models.online_boosting import OnlineBoosting
from keras_boostres.models.stagewise import BoostResNet

__all__ = ["AdaNet", "BoostResNet", "GrowNet", "OnlineBoosting", "StackedMuon"]
