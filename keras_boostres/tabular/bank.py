"""Several ResNet-DTs that train as one graph."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers import NeuralTree
from keras_boostres.layers.shrinkage_add import Interval

THETA_UNIT = 0.1  # theta learns at a tenth of the rate


@keras.saving.register_keras_serializable(package="keras_boostres")
class ResNetDTBank(keras.layers.Layer):
    """Independent ResNet-DTs along a first axis, each with its own regularisation.

    Strengths are variables, so one compiled step serves every fold and every choice of them.

    Shapes: `(rows, features)` in, `(rows, members, units)` out.
    """

    def __init__(
        self, members: int, units: int, *, num_trees: int, depth: int, width: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.members, self.units = members, units
        self.num_trees, self.depth, self.width = num_trees, depth, width
        self.trees = [NeuralTree(depth, width, num_trees=members) for _ in range(num_trees)]
        self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape: Shape) -> None:
        members, width, features = self.members, self.width, input_shape[-1] or 0
        normal = functools.partial(keras.initializers.RandomNormal, 0.0)
        self.feature_scales = self.add_weight((members, features), "ones", name="feature_scales")
        self.projection = self.add_weight(
            (members, width, features), normal(features**-0.5), name="projection"
        )
        self.offset = self.add_weight((members, width), "zeros", name="offset")
        self.theta = self.add_weight(
            (self.num_trees, members),
            "zeros",
            constraint=Interval(0, 1 / THETA_UNIT),
            aggregation="only_first_replica",
            name="theta",
        )
        self.head = self.add_weight((members, width, self.units), "zeros", name="head")
        self.head_bias = self.add_weight((members, self.units), "zeros", name="head_bias")
        self.tree_dropout, self.l1 = (
            self.add_weight((members,), "zeros", trainable=False, name=name)
            for name in ("tree_dropout", "l1")
        )
        self.feature_gains = self.add_weight(
            (members, features), "ones", trainable=False, name="feature_gains"
        )
        for tree in self.trees:
            tree.build((None, width))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        # The stream is (members, width, rows), the layout that routing is fastest in.
        projection = ops.reshape(
            self.projection * (self.feature_scales * self.feature_gains)[:, None],
            (-1, inputs.shape[1]),
        )
        x = ops.reshape(ops.einsum("wf,rf->wr", projection, inputs), (self.members, self.width, -1))
        x = x + self.offset[..., None]
        kept = self._kept_trees(ops.shape(inputs)[0]) if training else None
        for index, tree in enumerate(self.trees):
            products = ops.einsum("mwn,mwr->mnr", tree.node.kernel, x) * _inverse_rms(x)
            reach = tree.node.descend(products)
            branch = ops.einsum(
                "mlw,mlr->mwr", tree.leaf_values, reach if kept is None else reach * kept[index]
            )
            x = (1 - THETA_UNIT * self.theta[index, :, None, None]) * x + branch
        scores = ops.einsum("mwu,mwr->mur", self.head, x) * _inverse_rms(x)
        return ops.transpose(scores, (2, 0, 1)) + self.head_bias

    def penalty(self) -> Tensor:
        """The L1 of the feature scales and of each feature's projection, which selects features."""
        lengths = ops.sqrt(ops.sum(ops.square(self.projection), axis=1) + 1e-12)
        return ops.sum(self.l1[:, None] * (ops.abs(self.feature_scales) + lengths))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.members, self.units)

    def get_config(self) -> Config:
        names = ["members", "units", "num_trees", "depth", "width"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _kept_trees(self, rows: Tensor) -> Tensor:
        shape, rate = (self.num_trees, self.members, 1, rows), self.tree_dropout[:, None, None]
        draws = keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seeds)
        return ops.cast(draws >= rate, self.compute_dtype) / (1 - rate)


def _inverse_rms(x: Tensor) -> Tensor:
    return ops.rsqrt(ops.mean(ops.square(x), axis=1, keepdims=True) + 1e-6)


class BankAdamW(keras.optimizers.Adam):
    """AdamW with one weight decay a member, on the bank's matrices alone."""

    def __init__(self, members: int) -> None:
        super().__init__(beta_2=0.95)
        self.decays = self.add_variable((members, 1, 1), name="decays")

    def set_decays(self, decays: np.ndarray) -> None:
        self.decays.assign(np.reshape(decays, self.decays.shape))

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if len(variable.shape) == 3:
            self.assign_sub(variable, learning_rate * self.decays * variable)
        super().update_step(gradient, variable, learning_rate)
