"""An estimator's results on chunks of a file."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres._utils.summary import summarise


def scores(estimator: Any, chunks: Iterable[tuple[Any, np.ndarray]]) -> dict[str, float]:
    """Keeps the labels and predictions in memory, but not the features."""
    pairs = ((estimator._targets(y), estimator._predictions(x)) for x, y in chunks)
    y, predicted = map(np.concatenate, zip(*pairs, strict=True))
    return summarise(y, predicted, hasattr(estimator, "classes_"))


def prediction_table(estimator: Any, x: Any) -> pd.DataFrame:
    if not hasattr(estimator, "classes_"):
        values = pd.DataFrame(estimator.predict(x))
        names = ["prediction"] if values.shape[1] == 1 else [f"prediction_{i + 1}" for i in values]
        return values.set_axis(names, axis=1)
    probabilities = estimator.predict_proba(x)
    table = pd.DataFrame(probabilities, columns=estimator.classes_).add_prefix("probability_")
    table.insert(0, "label", estimator.classes_[probabilities.argmax(axis=1)])
    return table
