"""Networks of neural decision trees, for tables."""

import functools
from inspect import signature
from typing import Any

import keras
from keras import layers

from keras_boostres._checks import check_integer, check_keys, check_number
from keras_boostres._typing import Tensor
from keras_boostres.layers import MaxNormResidual, NeuralTree, ShrinkageAdd
from keras_boostres.layers.neural_tree import TreeModule, residual_streams
from keras_boostres.layers.scaling import InputScaler
from keras_boostres.layers.shared_head import ModuleWeights
from keras_boostres.models import AdaNet, GrowNet
from keras_boostres.models.base import output_layout
from keras_boostres.models.shared_head_model import SharedHeadModel
from keras_boostres.objectives import Objective
from keras_boostres.zoo.heads import plain_head, shared_head
from keras_boostres.zoo.registry import register

_TREE_OPTIONS = ["feature_fraction", "hard", "leaves", "splits", "temperature"]


@register
def resnet_dt(
    num_features: int,
    num_classes: int | None,
    num_trees: int = 15,
    depth: int = 5,
    *,
    num_outputs: int = 1,
    width: int = 64,
    eta: float = 1.0,
    max_norm: float | None = None,
    tree_dropout: float = 0.0,
    shared: bool = False,
    module_weights: ModuleWeights = "rising",
    frozen_head: bool = False,
    scale_inputs: bool = True,
    **tree_options: Any,
) -> keras.Model:
    """ResNet-DT: neural trees as the residual modules of a network with shrinkage.

    Features are projected to `width`. Each tree reads that stream, RMS-normalised, and adds to it.

    Args:
        num_features: Numeric columns of the input.
        num_classes: Classes to give probabilities for, or None for regression.
        num_trees: Residual modules.
        depth: The depth of each tree.
        num_outputs: A regression's targets, which should be standardised.
        width: The width of the stream.
        eta: The step size of each `ShrinkageAdd`.
        max_norm: A bound on the norm of each tree's output for one row.
        tree_dropout: The chance that a training row skips a whole tree.
        shared: Apply the head, and the compiled loss, after every tree.
        module_weights: With `shared`, the trees' loss weights, as in `resnet`.
        frozen_head: Keep the head as a random projection.
        scale_inputs: Centre, scale and softly clip the features by the training rows, and
            accept NaN. Turn it off for features that are scaled already.
        tree_options: `leaves`, `splits`, `hard`, `temperature` or `feature_fraction`, as in
            `NeuralTree`.

    Example:
        >>> kb.zoo.resnet_dt(16, 26, num_trees=2).output_shape
        (None, 26)
    """
    units, activation = output_layout(num_classes, num_outputs)
    check_integer("num_trees", num_trees)
    check_integer("width", width)
    check_number("tree_dropout", tree_dropout, 0, 1, ends="[)")
    check_keys("option", tree_options, [*_TREE_OPTIONS, *signature(resnet_dt).parameters])

    def tree(name: str, stream: Tensor) -> Tensor:
        layer: keras.Layer = NeuralTree(depth, width, name=name, **tree_options)
        if max_norm is not None:
            layer = MaxNormResidual(layer, max_norm, name=f"{name}_max_norm")
        branch = layer(layers.RMSNormalization(name=f"{name}_norm")(stream))
        if tree_dropout:
            branch = layers.Dropout(tree_dropout, (None, 1), name=f"{name}_dropout")(branch)
        return branch

    features, x = _inputs(num_features, scale_inputs)
    modules = [
        TreeModule(functools.partial(tree, f"tree{i}"), ShrinkageAdd(eta, name=f"tree{i}_add"))
        for i in range(1, num_trees + 1)
    ]
    streams = residual_streams(layers.Dense(width, name="projection")(x), modules)

    norm = layers.RMSNormalization(name="head_norm")
    if not shared:
        outputs = plain_head(norm(streams[-1]), units, activation, frozen=frozen_head)
        return keras.Model(features, outputs, name="resnet_dt")
    read_outs = [norm(stream) for stream in streams]
    outputs = shared_head(
        read_outs, units, activation, frozen=frozen_head, module_weights=module_weights
    )
    return SharedHeadModel(features, outputs, name="resnet_dt_shared")


@register
def resnet_dt_shared(
    num_features: int,
    num_classes: int | None,
    num_trees: int = 15,
    depth: int = 5,
    **overrides: Any,
) -> keras.Model:
    """ResNet-DT with one head after every tree. Takes the options of `resnet_dt`."""
    return resnet_dt(num_features, num_classes, num_trees, depth, shared=True, **overrides)


@register
def dndf(
    num_features: int,
    num_classes: int | None,
    num_trees: int = 15,
    depth: int = 5,
    *,
    num_outputs: int = 1,
    feature_fraction: float = 0.7,
    scale_inputs: bool = True,
    **tree_options: Any,
) -> keras.Model:
    """A deep neural decision forest: the mean of trees whose leaves hold class distributions.

    Each tree reads a random `feature_fraction` of the features. For regression the leaves hold
    values. The other arguments are those of `resnet_dt`.
    """
    units, _ = output_layout(num_classes, num_outputs)
    check_keys("option", tree_options, [*_TREE_OPTIONS, *signature(dndf).parameters])
    if num_classes and tree_options.setdefault("leaves", "distribution") != "distribution":
        raise ValueError(f"A classifier's leaves are distributions. Received: {tree_options}.")
    features, x = _inputs(num_features, scale_inputs)
    each_tree = NeuralTree(
        depth,
        units,
        num_trees=num_trees,
        feature_fraction=feature_fraction,
        name="trees",
        **tree_options,
    )(x)
    mean = layers.GlobalAveragePooling1D(
        "channels_last", dtype="float32", name="probabilities" if num_classes else "prediction"
    )
    return keras.Model(features, mean(each_tree), name="dndf")


@register
def adanet_dt(
    num_features: int,
    num_classes: int | None,
    num_trees: int = 15,
    depth: int = 5,
    **overrides: Any,
) -> keras.Model:
    """Up to `num_trees` neural trees, each kept only if it pays. See `kb.models.AdaNet`."""
    return AdaNet(num_features, num_classes, num_trees=num_trees, depth=depth, **overrides)


def _inputs(num_features: int, scale: bool) -> tuple[Tensor, Tensor]:
    check_integer("num_features", num_features)
    features = keras.Input((num_features,), name="features")
    return features, InputScaler(name="scaler")(features) if scale else features


@register
def grownet(
    num_features: int | None = None,
    objective: str | Objective = "binary",
    num_stages: int = 40,
    hidden_units: int = 32,
    **overrides: Any,
) -> GrowNet:
    """Gradient boosting of shallow networks. Takes the options of `kb.models.GrowNet`."""
    return GrowNet(
        num_features, objective, num_stages=num_stages, hidden_units=hidden_units, **overrides
    )
