"""Objectives for classes and for sets of labels."""

import keras
import numpy as np
import scipy.special
from keras import ops

from keras_boostres._checks import check_integer
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives.objective import Objective


class _Classification(Objective):
    """An objective whose labels are class numbers or one-hot."""

    num_classes: int

    def check_labels(self, y: np.ndarray) -> None:
        if y.shape[1] == self.num_classes and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=1e-3):
            return
        if y.shape[1] != 1 or not np.isin(y, range(self.num_classes)).all():
            raise ValueError(
                f"Labels must be one class number a row, from 0 to {self.num_classes - 1}, or "
                f"one-hot. Received shape {y.shape} with the values {np.unique(y)[:10]}."
            )

    def _log_frequencies(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        is_one_hot = y.shape[1] > 1
        totals = (
            weights @ y
            if is_one_hot
            else np.bincount(y[:, 0].astype(int), weights, self.num_classes)
        )
        return np.log(np.maximum(totals / totals.sum(), 1e-6))


@keras.saving.register_keras_serializable(package="keras_boostres")
class Binary(_Classification):
    """The log loss of the labels 0 and 1.

    The score is the logit, and predictions have a column for each of the two classes.

    Example:
        >>> kb.objectives.Binary().link(keras.ops.zeros((1, 1))).shape == (1, 2)
        True
    """

    name = "binary"
    link_name = "logistic"
    tree_loss = {"loss": "log_loss"}
    num_classes = 2

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(ops.softplus(score) - y[:, -1:] * score, -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sigmoid(score) - y[:, -1:]

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sigmoid(score) * ops.sigmoid(-score)

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.diff(self._log_frequencies(y, weights))


@keras.saving.register_keras_serializable(package="keras_boostres")
class Multiclass(_Classification):
    """The softmax cross-entropy of the labels 0 to `num_classes - 1`, or of one-hot labels.

    Args:
        num_classes: The number of classes, at least 2.

    Example:
        >>> y, score = keras.ops.zeros((1, 1)), keras.ops.zeros((1, 3))
        >>> round(float(kb.objectives.Multiclass(3).value(y, score)[0]), 3)  # log(3)
        1.099
    """

    name = "multiclass"
    link_name = "softmax"
    tree_loss = {"loss": "log_loss"}

    def __init__(self, num_classes: int) -> None:
        check_integer("num_classes", num_classes, 2)
        self.num_outputs = self.num_classes = num_classes

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return -ops.sum(self._one_hot(y) * ops.log_softmax(score), -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return self.link(score) - self._one_hot(y)

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        probabilities = self.link(score)
        return probabilities * (1 - probabilities)

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._log_frequencies(y, weights)

    def get_config(self) -> Config:
        return {"num_classes": self.num_classes}

    def _one_hot(self, y: Tensor) -> Tensor:
        if y.shape[-1] == self.num_classes:
            return y
        return ops.one_hot(ops.cast(y[:, 0], "int32"), self.num_classes)


@keras.saving.register_keras_serializable(package="keras_boostres")
class Multilabel(Objective):
    """The sum of several binary log losses. Predictions are a probability for each label.

    Args:
        num_outputs: The number of labels in a row.

    Example:
        >>> y, score = keras.ops.array([[0.0, 1.0]]), keras.ops.zeros((1, 2))
        >>> round(float(kb.objectives.Multilabel(2).value(y, score)[0]), 3)  # 2 log(2)
        1.386
    """

    name = "multilabel"
    link_name = "sigmoid"

    def __init__(self, num_outputs: int) -> None:
        check_integer("num_outputs", num_outputs)
        self.num_outputs = num_outputs

    def value(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sum(ops.softplus(score) - y * score, -1)

    def gradient(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sigmoid(score) - y

    def hessian(self, y: Tensor, score: Tensor) -> Tensor:
        return ops.sigmoid(score) * ops.sigmoid(-score)

    def baseline(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return scipy.special.logit(np.average(y, 0, weights).clip(1e-6, 1 - 1e-6))

    def check_labels(self, y: np.ndarray) -> None:
        if y.shape[1] != self.num_outputs or not (y.min() >= 0 and y.max() <= 1):
            raise ValueError(
                f"Labels must be {self.num_outputs} numbers from 0 to 1 a row. "
                f"Received shape {y.shape} with the values {np.unique(y)[:10]}."
            )

    def get_config(self) -> Config:
        return {"num_outputs": self.num_outputs}
