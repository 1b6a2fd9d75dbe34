"""Losses for boosting. Each knows its value, its derivatives, its best constant and its link."""

from keras_boostres.objectives.classification import Binary, Multiclass, Multilabel
from keras_boostres.objectives.objective import Objective, get
from keras_boostres.objectives.ranking import IDivergence, LambdaRank, Pairwise
from keras_boostres.objectives.regression import (
    Gamma,
    Huber,
    Poisson,
    Quantile,
    SquaredError,
    Tweedie,
)

__all__ = [
    "Binary",
    "Gamma",
    "Huber",
    "IDivergence",
    "LambdaRank",
    "Multiclass",
    "Multilabel",
    "Objective",
    "Pairwise",
    "Poisson",
    "Quantile",
    "SquaredError",
    "Tweedie",
    "get",
]
