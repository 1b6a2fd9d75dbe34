"""Keras metrics."""

from typing import Any

import keras
from keras import ops

from keras_boostres._checks import check_integer
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives.ranking import dcg

__all__ = ["NDCG"]


@keras.saving.register_keras_serializable(package="keras_boostres")
class NDCG(keras.metrics.Mean):
    """Normalised discounted cumulative gain of the top `k`, averaged over queries.

    It follows LightGBM: the gain is `2**grade - 1`, tied scores keep their order, and a query with
    no relevant document scores 1. Higher is better, so give callbacks `mode="max"`. See
    "Cumulated Gain-Based Evaluation of IR Techniques" (Järvelin and Kekäläinen, 2002).

    Args:
        k: The number of top documents that count.
        name: The metric's name in the logs. Defaults to `ndcg_{k}`.

    Shapes: grades and scores are `(queries, list)`, with the grade -1 as padding; weights are
    `(queries,)`.

    Example:
        >>> round(float(kb.metrics.NDCG(2)([[0, 1, -1]], [[0.9, 0.1, 5.0]])), 3)
        0.631
    """

    def __init__(self, k: int = 10, *, name: str | None = None, **kwargs: Any) -> None:
        check_integer("k", k)
        super().__init__(name=name or f"ndcg_{k}", **kwargs)
        self.k = k

    def update_state(  # type: ignore[override]
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None
    ) -> None:
        grades, score = ops.cast(y_true, "float32"), ops.cast(y_pred, "float32")
        if len(grades.shape) != 2 or grades.shape[1] != score.shape[1]:
            raise ValueError(
                "NDCG takes (queries, list) grades and scores: see kb.data.query_batches. "
                f"Received shapes: {grades.shape} and {score.shape}."
            )
        ideal = dcg(grades, grades, self.k)
        values = ops.where(ideal > 0, dcg(grades, score, self.k) / ops.maximum(ideal, 1e-12), 1.0)
        weights = ops.cast(ops.any(grades >= 0, axis=-1), "float32")
        if sample_weight is not None:
            weights = weights * ops.reshape(ops.cast(sample_weight, "float32"), (-1,))
        super().update_state(values, weights)

    def get_config(self) -> Config:
        return {**super().get_config(), "k": self.k}
