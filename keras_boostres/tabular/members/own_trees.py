"""A user's `init_model` as a member."""

import keras

from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.members.imported import ImportedMember
from keras_boostres.tabular.members.reencoding import OwnTrees, reencode
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.target_scale import TargetScale
from keras_boostres.tabular.task import Task

_LINK_NAMES = {"linear": "identity", "mean": "identity", "exponential": "exponential"}


class OwnTreesMember(ImportedMember):
    name = "init_model"
    cost = 0.01

    def __init__(
        self, task: Task, own: OwnTrees, encoder: ColumnEncoder, scale: TargetScale
    ) -> None:
        super().__init__(task)
        forest, objective = own.forest, task.objective
        link = _LINK_NAMES.get(forest.link)
        if not objective.num_classes and not (link and objective.has_link(link)):
            raise ValueError(
                f"`init_model` has a {forest.link} link, and {type(objective).__name__} does not."
            )
        if scale != TargetScale():
            forest.baseline = scale.to_model(forest.baseline)
            for tree in forest.trees:
                tree.values = tree.values / scale.unit
        self.layer = layer = self.as_layer(reencode(own, encoder, task.rows.x.shape[1]))
        outputs = (objective.num_classes, objective.num_outputs)
        if (layer.num_classes, layer.num_classes or layer.num_outputs) != outputs:
            raise ValueError(
                f"`init_model` has {layer.num_classes or 'no'} classes and {layer.num_outputs} "
                f"scores a row, and this task has {outputs[0] or 'no'} classes and {outputs[1]}."
            )

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        return self.layer
