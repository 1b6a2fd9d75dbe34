"""Several small networks that train and predict as one graph, for the estimators.

Their steps are so small that the number of ops decides their time, and one trace serves them all.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.layers.monotone_dense import MonotoneDense
from keras_boostres.layers.neural_tree import NeuralTree
from keras_boostres.layers.residual import Interval, shrunk_sum

_THETA_UNIT = 0.1  # theta learns at a tenth of the rate


class BatchedEnsemble(keras.layers.Layer):
    """Independent networks along a first axis of every weight, each with its own regularisation.

    A subclass builds the variables `input_noise` and `feature_weights`, which hold each network's
    relative noise and its fixed weight for each feature.

    Shapes: `(rows, features)` in, and `(rows, members, units)` raw scores out. In training, the
    input may be `(rows, groups, features)`, which gives each group of consecutive networks rows of
    its own. That is how all the folds of a small table train at once.

    Args:
        members: The number of networks.
        units: The number of outputs of each.
    """

    def __init__(self, members: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.members, self.units = members, units

    def selected(self, members: Sequence[int]) -> Self:
        """Return a copy that has only these networks."""
        fewer = self._blank(members=len(members))
        for target, source in zip(fewer.weights, self.weights, strict=True):
            # Some weights are stacked stage by stage, and then network by network.
            stages = source.shape[0] // self.members if source.name != "theta" else source.shape[0]
            values = np.reshape(source.numpy(), (stages, self.members, -1))
            target.assign(values[:, members].reshape(target.shape))
        return fewer

    def penalty(self) -> Tensor:
        """Return what is added to the training loss."""
        return 0.0

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.members, self.units)

    def get_config(self) -> Config:
        return {**super().get_config(), "members": self.members, "units": self.units}

    def _blank(self, **changes: Any) -> Self:
        """Return a built, untrained layer with these changes to the config."""
        layer = self.from_config(self.get_config() | changes)
        layer.build(self.get_build_config()["input_shape"])
        return layer

    def _with_noise(self, inputs: Tensor) -> Tensor:
        """Return `(members, rows, features)`, with noise relative to each feature's spread."""
        groups = inputs[None] if len(inputs.shape) == 2 else ops.swapaxes(inputs, 0, 1)
        shape, dtype = ops.shape(groups)[1:], self.compute_dtype
        draws = keras.random.uniform(shape, -(3**0.5), 3**0.5, dtype, self.seeds)
        noise = self.input_noise[:, None, None] * (draws * ops.std(groups[0], axis=0))
        if groups.shape[0] > 1:
            groups = ops.repeat(groups, self.members // groups.shape[0], axis=0)
        return groups + noise


@keras.saving.register_keras_serializable(package="keras_boostres")
class ResNetDTBank(BatchedEnsemble):
    """A batched ensemble of ResNet-DTs: each is `kb.zoo.resnet_dt`, less its norms' scales.

    Saved files hold the name of this class, so it cannot change.

    Args:
        num_trees: The stages of each network.
        depth: The depth of each tree.
        width: The size of each network's residual stream.

    Attributes:
        tree_dropout: The chance, for each network, that a tree is left out for a training row.
        l1: For each network, the strength of the penalty that selects features.
    """

    def __init__(
        self, members: int, units: int, *, num_trees: int, depth: int, width: int, **kwargs: Any
    ) -> None:
        super().__init__(members, units, **kwargs)
        self.num_trees, self.depth, self.width = num_trees, depth, width
        # One layer holds all trees, stage by stage: few variables compile and update quickly.
        self.trees = NeuralTree(
            depth, width, num_trees=num_trees * members, dtype=self.dtype_policy
        )
        self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape: Shape) -> None:
        members, width, features = self.members, self.width, input_shape[-1] or 0
        normal = keras.initializers.RandomNormal(stddev=features**-0.5)
        self.feature_scales = self.add_weight((members, features), "ones", name="feature_scales")
        self.projection = self.add_weight((members, width, features), normal, name="projection")
        self.offset = self.add_weight((members, width), "zeros", name="offset")
        self.theta = self.add_weight(
            (self.num_trees, members),
            "zeros",
            constraint=Interval(0, 1 / _THETA_UNIT),
            aggregation="only_first_replica",
            name="theta",
        )
        self.head = self.add_weight((members, width, self.units), "zeros", name="head")
        self.head_bias = self.add_weight((members, self.units), "zeros", name="head_bias")
        self.tree_dropout, self.l1, self.input_noise = (
            self.add_weight((members,), "zeros", trainable=False, name=name)
            for name in ("tree_dropout", "l1", "input_noise")
        )
        self.feature_weights = self.add_weight(
            (members, features), "ones", trainable=False, name="feature_weights"
        )
        self.trees.build((None, width))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        # The stream is (members, width, rows), the layout that routing is fastest in.
        projection = self.projection * (self.feature_scales * self.feature_weights)[:, None]
        if training:
            x = ops.einsum("mwf,mrf->mwr", projection, self._with_noise(inputs))
        else:
            x = ops.einsum("wf,rf->wr", ops.reshape(projection, (-1, inputs.shape[1])), inputs)
            x = ops.reshape(x, (self.members, self.width, -1))
        x = x + self.offset[..., None]
        kept = self._kept_trees(ops.shape(inputs)[0]) if training else None
        node = self.trees.node
        kernels, biases, leaves = (
            ops.split(ops.convert_to_tensor(weight), self.num_trees)
            for weight in (node.kernel, node.bias, self.trees.leaf_values)
        )
        for stage in range(self.num_trees):
            # Normalising the nodes' products, and dropping at the leaves, touches fewer numbers.
            products = ops.einsum("mwn,mwr->mnr", kernels[stage], x) * _inverse_rms(x)
            reach = node.descend(products + biases[stage][..., None])
            reach = reach if kept is None else reach * kept[stage]
            branch = ops.einsum("mlw,mlr->mwr", leaves[stage], reach)
            x = shrunk_sum([x, branch], _THETA_UNIT * self.theta[stage, :, None, None])
        scores = ops.einsum("mwu,mwr->mur", self.head, x) * _inverse_rms(x)
        return ops.transpose(scores, (2, 0, 1)) + self.head_bias

    def penalty(self) -> Tensor:
        """Return the L1 norm of the feature scales and of the lengths of their projections."""
        lengths = ops.sqrt(ops.sum(ops.square(self.projection), axis=1) + 1e-12)
        return ops.sum(self.l1[:, None] * (ops.abs(self.feature_scales) + lengths))

    def count_stages(self) -> int:
        return self.num_trees

    def truncated(self, stages: int) -> Self:
        shorter = self._blank(num_trees=stages)
        for target, source in zip(shorter.weights, self.weights, strict=True):
            target.assign(source[: target.shape[0]])
        return shorter

    def stage_rates(self) -> Rates:
        return [("theta", _THETA_UNIT * theta) for theta in self.theta.numpy().T]

    def get_config(self) -> Config:
        names = ["num_trees", "depth", "width"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _kept_trees(self, rows: Tensor) -> Tensor:
        """Return the factors of tree dropout, for each stage, network and row."""
        shape, rate = (self.num_trees, self.members, 1, rows), self.tree_dropout[:, None, None]
        draws = keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seeds)
        return ops.cast(draws >= rate, self.compute_dtype) / (1 - rate)


@keras.saving.register_keras_serializable(package="keras_boostres")
class MonotoneEnsemble(BatchedEnsemble):
    """A batched ensemble of networks of `MonotoneDense` layers, monotone for any weights.

    Args:
        monotonic_cst: For each feature, 1 or -1 for the direction of its effect, or 0.
        width: The units of each of the two hidden layers.
        is_binary: Whether the two units are a classifier's logits. The first is then always 0.
    """

    def __init__(
        self,
        members: int,
        units: int,
        *,
        monotonic_cst: Sequence[int],
        width: int,
        is_binary: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(members, units, **kwargs)
        self.width, self.is_binary = width, is_binary
        dense = functools.partial(MonotoneDense, members=members, dtype=self.dtype_policy)
        self.first = dense(width, "relu", monotonic_cst=monotonic_cst)
        self.second = dense(width, "relu")
        self.last = dense(units - is_binary)
        self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape: Shape) -> None:
        shape = (self.members, input_shape[-1])
        self.input_noise = self.add_weight(shape[:1], "zeros", trainable=False, name="input_noise")
        self.feature_weights = self.add_weight(
            shape, "ones", trainable=False, name="feature_weights"
        )
        self.first.build((None, *shape))
        for layer in (self.second, self.last):
            layer.build((None, self.members, self.width))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = ops.swapaxes(self._with_noise(inputs), 0, 1) if training else inputs[:, None]
        scores = self.last(self.second(self.first(x * self.feature_weights)))
        return ops.pad(scores, [(0, 0), (0, 0), (1, 0)]) if self.is_binary else scores

    def get_config(self) -> Config:
        config = {"width": self.width, "is_binary": self.is_binary}
        return {**super().get_config(), **config, "monotonic_cst": self.first.monotonic_cst}


def _inverse_rms(x: Tensor) -> Tensor:
    return ops.rsqrt(ops.mean(ops.square(x), axis=1, keepdims=True) + 1e-6)
