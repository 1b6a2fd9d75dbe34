"""The members of a blend. Each is a frozen set of settings that knows how to train itself."""

from keras_boostres.tabular.members.ensemble import NetworkEnsemble
from keras_boostres.tabular.members.init_model import InitModel, InitTrees
from keras_boostres.tabular.members.member import Loss, Member, Trained, ValidationRun
from keras_boostres.tabular.members.named import GrowNetMember, NamedTreeNetwork
from keras_boostres.tabular.members.trees import BoostedTrees, ExtraTrees

__all__ = [
    "BoostedTrees",
    "ExtraTrees",
    "GrowNetMember",
    "InitModel",
    "InitTrees",
    "Loss",
    "Member",
    "NamedTreeNetwork",
    "NetworkEnsemble",
    "Trained",
    "ValidationRun",
]
