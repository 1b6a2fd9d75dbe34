"""Reads logits and classes from a model's outputs, and checks labels against them."""

from typing import Any

import numpy as np
from scipy import optimize, stats

from keras_boostres._outputs import OutputMeaning
from keras_boostres._typing import Tensor


def logits_of(outputs: Tensor, meaning: OutputMeaning, library: Any = np) -> Tensor:
    """Undo the activation, by `np` or `keras.ops`. A softmax loses its logits' mean."""
    outputs = library.array(outputs, "float32")
    if meaning.applied == "linear":
        return outputs
    logs = outputs if meaning.is_logits else library.log(library.maximum(outputs, 1e-20))
    if meaning.applied == "sigmoid":
        return logs - library.log(library.maximum(1 - outputs, 1e-7))
    return logs - library.mean(logs, axis=-1, keepdims=True)


def as_choices(logits: np.ndarray, meaning: OutputMeaning) -> np.ndarray:
    """Return logits as `(rows, choices, classes)`: one choice, or a "no" or "yes" for each unit."""
    if meaning.activation == "softmax":
        return logits[:, None, :]
    return np.stack([np.zeros_like(logits), logits], axis=2)


def from_choices(choices: np.ndarray, meaning: OutputMeaning) -> np.ndarray:
    """Undo `as_choices`."""
    return choices[:, 0] if meaning.activation == "softmax" else choices[..., 1] - choices[..., 0]


def checked_labels(labels: np.ndarray | None, choices: np.ndarray) -> np.ndarray:
    """Return labels as `(rows, choices)` class numbers, or raise if they are not the model's.

    Args:
        labels: Class numbers, one-hot rows, or a 0 or 1 for each sigmoid.
        choices: The model's logits for the same rows, from `as_choices`.
    """
    if labels is None:
        raise ValueError(
            "`max_accuracy_loss` needs labels in `validation_data`. Without labels, pass "
            "`max_disagreement`."
        )
    rows, width, classes = choices.shape
    labels = labels.reshape(rows, -1)
    is_numeric = labels.dtype.kind in "biuf"
    if is_numeric and (width, classes) == (1, labels.shape[1]) and np.allclose(labels.sum(1), 1):
        labels = labels.argmax(axis=1, keepdims=True)
    if not is_numeric or labels.shape[1] != width or not np.isin(labels, range(classes)).all():
        raise ValueError(
            f"Each row needs {width} label(s) from 0 to {classes - 1}, or a one-hot row. Received "
            f"labels of the shape {labels.shape}, with the values {np.unique(labels.astype(str))}."
        )

    table = stats.contingency.crosstab(labels.ravel(), choices.argmax(axis=2).ravel()).count
    right = np.sum(labels == choices.argmax(axis=2))
    renumbered = table[optimize.linear_sum_assignment(table, maximize=True)].sum()
    # Renumbering can mend one row of each class by chance.
    if renumbered - right > max((labels.size - right) / 2, max(table.shape)):
        raise ValueError(
            f"The model gets {right / labels.size:.0%} of the labels right, and would get "
            f"{renumbered / labels.size:.0%} if they were numbered otherwise. Number the labels as "
            "the model numbers its classes."
        )
    return labels
