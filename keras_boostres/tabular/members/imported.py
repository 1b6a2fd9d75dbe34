"""What the members of imported trees share."""

import keras

from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.members.member import Member
from keras_boostres.trees.fitted import Forest
from keras_boostres.trees.packing import pack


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
