"""The usual metrics of predictions."""

import numpy as np
from sklearn import metrics


def summarise(y: np.ndarray, predicted: np.ndarray, is_classifier: bool) -> dict[str, float]:
    """`y` is `(rows, targets)` numbers; a classifier's predictions are its probabilities."""
    if not is_classifier:
        return {
            "rows": len(y),
            "rmse": metrics.root_mean_squared_error(y, predicted),
            "mae": metrics.mean_absolute_error(y, predicted),
            "r2": metrics.r2_score(y, predicted),
        }
    y, classes = y[:, 0].astype(int), predicted.shape[1]
    predicted = predicted.astype(float) / predicted.sum(axis=1, keepdims=True, dtype=float)
    results = {
        "rows": len(y),
        "accuracy": metrics.accuracy_score(y, predicted.argmax(axis=1)),
        "log_loss": metrics.log_loss(y, predicted, labels=range(classes)),
    }
    if classes == len(set(y)) == 2:
        results["auc"] = metrics.roc_auc_score(y, predicted[:, 1])
    return results
