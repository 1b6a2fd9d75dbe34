"""Objectives by name."""

from collections.abc import Callable

import keras

from keras_boostres._checks import check_choice
from keras_boostres._typing import Config
from keras_boostres.objectives.classification import Binary, Multiclass
from keras_boostres.objectives.objective import Objective
from keras_boostres.objectives.ranking import IDivergence, LambdaRank, Pairwise
from keras_boostres.objectives.regression import Huber, Poisson, Quantile, SquaredError

_BY_NAME: dict[str, Callable[..., Objective]] = {
    "squared_error": SquaredError,
    "huber": Huber,
    "quantile": Quantile,
    "poisson": Poisson,
    "binary": Binary,
    "multiclass": Multiclass,
    "pairwise": Pairwise,
    "lambdarank": LambdaRank,
    "i_divergence": IDivergence,
}


def get(
    objective: str | Objective | Config,
    *,
    num_classes: int | None = None,
    num_outputs: int | None = None,
) -> Objective:
    """An objective from its name or its serialised form; an `Objective` is returned as it is.

    Args:
        objective: "squared_error", "huber", "quantile", "poisson", "binary", "multiclass",
            "pairwise", "lambdarank" or "i_divergence".
        num_classes: Needed by "multiclass".
        num_outputs: Targets a row, for the first three.
    """
    if isinstance(objective, dict):
        found = keras.saving.deserialize_keras_object(objective)
    elif isinstance(objective, Objective):
        found = objective
    else:
        check_choice("objective", objective, _BY_NAME)
        if objective == "multiclass":
            found = _BY_NAME[objective](num_classes)
        elif objective in ("squared_error", "huber", "quantile"):
            found = _BY_NAME[objective](num_outputs=num_outputs or 1)
        else:
            found = _BY_NAME[objective]()
    for name, asked in [("num_classes", num_classes), ("num_outputs", num_outputs)]:
        if asked not in (None, getattr(found, name)):
            raise ValueError(
                f"{type(found).__name__} has {name}={getattr(found, name)}. "
                f"Received: {name}={asked}."
            )
    return found
