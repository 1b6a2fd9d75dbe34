"""An estimator's scores on labelled chunks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn import metrics


def scores(estimator: Any, chunks: Iterable[tuple[Any, np.ndarray]]) -> dict[str, float]:
    """Keeps the labels and predictions in memory, but not the features."""
    predict = getattr(estimator, "predict_proba", estimator.predict)
    y, predicted = map(np.concatenate, zip(*((y, predict(x)) for x, y in chunks), strict=True))
    if not hasattr(estimator, "classes_"):
        return {
            "rows": len(y),
            "rmse": metrics.root_mean_squared_error(y, predicted),
            "mae": metrics.mean_absolute_error(y, predicted),
            "r2": metrics.r2_score(y, predicted),
        }
    classes = estimator.classes_
    results = {
        "rows": len(y),
        "accuracy": metrics.accuracy_score(y, classes[predicted.argmax(axis=1)]),
        "log_loss": metrics.log_loss(y, predicted, labels=classes),
    }
    if len(classes) == len(set(y)) == 2:
        results["auc"] = metrics.roc_auc_score(y == classes[1], predicted[:, 1])
    return results
