"""Models with a training procedure of their own."""

from keras_boostres.models.adanet import AdaNet
from keras_boostres.models.boost_resnet import BoostResNet
from keras_boostres.models.grownet import GrowNet
from keras_boostres.models.online_boosting import OnlineBoosting
from keras_boostres.models.stacked_muon import StackedMuon

__all__ = ["AdaNet", "BoostResNet", "GrowNet", "OnlineBoosting", "StackedMuon"]
