"""One object a loss: its value, derivatives, best constant and link."""

from keras_boostres.objectives.classification import Binary, Multiclass
from keras_boostres.objectives.names import get
from keras_boostres.objectives.objective import Objective
from keras_boostres.objectives.ranking import IDivergence, LambdaRank, Pairwise
from keras_boostres.objectives.regression import Huber, Poisson, Quantile, SquaredError

__all__ = [
    "Binary",
    "Huber",
    "IDivergence",
    "LambdaRank",
    "Multiclass",
    "Objective",
    "Pairwise",
    "Poisson",
    "Quantile",
    "SquaredError",
    "get",
]
