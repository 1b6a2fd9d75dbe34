"""Several ResNet-DTs that train as one graph."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.layers.neural_tree import NeuralTree, TreeModule, residual_streams
from keras_boostres.layers.residual import Interval, shrunk_sum

THETA_UNIT = 0.1  # theta learns at a tenth of the rate


@keras.saving.register_keras_serializable(package="keras_boostres")
class ResNetDTBank(keras.layers.Layer):
    """Independent ResNet-DTs along a first axis, each with its own regularisation.

    Each is `kb.zoo.resnet_dt` without its norms' learned scales. Regularisation is held in
    variables, so one compiled step serves every fold and every choice of it.

    Shapes: `(rows, features)` in, `(rows, members, units)` out.
    """

    def __init__(
        self, members: int, units: int, *, num_trees: int, depth: int, width: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.members, self.units = members, units
        self.num_trees, self.depth, self.width = num_trees, depth, width
        # One layer holds all trees, stage by stage: few variables compile and update quickly.
        self.trees = NeuralTree(depth, width, num_trees=num_trees * members)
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
        self.tree_dropout, self.l1, self.input_noise = (
            self.add_weight((members,), "zeros", trainable=False, name=name)
            for name in ("tree_dropout", "l1", "input_noise")
        )
        self.feature_gains = self.add_weight(
            (members, features), "ones", trainable=False, name="feature_gains"
        )
        self.trees.build((None, width))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        # The stream is (members, width, rows), the layout that routing is fastest in.
        projection = self.projection * (self.feature_scales * self.feature_gains)[:, None]
        if training:
            x = ops.einsum("mwf,mrf->mwr", projection, self._jittered(inputs))
        else:
            x = ops.einsum("wf,rf->wr", ops.reshape(projection, (-1, inputs.shape[1])), inputs)
            x = ops.reshape(x, (self.members, self.width, -1))
        x = x + self.offset[..., None]
        x = residual_streams(x, self._tree_modules(ops.shape(inputs)[0] if training else None))[-1]
        scores = ops.einsum("mwu,mwr->mur", self.head, x) * _inverse_rms(x)
        return ops.transpose(scores, (2, 0, 1)) + self.head_bias

    def penalty(self) -> Tensor:
        """The L1 of the feature scales and of each feature's projection, which selects features."""
        lengths = ops.sqrt(ops.sum(ops.square(self.projection), axis=1) + 1e-12)
        return ops.sum(self.l1[:, None] * (ops.abs(self.feature_scales) + lengths))

    def count_stages(self) -> int:
        return self.num_trees

    def truncated(self, stages: int) -> Self:
        shorter = self.from_config({**self.get_config(), "num_trees": stages})
        shorter.build(self.get_build_config()["input_shape"])
        for target, source in zip(shorter.weights, self.weights, strict=True):
            target.assign(source[: target.shape[0]])
        return shorter

    def selected(self, members: Sequence[int]) -> Self:
        """A copy that has only these networks."""
        fewer = self.from_config({**self.get_config(), "members": len(members)})
        fewer.build(self.get_build_config()["input_shape"])
        for target, source in zip(fewer.weights, self.weights, strict=True):
            # Theta and the trees are stacked stage by stage.
            rest = source.shape[2 if source is self.theta else 1 :]
            stages = source.numpy().reshape(-1, self.members, *rest)
            target.assign(stages[:, members].reshape(target.shape))
        return fewer

    def stage_rates(self) -> Rates:
        return [("theta", THETA_UNIT * theta) for theta in self.theta.numpy().T]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.members, self.units)

    def get_config(self) -> Config:
        names = ["members", "units", "num_trees", "depth", "width"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _tree_modules(self, training_rows: Tensor | None) -> Iterator[TreeModule]:
        node = self.trees.node
        kept = None if training_rows is None else self._kept_trees(training_rows)
        weights = (node.kernel, node.bias, self.trees.leaf_values)
        kernels, biases, leaves = (
            ops.split(ops.convert_to_tensor(weight), self.num_trees) for weight in weights
        )

        def tree(stage: int, x: Tensor) -> Tensor:
            # Normalising the nodes' products, and dropping at the leaves, touches fewer numbers.
            products = ops.einsum("mwn,mwr->mnr", kernels[stage], x) * _inverse_rms(x)
            reach = node.descend(products + biases[stage][..., None])
            reach = reach if kept is None else reach * kept[stage]
            return ops.einsum("mlw,mlr->mwr", leaves[stage], reach)

        def add(stage: int, sides: list[Tensor]) -> Tensor:
            return shrunk_sum(sides, THETA_UNIT * self.theta[stage, :, None, None])

        for stage in range(self.num_trees):
            yield TreeModule(functools.partial(tree, stage), functools.partial(add, stage))

    def _jittered(self, inputs: Tensor) -> Tensor:
        """Each member's copy of the inputs, with noise relative to each feature's spread."""
        shape, dtype = ops.shape(inputs), self.compute_dtype
        draws = keras.random.uniform(shape, -(3**0.5), 3**0.5, dtype, self.seeds)
        return inputs + self.input_noise[:, None, None] * (draws * ops.std(inputs, axis=0))

    def _kept_trees(self, rows: Tensor) -> Tensor:
        shape, rate = (self.num_trees, self.members, 1, rows), self.tree_dropout[:, None, None]
        draws = keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seeds)
        return ops.cast(draws >= rate, self.compute_dtype) / (1 - rate)


def _inverse_rms(x: Tensor) -> Tensor:
    return ops.rsqrt(ops.mean(ops.square(x), axis=1, keepdims=True) + 1e-6)
