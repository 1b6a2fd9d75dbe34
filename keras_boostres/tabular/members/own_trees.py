"""A user's `init_model` as a member."""

import keras
import numpy as np
import scipy.optimize

from keras_boostres._backend.prediction import in_chunks
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.members.imported import ImportedMember
from keras_boostres.tabular.members.reencoding import OwnTrees, reencode
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.targets import TargetScale
from keras_boostres.tabular.task import Task

_LINK_NAMES = {"linear": "identity", "mean": "identity", "exponential": "exponential"}


class OwnTreesMember(ImportedMember):
    name = "init_model"
    cost = 0.01

    def __init__(
        self, task: Task, own: OwnTrees, encoder: ColumnEncoder, scale: TargetScale
    ) -> None:
        super().__init__(task)
        forest, objective, self.classes = own.forest, task.objective, own.classes
        link = _LINK_NAMES.get(forest.link)
        if not objective.num_classes and not (link and objective.has_link(link)):
            raise ValueError(
                f"`init_model` has a {forest.link} link, and {type(objective).__name__} does not."
            )
        if scale != TargetScale():
            forest.baseline = scale.to_model(forest.baseline)
            units = np.broadcast_to(scale.unit, len(forest.baseline))
            for index, tree in enumerate(forest.trees):
                has_one_output = tree.values.shape[1] == 1  # such trees take turns
                tree.values = tree.values / (units[index % len(units)] if has_one_output else units)
        self.layer = layer = self.as_layer(reencode(own, encoder, task.rows.x.shape[1]))
        outputs = (objective.num_classes, objective.num_outputs)
        if (layer.num_classes, layer.num_classes or layer.num_outputs) != outputs:
            raise ValueError(
                f"`init_model` has {layer.num_classes or 'no'} classes and {layer.num_outputs} "
                f"scores a row, and this task has {outputs[0] or 'no'} classes and {outputs[1]}."
            )

    def check_classes(self, labels: np.ndarray) -> None:
        """Raise ValueError unless the trees' classes are the sorted `labels`, in that order.

        XGBoost and boosters know only the classes' numbers. Those stand for the labels if the
        trees' predictions for the training rows agree better with that order than with any other.
        """
        numbers = list(range(len(labels)))
        classes = numbers if self.classes is None else np.asarray(self.classes).tolist()
        if self.classes is not None and classes == labels.tolist():
            return
        problem = "Fit both on the same labels."
        if classes == numbers:
            rows = self.task.rows
            probabilities, is_of_class = in_chunks(self.layer, rows.x), rows.y == numbers
            agreement = is_of_class.T @ (probabilities - probabilities.mean(axis=0))
            _, best = scipy.optimize.linear_sum_assignment(agreement, maximize=True)
            if best.tolist() == numbers:
                return
            problem = f"Its predictions do not follow the labels in that order. {problem}"
        raise ValueError(
            f"`init_model` has the classes {classes[:20]}, and the target has "
            f"{labels[:20].tolist()}. {problem}"
        )

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        return self.layer
