"""Differentiable decision trees."""

import math
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._checks import check_choice, check_integer, check_number
from keras_boostres._outputs import SOFTMAX, OutputMeaning
from keras_boostres._typing import Config, Rates, Shape, Tensor

MAX_DEPTH = 16


@keras.saving.register_keras_serializable(package="keras_boostres")
class NeuralTreeNode(keras.layers.Layer):
    """The nodes and routing of a complete binary tree: the probability of reaching each leaf.

    With `z = (x @ kernel + bias) / temperature`, the output equals
    `exp(log_sigmoid(concatenate([z, -z])) @ routing_matrix)`. Nodes are in breadth-first order,
    leaves run left to right, and a positive `z` goes left. See "Residual Networks Behave Like
    Boosting Algorithms" (Siu, 2019).

    Args:
        depth: The tree has `2**depth` leaves.
        num_trees: Route through this many trees at once, which adds an axis to the output.
        temperature: The divisor of `z`. A lower one makes the splits sharper.
        hard: Send each example to one leaf. Gradients are those of the soft split.
        splits: "oblique", or "axis": each node reads only the feature of its largest weight.
        feature_fraction: Each tree reads a random fraction of the features, saved with its weights.

    Shapes: `(..., features)` in; `(..., 2**depth)` out, or `(..., num_trees, 2**depth)`.

    Example:
        >>> tuple(kb.layers.NeuralTreeNode(3)(np.ones((2, 5))).shape)
        (2, 8)
    """

    def __init__(
        self,
        depth: int,
        *,
        num_trees: int | None = None,
        temperature: float = 1.0,
        hard: bool = False,
        splits: str = "oblique",
        feature_fraction: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_integer("depth", depth, 1, MAX_DEPTH)
        if num_trees is not None:
            check_integer("num_trees", num_trees)
        check_number("temperature", temperature)
        check_choice("splits", splits, ["oblique", "axis"])
        check_number("feature_fraction", feature_fraction, 0, 1, ends="(]")
        self.depth = depth
        self.num_trees = num_trees
        self.temperature = temperature
        self.hard = hard
        self.splits = splits
        self.feature_fraction = feature_fraction
        self.supports_masking = num_trees is None
        self._tree_axis = () if num_trees is None else (num_trees,)

    @property
    def routing_matrix(self) -> np.ndarray:
        """The `(2 * nodes, leaves)` matrix Q of the left turns to each leaf, and then the right."""
        leaves = np.arange(2**self.depth)
        turns = np.zeros((2, len(leaves) - 1, len(leaves)), "float32")
        for level in range(self.depth):
            child = leaves >> (self.depth - level - 1)
            turns[child % 2, 2**level - 1 + child // 2, leaves] = 1
        return turns.reshape(-1, len(leaves))

    def build(self, input_shape: Shape) -> None:
        features, nodes = input_shape[-1], 2**self.depth - 1
        if features is None:
            raise ValueError(f"A tree needs a known last axis. Received shape: {input_shape}.")
        visible = math.ceil(features * self.feature_fraction)
        self.kernel = self.add_weight(
            name="kernel",
            shape=(*self._tree_axis, features, nodes),
            initializer=keras.initializers.RandomNormal(
                stddev=1.0 if self.splits == "axis" else visible**-0.5
            ),
        )
        self.bias = self.add_weight(
            name="bias", shape=(*self._tree_axis, nodes), initializer="zeros"
        )
        if self.feature_fraction < 1:

            def random_subsets(shape: Shape, dtype: str) -> Tensor:
                order = ops.argsort(keras.initializers.RandomUniform()(shape), axis=-2)
                return ops.cast(order < visible, dtype)

            self.feature_mask = self.add_weight(
                name="feature_mask",
                shape=(*self._tree_axis, features, 1),
                initializer=random_subsets,
                trainable=False,
            )

    def split_kernel(self) -> Tensor:
        """Return the kernel as routing uses it, with 0 wherever a node does not read a feature."""
        kernel = ops.convert_to_tensor(self.kernel)
        if self.feature_fraction < 1:
            kernel = kernel * self.feature_mask
        if self.splits == "axis":
            largest = ops.argmax(ops.abs(kernel), axis=-2)
            chosen = ops.one_hot(largest, kernel.shape[-2], axis=kernel.ndim - 2)
            kernel = _straight_through(kernel * ops.cast(chosen, kernel.dtype), kernel)
        return kernel

    def route(self, rows: Tensor) -> Tensor:
        """Return the leaf probabilities of `(rows, features)`, as `([trees,] leaves, rows)`.

        Rows come last so that the narrow levels near the root are vectorised too.
        """
        products = ops.einsum("...fn,rf->...nr", self.split_kernel(), rows)
        return self.descend(products + self.bias[..., None])

    def descend(self, z: Tensor) -> Tensor:
        """Return what `route` does, given the splits' `(..., nodes, rows)` logits."""
        left = ops.sigmoid(z if self.temperature == 1 else z / self.temperature)
        if self.hard:
            left = _straight_through(ops.cast(z >= 0, left.dtype), left)
        starts = [2**level - 1 for level in range(1, self.depth)]
        root, *levels = ops.split(left, starts or 1, axis=-2)
        reach = ops.concatenate([root, 1 - root], axis=-2)
        for level in levels:
            to_left = reach * level
            children = ops.stack([to_left, reach - to_left], axis=-2)
            reach = ops.reshape(children, (*z.shape[:-2], 2 * level.shape[-2], -1))
        return reach

    def call(self, inputs: Tensor) -> Tensor:
        reach = self.route(ops.reshape(inputs, (-1, inputs.shape[-1])))
        shape = (*ops.shape(inputs)[:-1], *self._tree_axis, 2**self.depth)
        return ops.reshape(ops.moveaxis(reach, -1, 0), shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], *self._tree_axis, 2**self.depth)

    def routing_config(self) -> Config:
        """Return the arguments that a `NeuralTree` passes on to this layer."""
        names = ["depth", "num_trees", "temperature", "hard", "splits", "feature_fraction"]
        return {name: getattr(self, name) for name in names}

    def get_config(self) -> Config:
        return {**super().get_config(), **self.routing_config()}


def _straight_through(value: Tensor, differentiable: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `differentiable`."""
    return ops.stop_gradient(value) + (differentiable - ops.stop_gradient(differentiable))


@keras.saving.register_keras_serializable(package="keras_boostres")
class NeuralTree(keras.layers.Layer):
    """A differentiable decision tree: its leaves' outputs, averaged by `NeuralTreeNode`.

    See "Deep Neural Decision Forests" (Kontschieder and others, 2015), and "Residual Networks
    Behave Like Boosting Algorithms" (Siu, 2019). The attribute `node` is the `NeuralTreeNode`.

    Args:
        depth: The tree has `2**depth` leaves.
        units: The size of a leaf's output.
        leaves: What a leaf holds: a "constant" vector, a "linear" function of the input, or a
            "distribution", the softmax of a vector.
        num_trees: Run this many trees at once, which adds an axis to the output.
        temperature: A lower one makes the splits sharper.
        hard: Send each example to one leaf. Gradients are those of the soft split.
        splits: "oblique", or "axis": each node reads only the feature of its largest weight.
        feature_fraction: Each tree reads a random fraction of the features.

    Shapes: `(..., features)` in; `(..., units)` out, or `(..., num_trees, units)`.

    Example:
        >>> tuple(kb.layers.NeuralTree(3, 4, num_trees=10)(np.ones((2, 5))).shape)
        (2, 10, 4)
    """

    def __init__(
        self,
        depth: int,
        units: int,
        *,
        leaves: str = "constant",
        num_trees: int | None = None,
        temperature: float = 1.0,
        hard: bool = False,
        splits: str = "oblique",
        feature_fraction: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_integer("units", units)
        check_choice("leaves", leaves, ["constant", "linear", "distribution"])
        self.units = units
        self.leaves = leaves
        self.node = NeuralTreeNode(
            depth,
            num_trees=num_trees,
            temperature=temperature,
            hard=hard,
            splits=splits,
            feature_fraction=feature_fraction,
            dtype=self.dtype_policy,
            name="node",
        )
        self.supports_masking = self.node.supports_masking

    @property
    def output_meaning(self) -> OutputMeaning | None:
        """That of a softmax if the leaves are distributions, and otherwise None."""
        return SOFTMAX if self.leaves == "distribution" else None

    def build(self, input_shape: Shape) -> None:
        self.node.build(input_shape)
        leaf_axes = self.node.compute_output_shape(input_shape[-1:])
        self.leaf_values = self.add_weight(
            name="leaf_values",
            shape=(*leaf_axes, self.units),
            initializer=keras.initializers.RandomNormal(stddev=0.3),
        )
        if self.leaves == "linear":
            self.leaf_slopes = self.add_weight(
                name="leaf_slopes",
                shape=(*leaf_axes, input_shape[-1], self.units),
                initializer="zeros",
            )

    def call(self, inputs: Tensor) -> Tensor:
        rows = ops.reshape(inputs, (-1, inputs.shape[-1]))
        reach = self.node.route(rows)
        values = self.leaf_values
        if self.leaves == "distribution":
            values = ops.softmax(values)
        outputs = ops.einsum("...lr,...lu->r...u", reach, values)
        if self.leaves == "linear":
            slopes = self.leaf_slopes
            if self.node.feature_fraction < 1:
                slopes = slopes * self.node.feature_mask[..., None, :, :]
            at_leaves = ops.einsum("rf,...lfu->...lru", rows, slopes)
            outputs = outputs + ops.moveaxis(ops.sum(reach[..., None] * at_leaves, -3), -2, 0)
        if len(inputs.shape) == 2:
            return outputs
        return ops.reshape(outputs, (*ops.shape(inputs)[:-1], *outputs.shape[1:]))

    def count_stages(self) -> int:
        """Return the number of trees, or 0 for a layer without an axis of trees."""
        return self.node.num_trees or 0

    def stage_rates(self) -> Rates:
        """Return no rates, since all trees count alike."""
        return []

    def truncated(self, stages: int) -> Self:
        """Return a copy that has only the first `stages` trees."""
        smaller = self.from_config({**self.get_config(), "num_trees": stages})
        smaller.build(self.get_build_config()["input_shape"])
        smaller.set_weights([weight[:stages] for weight in self.get_weights()])
        return smaller

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*self.node.compute_output_shape(input_shape)[:-1], self.units)

    def get_config(self) -> Config:
        config = {"units": self.units, "leaves": self.leaves, **self.node.routing_config()}
        return {**super().get_config(), **config}
