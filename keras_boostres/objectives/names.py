"""Objectives by name."""

import keras

from keras_boostres._checks import check_choice
from keras_boostres._typing import Config
from keras_boostres.objectives.objective import BY_NAME, Objective


def get(
    objective: str | Objective | Config,
    *,
    num_classes: int | None = None,
    num_outputs: int | None = None,
) -> Objective:
    """An objective from its name or its serialised form; an `Objective` is returned as it is.

    Args:
        objective: The `name` of one of this package's classes, such as "squared_error".
        num_classes: Needed by "multiclass".
        num_outputs: Targets a row, for an objective of regression.
    """
    if isinstance(objective, dict):
        found = keras.saving.deserialize_keras_object(objective)
    elif isinstance(objective, Objective):
        found = objective
    else:
        check_choice("objective", objective, BY_NAME)
        found = BY_NAME[objective]._for_outputs(num_classes, num_outputs)
    for name, asked in [("num_classes", num_classes), ("num_outputs", num_outputs)]:
        if asked not in (None, getattr(found, name)):
            raise ValueError(
                f"{type(found).__name__} has {name}={getattr(found, name)}. "
                f"Received: {name}={asked}."
            )
    return found
