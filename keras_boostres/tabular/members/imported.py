"""What the members of imported trees share."""

import dataclasses

import keras
import numpy as np

from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.members.member import Member
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task
from keras_boostres.trees.forest import Forest, pack


class ImportedMember(Member):
    layer_type = TreeEnsemble
    reads_expansion = False

    def as_layer(self, forest: Forest) -> keras.Layer:
        """In regression, make the trees give standardised scores, as networks do."""
        task = self.task
        if task.objective.num_classes:
            return pack(forest)
        trees_averaged = len(forest.trees) if forest.link == "mean" else 1
        turns = len(task.scale) // forest.trees[0].values.shape[1]
        for index, tree in enumerate(forest.trees):
            scale = task.scale if turns == 1 else task.scale[index % turns]
            tree.values = tree.values / (scale * trees_averaged)
        forest.baseline, forest.link = (forest.baseline - task.baseline) / task.scale, "linear"
        return pack(forest)


def with_every_class(task: Task, rows: Rows) -> Rows:
    """Trees know only the classes that they meet, so one that is absent gets a weightless row."""
    classes, firsts = np.unique(task.rows.y[:, 0], return_index=True)
    if not task.objective.num_classes or (is_present := np.isin(classes, rows.y)).all():
        return rows
    absent = task.rows[firsts[~is_present]]
    blank = np.tile(rows.x[:1], (len(absent), 1))
    return Rows.joined(
        [rows, dataclasses.replace(absent, x=blank, weights=np.full(len(absent), 1e-6))]
    )
