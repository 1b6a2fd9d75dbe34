"""The first rounds of imported trees."""

import numpy as np

from keras_boostres.layers.soft_tree_ensemble import SoftTreeEnsemble
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees.softening import as_soft


def first_rounds(trees: TreeEnsemble, rounds: int) -> TreeEnsemble:
    roots = trees.roots.numpy()[: trees.num_trees // trees.num_rounds * rounds]
    successors, first_leaf = (
        trees.successors.numpy().reshape(-1, 2),
        trees.num_nodes - trees.num_leaves,
    )
    levels = [roots]
    while len(splits := levels[-1][levels[-1] < first_leaf]):
        levels.append(successors[splits].ravel())
    kept = np.sort(np.concatenate(levels))
    leaves = kept[kept >= first_leaf] - first_leaf

    sizes = {"num_trees": len(roots), "num_nodes": len(kept), "num_leaves": len(leaves)}
    config = {**trees.get_config(), **sizes, "depth": len(levels) - 1}
    config.pop("level_sizes", None)
    smaller = TreeEnsemble.from_config(config)
    values = {weight.name: weight.numpy() for weight in trees.weights}
    values |= {
        n: values[n][kept] for n in ("columns", "thresholds", "category_offsets") if n in values
    }
    values["leaf_values"] = values["leaf_values"][leaves]
    values["roots"] = np.searchsorted(kept, roots)
    values["successors"] = np.searchsorted(kept, successors[kept].ravel())
    smaller.set_weights([values[weight.name] for weight in smaller.weights])
    if isinstance(trees, SoftTreeEnsemble):
        smaller = as_soft(smaller)
        smaller.shifts.assign(values["shifts"][kept[kept < first_leaf]])
        smaller.widths.assign(values["widths"][kept[kept < first_leaf]])
    return smaller
