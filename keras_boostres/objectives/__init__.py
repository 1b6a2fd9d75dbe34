"""One object a loss: its value, derivatives, best constant and link."""

from keras_boostres.objectives.classification import Binary, Multiclass
from keras_boostres.objectives.multilabel import Multilabel
from keras_boostres.objectives.names import get
from keras_boostres.objectives.objective import Objective
from keras_boostres.objectives.ranking import IDivergence, LambdaRank, Pairwise
from keras_boostres.objectives.regression import Huber, Poisson, Quantile, SquaredError
from keras_boostres.objectives.tweedie import Gamma, Tweedie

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
