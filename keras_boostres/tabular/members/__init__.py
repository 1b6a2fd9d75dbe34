"""The members of a blend."""

import keras

from keras_boostres.tabular.members.bank import BankMember
from keras_boostres.tabular.members.boosted_trees import (
    BoostedTreesMember,
    LevelTreesMember,
    SecondTreesMember,
)
from keras_boostres.tabular.members.forest import ForestMember
from keras_boostres.tabular.members.grownet import GrowNetMember
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.members.zoo import ZooMember

# In the order that `auto` trains them. ZooMember comes last, since it takes any model.
MEMBERS: list[type[Member]] = [
    BoostedTreesMember,
    LevelTreesMember,
    SecondTreesMember,
    ForestMember,
    BankMember,
    GrowNetMember,
    ZooMember,
]


def member_of(layer: keras.Layer) -> type[Member]:
    """The class that knows how to use a trained layer."""
    return next(member for member in MEMBERS if isinstance(layer, member.layer_type))
