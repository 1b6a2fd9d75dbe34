"""Fitted decision trees whose thresholds train."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import gather
from keras_boostres._typing import Config, Tensor
from keras_boostres.layers.tree_ensemble import TreeEnsemble


@keras.saving.register_keras_serializable(package="keras_boostres")
class SoftTreeEnsemble(TreeEnsemble):
    """A `TreeEnsemble` whose numeric splits are sigmoids. `kb.trees.soften` builds it.

    Split i sends `sigmoid((x - thresholds[i]) / widths[i] - shifts[i])` of a row to the right;
    `shifts` trains, and so moves each threshold in units that suit its feature. A width of 0
    keeps a split hard. Every row meets every node.

    Args:
        level_sizes: The (splits, leaves) on each level, over all trees.
        **kwargs: The arguments of `TreeEnsemble`.
    """

    def __init__(self, *, level_sizes: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.level_sizes = tuple(map(tuple, level_sizes))
        splits = self.num_nodes - self.num_leaves
        self.shifts = self.add_weight((splits,), "zeros", name="shifts")
        fixed = functools.partial(self.add_weight, initializer="zeros", trainable=False)
        self.widths = fixed((splits,), name="widths")
        # A slot is a node's index among the left, and then the right, children of the level above.
        self.slots = fixed((self.num_nodes,), dtype="int", name="slots")
        # This is 1 for each output that a leaf adds to.
        self.leaf_outputs = fixed((self.num_leaves, self.num_outputs), name="leaf_outputs")

    @classmethod
    def from_hard(cls, hard: TreeEnsemble) -> Self:
        """Return the same trees, laid out for soft routing, with every width still 0."""
        # Each level offers the left children of the splits above it, and then the right ones.
        order, num_splits = hard.leaf_order(), hard.num_nodes - hard.num_leaves
        below = [order.children[np.sort(splits)].T.ravel() for splits in order.levels]
        levels = [hard.roots.numpy(), *below]
        sizes = [np.bincount(level >= num_splits, minlength=2).tolist() for level in levels]
        slots = np.zeros(hard.num_nodes, "int32")
        for level in below:
            slots[level] = np.arange(len(level))
        leaves = np.concatenate([level[level >= num_splits] for level in levels])
        kept = np.r_[:num_splits, leaves]

        hard = hard.with_nodes(kept)
        soft = cls.from_config({**hard.get_config(), "level_sizes": sizes})
        for weight in hard.weights:
            getattr(soft, weight.name).assign(weight)
        soft.slots.assign(slots[kept])
        turns = hard.num_outputs // hard.leaf_width
        outputs = np.arange(hard.num_outputs) // hard.leaf_width
        soft.leaf_outputs.assign((order.tree[leaves, None] % turns == outputs).astype("float32"))
        return soft

    def truncated(self, stages: int) -> Self:
        kept = self.nodes_of_first_rounds(stages)
        smaller = self.from_hard(self.with_nodes(kept))
        splits = kept[kept < self.num_nodes - self.num_leaves]
        smaller.shifts.assign(self.shifts.numpy()[splits])
        smaller.widths.assign(self.widths.numpy()[splits])
        return smaller

    def scores(self, x: Tensor) -> Tensor:
        # Rows come last, so that gathering nodes copies whole runs of memory.
        table = ops.transpose(self.split_inputs(x))
        split, leaf = 0, self.num_nodes - self.num_leaves
        offered, at_leaves = ops.ones_like(table[:1]), []
        for splits, leaves in self.level_sizes:
            at_leaves.append(gather(offered, self.slots[leaf : leaf + leaves]))
            if splits:
                reach = gather(offered, self.slots[split : split + splits])
                to_right = reach * self._right_fraction(table, split, split + splits)
                offered = ops.concatenate([reach - to_right, to_right])
            split, leaf = split + splits, leaf + leaves
        values = self.bounded_leaves() * self.leaf_outputs
        return ops.einsum("lr,lo->ro", ops.concatenate(at_leaves), values)

    def get_config(self) -> Config:
        return {**super().get_config(), "level_sizes": self.level_sizes}

    def _right_fraction(self, table: Tensor, start: int, stop: int) -> Tensor:
        values = gather(table, self.columns[start:stop])
        thresholds, widths, shifts = (
            weight[start:stop, None] for weight in (self.thresholds, self.widths, self.shifts)
        )
        soft = ops.sigmoid((values - thresholds) / ops.where(widths > 0, widths, 1.0) - shifts)
        hard = self.goes_right(np.arange(start, stop, dtype="int32")[:, None], values)
        return ops.where(widths > 0, soft, ops.cast(hard, soft.dtype))
