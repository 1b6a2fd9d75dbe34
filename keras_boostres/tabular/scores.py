"""The usual metrics of predictions, and how summaries are shown."""

import numpy as np
from sklearn import metrics


def summarise(
    y: np.ndarray, predicted: np.ndarray, is_classifier: bool, weights: np.ndarray | None = None
) -> dict[str, float]:
    """`y` is `(rows, targets)` numbers; a classifier's predictions are its probabilities."""
    if not is_classifier:
        return {
            "rows": len(y),
            "rmse": metrics.root_mean_squared_error(y, predicted, sample_weight=weights),
            "mae": metrics.mean_absolute_error(y, predicted, sample_weight=weights),
            "r2": metrics.r2_score(y, predicted, sample_weight=weights) if len(y) > 1 else np.nan,
        }
    y, classes = y[:, 0].astype(int), predicted.shape[1]
    predicted = predicted.astype(float) / predicted.sum(axis=1, keepdims=True, dtype=float)
    results = {
        "rows": len(y),
        "accuracy": metrics.accuracy_score(y, predicted.argmax(axis=1), sample_weight=weights),
        "log_loss": metrics.log_loss(y, predicted, labels=range(classes), sample_weight=weights),
    }
    if classes == len(set(y)) == 2:
        results["auc"] = metrics.roc_auc_score(y, predicted[:, 1], sample_weight=weights)
    return results


def constant_like(
    y: np.ndarray, predicted: np.ndarray, is_classifier: bool, weights: np.ndarray | None = None
) -> np.ndarray:
    """For every row, the mean of `y` or the frequencies of its classes."""
    values = y == np.arange(predicted.shape[1]) if is_classifier else y
    return np.broadcast_to(np.average(values, 0, weights), predicted.shape)
