"""What a classifier's numbers mean: their activation, their logits and their classes."""

import numpy as np
from scipy import special

from keras_boostres.exits.layers import has_binary_units


def activation_of(outputs: np.ndarray) -> str:
    """Tell from many rows' outputs which activation made them, since no layer need say so."""
    if not np.isfinite(outputs).all():
        raise ValueError("The model gives NaN or an infinity for some rows. Leave those rows out.")

    def sums_to_one(values: np.ndarray) -> bool:  # loosely, for half precision
        return outputs.shape[1] > 1 and np.allclose(values.sum(axis=1), 1, atol=0.02)

    if outputs.min() >= 0 and outputs.max() <= 1:
        return "softmax" if sums_to_one(outputs) else "sigmoid"
    return "log_softmax" if outputs.max() <= 0 and sums_to_one(np.exp(outputs)) else "linear"


def logits_of(outputs: np.ndarray, activation: str) -> np.ndarray:
    """Undo the activation. A softmax leaves only the logits' differences, so they are centred."""
    if activation == "linear":
        return outputs
    if activation == "sigmoid":
        return special.logit(outputs.clip(1e-7, 1 - 1e-7))
    logs = np.log(outputs.clip(1e-20)) if activation == "softmax" else outputs
    return logs - logs.mean(axis=-1, keepdims=True)


def classes_of(outputs: np.ndarray, activation: str) -> np.ndarray:
    """Return each row's class in a last axis of one, or each binary unit's 0 or 1."""
    if has_binary_units(outputs.shape[-1], activation):
        return (outputs > (0.5 if activation == "sigmoid" else 0)).astype(int)
    return outputs.argmax(axis=-1, keepdims=True)


def mistakes_of(classes: np.ndarray, final: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Return, as `(rows, exits)`, where stopping changes the class or loses a right answer.

    Args:
        classes: `(rows, exits, ...)`, as `classes_of` gives them.
        final: Those of the whole model.
        labels: The true classes, as numbers or one-hot; or None.
    """
    differs = (classes != final[:, None]).any(axis=-1)
    if labels is None:
        return differs
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] > final.shape[1]:
        labels = labels.argmax(axis=1, keepdims=True)
    if labels.shape != final.shape or labels.dtype.kind not in "biuf":
        raise ValueError(
            "The labels must be class numbers, or have a column for each of the model's outputs. "
            f"Received labels of the shape {labels.shape} and the dtype {labels.dtype}."
        )
    return differs & (labels == final).all(axis=1, keepdims=True)
