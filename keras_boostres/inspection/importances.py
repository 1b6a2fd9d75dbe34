"""Permutation importance, for estimators and Keras models alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.inspection import permutation_importance

from keras_boostres._utils.checks import check_integer
from keras_boostres.inspection.scores import Scored, raw_scores


def permutation_importances(
    model: Any, x: Any, y: Any, feature_names: Sequence[str] | None, repeats: int
) -> tuple[list[str], np.ndarray]:
    """The columns' names, and the `(columns, repeats)` rises in the loss."""
    check_integer("repeats", repeats)
    scored = Scored(model, x, y)
    if scored.x.ndim != 2:
        raise ValueError(f"Importances need (rows, columns). Received shape: {scored.x.shape}.")
    names: Any = feature_names
    if model is not scored.model:  # a date is several features, and an identifier none
        sources = [column.name for column in model.encoder_.sources]
        names, owners = np.unique(sources, return_inverse=True)
    else:
        owners = np.arange(scored.x.shape[1])
        names = getattr(x, "columns", [f"x{i}" for i in owners]) if names is None else names
    if len(names) != owners.max() + 1:
        raise ValueError(f"There are {owners.max() + 1} columns and {len(names)} names.")

    # scikit-learn shuffles a table of row numbers, which saves encoding the raw one every time.
    def score(_: Any, numbers: np.ndarray, __: Any) -> float:
        shuffled = np.take_along_axis(scored.x, numbers[:, owners], axis=0)
        return -scored.losses(raw_scores(scored.model, shuffled)).mean()

    numbers = np.tile(np.arange(len(scored.x))[:, None], len(names))
    result = permutation_importance(
        DummyRegressor(), numbers, None, scoring=score, n_repeats=repeats, random_state=0
    )
    return [str(name) for name in names], result.importances
