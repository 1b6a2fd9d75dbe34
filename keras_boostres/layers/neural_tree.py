from typing import Any, Self

import keras
from keras import ops

from keras_boostres._checks import check_choice, check_integer
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.layers.neural_tree_node import NeuralTreeNode


@keras.saving.register_keras_serializable(package="keras_boostres")
class NeuralTree(keras.layers.Layer):
    """A differentiable decision tree: its leaves' outputs, averaged by `NeuralTreeNode`.

    Args:
        depth: The tree has `2**depth` leaves.
        units: The size of a leaf's output.
        leaves: What a leaf holds: a "constant" vector, a "linear" function of the input, or a
            "distribution", the softmax of a vector.
        num_trees, temperature, hard, splits, feature_fraction: As in `NeuralTreeNode`, which is
            the attribute `node`.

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
        return self.node.num_trees or 0

    def stage_rates(self) -> Rates:
        return []

    def truncated(self, stages: int) -> Self:
        smaller = self.from_config({**self.get_config(), "num_trees": stages})
        smaller.build(self.get_build_config()["input_shape"])
        smaller.set_weights([weight[:stages] for weight in self.get_weights()])
        return smaller

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*self.node.compute_output_shape(input_shape)[:-1], self.units)

    def get_config(self) -> Config:
        config = {"units": self.units, "leaves": self.leaves, **self.node.routing_config()}
        return {**super().get_config(), **config}
