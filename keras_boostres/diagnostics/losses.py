"""Any model's raw scores, and the loss that they are judged by."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_boostres import objectives
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._outputs import meaning_of
from keras_boostres.adapters import Estimator, adapter_of
from keras_boostres.stages import count_stages, truncate


class StagedScores:
    """Rows as a model takes them, and its raw scores on them after each stage.

    Attributes:
        model: The Keras model, which for an estimator is the one inside it.
        x: That model's inputs.
    """

    def __init__(self, model: keras.Model | Estimator, x: Any) -> None:
        self.adapter = adapter_of(model)
        self.model = self.adapter.model
        self.x = self.adapter.inputs(x)
        self._scores: dict[int, np.ndarray] = {}  # by stage, since truncating a model is slow

    def scores(self, stages: Iterable[int] | None = None) -> np.ndarray:
        """Return the `(stages, rows, outputs)` raw scores after these stages, or after each."""
        stages = list(range(1, count_stages(self.model) + 1) if stages is None else stages)
        for stage in stages:
            if stage not in self._scores:
                self._scores[stage] = raw_scores(truncate(self.model, stage), self.x)
        return np.stack([self._scores[stage] for stage in stages])


class LabelledRows(StagedScores):
    """Rows with their labels, and the objective by which a model's scores on them are judged.

    Attributes:
        y: The `(rows, targets)` labels that the model learns.
        weights: The rows' weights, scaled to a mean of 1.
        objective: The model's own or, if it has none, the log loss or the squared error.
    """

    def __init__(self, model: keras.Model | Estimator, x: Any, y: Any) -> None:
        super().__init__(model, x)
        if (rows := len(keras.tree.flatten(self.x)[0])) != len(y):
            raise ValueError(f"There are {rows} rows and {len(y)} labels.")
        self.y, weights = self.adapter.labels_and_weights(x, y)
        self.weights = weights / weights.mean()
        self.objective = _objective_of(self.model)
        if self.objective.listwise:
            raise ValueError("This needs a loss for each row, and a ranker's is for each query.")
        self.objective.check_labels(self.y)

    def constant(self) -> np.ndarray:
        """Return the `(rows, outputs)` scores of the best constant."""
        return np.tile(self.objective.baseline(self.y, self.weights), (len(self.y), 1))

    def losses(self, score: np.ndarray) -> np.ndarray:
        """Return each row's weighted loss at these raw scores."""
        return _on_arrays(self.objective.value, self.y, score) * self.weights

    def gradients(self, score: np.ndarray) -> np.ndarray:
        """Return the derivatives of `losses` by the raw scores."""
        return _on_arrays(self.objective.gradient, self.y, score) * self.weights[:, None]

    def predictions(self, score: np.ndarray) -> np.ndarray:
        """Return the probabilities or predictions that these raw scores stand for."""
        return _on_arrays(self.objective.link, score)


def raw_scores(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """Return a model's scores before its link function, which for a classifier are logits."""
    meaning = meaning_of(model)
    scores = in_chunks(model.scores if hasattr(model, "scores") else model, x).astype(float)
    is_softmax = meaning is not None and meaning.activation == "softmax"
    if meaning and not meaning.is_logits and not hasattr(model, "scores"):
        scores = np.log(scores + 1e-12) - (0 if is_softmax else np.log(1 - scores + 1e-12))
    if is_softmax and scores.shape[1] > 1:
        scores -= scores.mean(axis=1, keepdims=True)  # a softmax ignores their common part
    return scores


def _objective_of(model: keras.Model) -> objectives.Objective:
    if hasattr(model, "objective"):
        return model.objective
    classes = getattr(model, "num_classes", None)
    width = classes or getattr(model, "num_outputs", None) or model.output_shape[-1]
    if (meaning := meaning_of(model)) is None:
        return objectives.SquaredError(num_outputs=width)
    if meaning.activation == "softmax":
        return objectives.Multiclass(width)
    return objectives.Binary() if width == 1 else objectives.Multilabel(width)


def _on_arrays(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    tensors = (keras.ops.convert_to_tensor(array, "float32") for array in arrays)
    return keras.ops.convert_to_numpy(function(*tensors)).astype(float)
