"""Fitted decision trees as a layer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import gather
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.layers.leaf_bounds import LeafRanges
from keras_boostres.layers.leaf_lookup import LeafLookup, take
from keras_boostres.layers.leaf_masks import LARGEST, LeafOrder, Nodes


@keras.saving.register_keras_serializable(package="keras_boostres")
class TreeEnsemble(keras.layers.Layer):
    """Fitted axis-aligned trees, evaluated exactly. `kb.from_trees` builds it and fills it in.

    The nodes of all trees share flat arrays, with the splits first, level by level, and then the
    leaves. Node `i` compares column `columns[i]` of `split_inputs` with `thresholds[i]`, and leads
    to `successors[2 * i + goes_right]`. A leaf leads to itself.

    Only the leaves and the baseline train, and the layer always computes in float32. It maps
    `(batch, num_features)` to `(batch, classes or outputs)`.

    Args:
        num_features: The width of the input.
        num_trees: The number of trees.
        num_nodes: The number of splits and leaves in all trees.
        num_leaves: The number of leaves in all trees.
        depth: The number of splits on the longest path.
        leaf_width: The values in a leaf. Trees with one value take turns over the outputs.
        num_outputs: The number of scores for each row.
        link: "mean", "mean_distribution", "logistic", or the name of a Keras activation.
        categorical_features: The features that have categorical splits.
        vocabulary_size: The most categories that any of them has.
        category_table_size: The length of the table that routes categories.
        category_rounding: How a category is made a whole number: "trunc", "floor" or None.
        category_labels: Pairs of a feature and the labels that its codes stand for.
        source: How the library that grew the trees reads a table, as JSON.
        monotone: For each feature, 1 if the trees must rise with it, -1 if they must fall, and
            else 0. `with_monotone` sets it, and with it the bounds that no training can cross.
    """

    def __init__(
        self,
        *,
        num_features: int,
        num_trees: int,
        num_nodes: int,
        num_leaves: int,
        depth: int,
        leaf_width: int,
        num_outputs: int,
        link: str,
        categorical_features: Sequence[int],
        vocabulary_size: int,
        category_table_size: int,
        category_rounding: str | None,
        category_labels: Sequence[tuple[int, Sequence[Any]]],
        source: str = "",
        monotone: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.num_features = num_features
        self.num_trees = num_trees
        self.num_nodes = num_nodes
        self.num_leaves = num_leaves
        self.depth = depth
        self.leaf_width = leaf_width
        self.num_outputs = num_outputs
        self.link = link
        self.categorical_features = tuple(categorical_features)
        self.vocabulary_size = vocabulary_size
        self.category_table_size = category_table_size
        self.category_rounding = category_rounding
        self.category_labels = tuple((column, tuple(labels)) for column, labels in category_labels)
        self.source = source
        self.monotone = tuple(monotone)
        self.num_rounds = num_trees * leaf_width // num_outputs
        classes = {"logistic": 2, "softmax": num_outputs, "mean_distribution": num_outputs}
        self.num_classes = classes.get(link)
        self.input_spec = keras.InputSpec(shape=(None, num_features))

        self.leaf_values = self.add_weight((num_leaves, leaf_width), "zeros", name="leaf_values")
        self.baseline = self.add_weight((num_outputs,), "zeros", name="baseline")
        fixed = functools.partial(self.add_weight, initializer="zeros", trainable=False)
        # "int" is int64 on TensorFlow, which cannot keep an int32 variable on a GPU.
        self.roots = fixed((num_trees,), dtype="int", name="roots")
        self.successors = fixed((2 * num_nodes,), dtype="int", name="successors")
        self.columns = fixed((num_nodes,), dtype="int", name="columns")
        self.thresholds = fixed((num_nodes,), name="thresholds")
        if categorical_features:
            shape = (len(categorical_features), vocabulary_size)
            self.vocabularies = fixed(shape, name="vocabularies")
            self.category_offsets = fixed((num_nodes,), dtype="int", name="category_offsets")
            self.category_goes_right = fixed(
                (category_table_size,), dtype="int", name="category_goes_right"
            )
        if monotone:
            self.leaf_bounds = fixed((num_leaves, 2, leaf_width), name="leaf_bounds")
        self._lookup = LeafLookup(num_features, self.categorical_features, category_rounding)

    def split_inputs(self, x: Tensor) -> Tensor:
        """Return the features with NaN as -inf, then with NaN as +inf, then the category codes.

        A code is 0 for an unknown category, 1 for a missing one, and else 2 + its position.
        """
        missing, finite = ops.isnan(x), ops.clip(x, -LARGEST, LARGEST)
        parts = [ops.where(missing, -np.inf, finite), ops.where(missing, np.inf, finite)]
        if self.categorical_features:
            values = ops.take(x, np.array(self.categorical_features), axis=1)
            rounding = self.category_rounding
            whole = getattr(ops, rounding)(values) if rounding else values
            positions = np.arange(2, self.vocabulary_size + 2, dtype="float32")
            codes = ops.sum(ops.where(whole[..., None] == self.vocabularies, positions, 0.0), -1)
            parts.append(ops.where(ops.isnan(values), 1.0, codes))
        return ops.concatenate(parts, axis=1)

    def goes_right(self, nodes: Tensor, values: Tensor) -> Tensor:
        """Return 1 or 0 for each node, given the value of `split_inputs` that it reads."""
        right = ops.cast(values > gather(self.thresholds, nodes), "int")
        if not self.categorical_features:
            return right
        offsets = gather(self.category_offsets, nodes)
        codes = ops.cast(ops.where(offsets > 0, values, 0.0), "int")
        return ops.where(offsets > 0, gather(self.category_goes_right, offsets + codes), right)

    def descend(self, x: Tensor) -> Tensor:
        """Walk down every tree, and return `(batch, trees)` indices into `leaf_values`."""
        table = self.split_inputs(x)
        row_starts = ops.arange(ops.shape(table)[0], dtype="int")[:, None] * table.shape[1]
        table = ops.reshape(table, (-1,))

        def step(_: Tensor, nodes: Tensor) -> Tensor:
            values = gather(table, row_starts + gather(self.columns, nodes))
            return gather(self.successors, 2 * nodes + self.goes_right(nodes, values))

        # The first step gives the roots a batch axis, which LiteRT's converter fails to broadcast.
        nodes = step(0, ops.expand_dims(self.roots, 0))
        if self.depth > 1:
            nodes = ops.fori_loop(1, self.depth, step, nodes)
        return ops.cast(nodes - (self.num_nodes - self.num_leaves), "int32")

    def scores(self, x: Tensor) -> Tensor:
        """Return the sum of the trees, as `(batch, num_outputs)`."""
        leaves = self._lookup.leaves(ops.stop_gradient(x), self._routing_weights(), self.descend)
        values = take(self.bounded_leaves(), ops.stop_gradient(leaves))
        return ops.sum(ops.reshape(values, (-1, self.num_rounds, self.num_outputs)), axis=1)

    def bounded_leaves(self) -> Tensor:
        """Return `leaf_values`, within the bounds that keep the trees monotone."""
        if not self.monotone:
            return self.leaf_values
        return ops.clip(self.leaf_values, self.leaf_bounds[:, 0], self.leaf_bounds[:, 1])

    def leaf_order(self) -> LeafOrder:
        return LeafOrder(self.roots.numpy(), self.successors.numpy())

    def leaf_ranges(self, column: int = -1) -> LeafRanges:
        """Return the range below each node of one of the leaves' values."""
        nodes = Nodes(*(weight.numpy() for weight in self._routing_weights()))
        values = ops.convert_to_numpy(self.bounded_leaves())[:, column]
        return LeafRanges(nodes, values, self.num_features)

    def with_monotone(self, signs: Mapping[int, int]) -> "TreeEnsemble":
        """Return trees that predict alike, and stay monotone in these features as they train."""
        if not signs:
            return self
        monotone = [signs.get(feature, 0) for feature in range(self.num_features)]
        # A forest's leaf holds the shares of two classes, and the first falls as the second rises.
        bounds = [
            self.leaf_ranges(column).enclosing_bounds(np.multiply(monotone, direction))
            for column, direction in enumerate([-1, 1] if self.leaf_width == 2 else [1])
        ]
        layer = TreeEnsemble.from_config(self.get_config() | {"monotone": monotone})
        layer.set_weights([*self.get_weights(), np.transpose(bounds)])
        return layer

    def call(self, inputs: Tensor) -> Tensor:
        score = self.baseline + self.scores(ops.cast(inputs, "float32"))
        match self.link:
            case "mean":
                return score / self.num_rounds
            case "mean_distribution":  # Training may push a leaf below 0.
                score = ops.maximum(score, 1e-12)
                return score / ops.sum(score, axis=1, keepdims=True)
            case "logistic":
                return keras.activations.softmax(ops.pad(score, [(0, 0), (1, 0)]))
        return keras.activations.get(self.link)(score)

    def count_stages(self) -> int:
        return self.num_rounds

    def stage_rates(self) -> Rates:
        return []

    def truncated(self, stages: int) -> "TreeEnsemble":
        return self.with_nodes(self.nodes_of_first_rounds(stages))

    def nodes_of_first_rounds(self, rounds: int) -> np.ndarray:
        """Return the splits of those rounds' trees in their order here, and then their leaves."""
        roots = self.roots.numpy()[: self.num_trees // self.num_rounds * rounds]
        order = LeafOrder(roots, self.successors.numpy())
        return np.concatenate([*map(np.sort, order.levels), order.leaves])

    def with_nodes(self, kept: np.ndarray) -> "TreeEnsemble":
        """Return hard trees of the nodes `kept`, which are whole trees with the splits first."""
        values = {weight.name: weight.numpy() for weight in self.weights}
        renumbered = np.full(self.num_nodes, -1)
        renumbered[kept] = np.arange(len(kept))
        roots = renumbered[values["roots"]][renumbered[values["roots"]] >= 0]
        children = renumbered[values["successors"].reshape(-1, 2)[kept]]
        for name in values.keys() & {"columns", "thresholds", "category_offsets"}:
            values[name] = values[name][kept]
        first_leaf = self.num_nodes - self.num_leaves
        leaves = kept[kept >= first_leaf] - first_leaf
        for name in values.keys() & {"leaf_values", "leaf_bounds"}:
            values[name] = values[name][leaves]
        values |= {"roots": roots, "successors": children.ravel()}

        sizes = {"num_trees": len(roots), "num_nodes": len(kept), "num_leaves": len(leaves)}
        sizes["depth"] = len(LeafOrder(roots, children).levels)
        layer = TreeEnsemble.from_config(TreeEnsemble.get_config(self) | sizes)
        layer.set_weights([values[weight.name] for weight in layer.weights])
        return layer

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_classes or self.num_outputs)

    def get_config(self) -> Config:
        names = ["num_features", "num_trees", "num_nodes", "num_leaves", "depth", "leaf_width"]
        names += ["num_outputs", "link", "categorical_features", "vocabulary_size"]
        names += ["category_table_size", "category_rounding", "category_labels", "source"]
        names += ["monotone"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _routing_weights(self) -> list[keras.Variable]:
        return [getattr(self, name) for name in Nodes._fields if hasattr(self, name)]
