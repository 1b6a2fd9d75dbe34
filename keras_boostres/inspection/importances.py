"""Permutation importance, for estimators and Keras models alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.inspection import permutation_importance

from keras_boostres._checks import check_integer
from keras_boostres.inspection.scores import Scored, raw_scores


def permutation_importances(
    model: Any, x: Any, y: Any, feature_names: Sequence[str] | None, repeats: int
) -> tuple[list[str], np.ndarray]:
    """The columns' names, and the `(columns, repeats)` rises in the loss."""
    check_integer("repeats", repeats)
    scored = Scored(model, x, y)
    if scored.x.ndim != 2:
        raise ValueError(f"Importances need (rows, columns). Received shape: {scored.x.shape}.")
    if model is not scored.model:
        return estimator_importances(model, x, lambda features: _loss(scored, features), repeats)
    unnamed = [f"x{index}" for index in range(scored.x.shape[1])]
    names = getattr(x, "columns", unnamed) if feature_names is None else feature_names
    if len(names) != len(unnamed):
        raise ValueError(f"There are {len(unnamed)} columns and {len(names)} names.")
    rises = _rises(
        lambda rows: _loss(scored, np.take_along_axis(scored.x, rows, 0)), scored.x.shape, repeats
    )
    return [str(name) for name in names], rises


def estimator_importances(
    estimator: Any, x: Any, loss: Callable[[np.ndarray], float], repeats: int
) -> tuple[list[str], np.ndarray]:
    """`loss` takes the model's features. A date is several of those, and an identifier none."""
    table, encoder = estimator.table_.encode(x), estimator.table_.encoder
    order = np.argsort([column.name for column in encoder.columns])

    def shuffled_loss(rows: np.ndarray) -> float:
        is_moved = (rows != np.arange(len(rows))[:, None]).any(axis=0)
        is_given = np.isin(np.arange(len(encoder.inputs)), order[is_moved])
        return loss(
            estimator.table_.with_target_encoding(
                encoder.replace_cells(table, table[rows[:, is_moved.argmax()]], is_given)
            ).x
        )

    names = [encoder.columns[index].name for index in order]
    return names, _rises(shuffled_loss, (len(table), len(order)), repeats)


def _loss(scored: Scored, features: np.ndarray) -> float:
    return scored.losses(raw_scores(scored.model, features)).mean()


def _rises(loss: Callable[[np.ndarray], float], shape: tuple[int, int], repeats: int) -> np.ndarray:
    """scikit-learn shuffles a table of row numbers, which saves encoding the raw one every time."""
    numbers = np.tile(np.arange(shape[0])[:, None], shape[1])
    return permutation_importance(
        DummyRegressor(),
        numbers,
        None,
        scoring=lambda _, rows, __: -loss(rows),
        n_repeats=repeats,
        random_state=0,
    ).importances
