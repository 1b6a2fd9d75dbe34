"""Networks for numeric tables: neural decision trees in three arrangements, and GrowNet."""

from inspect import signature
from typing import Any

import keras
from keras import layers

from keras_boostres._checks import check_integer, check_keys, check_number
from keras_boostres._typing import Tensor
from keras_boostres.layers import MaxNormResidual, NeuralTree, ShrinkageAdd
from keras_boostres.layers.scaling import InputScaler
from keras_boostres.layers.shared_head import ModuleWeights, ReadOut, SharedHead, loss_weights
from keras_boostres.models import AdaNet, GrowNet
from keras_boostres.models.base import output_layout
from keras_boostres.models.shared_head_model import SharedHeadModel
from keras_boostres.objectives import Objective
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
    """Build a ResNet-DT, a residual network with shrinkage whose modules are neural trees.

    The features are projected to a residual stream. Each tree reads that stream, RMS-normalised,
    and adds its output to it.

    Args:
        num_features: The number of input columns.
        num_classes: The number of classes, or None for regression.
        num_trees: The number of residual modules.
        depth: The depth of each tree.
        num_outputs: The number of a regression's targets, which should be standardised.
        width: The width of the residual stream.
        eta: The step size of each `ShrinkageAdd`.
        max_norm: A bound on the norm of each tree's output for one row.
        tree_dropout: The chance that a training row skips a whole tree.
        shared: Whether the head, and the compiled loss, are applied after every tree.
        module_weights: With `shared`, the trees' loss weights, as in `resnet`.
        frozen_head: Whether the head stays a random projection.
        scale_inputs: Whether the model centres, scales and softly clips each feature by its
            training rows, and accepts NaN. Turn it off for features that are scaled already.
        **tree_options: `leaves`, `splits`, `hard`, `temperature` or `feature_fraction`, as in
            `NeuralTree`.

    Example:
        >>> kb.zoo.resnet_dt(16, 26, num_trees=2).output_shape
        (None, 26)

    Reference: Siu, "Residual Networks Behave Like Boosting Algorithms", 2019.
    """
    units, activation = output_layout(num_classes, num_outputs)
    check_integer("num_trees", num_trees)
    check_integer("width", width)
    check_number("tree_dropout", tree_dropout, 0, 1, ends="[)")
    check_keys("option", tree_options, [*_TREE_OPTIONS, *signature(resnet_dt).parameters])

    features, x = _inputs(num_features, scale_inputs)
    x = layers.Dense(width, name="projection")(x)
    streams = []
    for number in range(1, num_trees + 1):
        name = f"tree{number}"
        tree: keras.Layer = NeuralTree(depth, width, name=name, **tree_options)
        if max_norm is not None:
            tree = MaxNormResidual(tree, max_norm, name=f"{name}_max_norm")
        branch = tree(layers.RMSNormalization(name=f"{name}_norm")(x))
        if tree_dropout:
            branch = layers.Dropout(tree_dropout, (None, 1), name=f"{name}_dropout")(branch)
        x = ShrinkageAdd(eta, name=f"{name}_add")([x, branch])
        streams.append(x)

    norm = layers.RMSNormalization(name="head_norm")
    # The head stays in float32 under mixed precision.
    head: Any = {"trainable": not frozen_head, "dtype": "float32", "name": "head"}
    if not shared:
        outputs = layers.Dense(units, activation, **head)(norm(streams[-1]))
        return keras.Model(features, outputs, name="resnet_dt")
    logits = SharedHead(units, **head)([norm(stream) for stream in streams])
    weights = loss_weights(module_weights, num_trees)
    outputs = ReadOut(activation, weights, dtype="float32", name="read_out")(logits)
    return SharedHeadModel(features, outputs, name="resnet_dt_shared")


@register
def resnet_dt_shared(
    num_features: int,
    num_classes: int | None,
    num_trees: int = 15,
    depth: int = 5,
    **overrides: Any,
) -> keras.Model:
    """Build a ResNet-DT whose one head reads the stream after every tree.

    Args:
        num_features: The number of input columns.
        num_classes: The number of classes, or None for regression.
        num_trees: The number of residual modules.
        depth: The depth of each tree.
        **overrides: The other options of `resnet_dt`.

    Example:
        >>> kb.zoo.resnet_dt_shared(16, 26, num_trees=2).output_shape
        (None, 26)
    """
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
    """Build a deep neural decision forest, which averages trees with distributions as leaves.

    Args:
        num_features: The number of input columns.
        num_classes: The number of classes, or None for regression. The leaves then hold values.
        num_trees: The number of trees.
        depth: The depth of each tree.
        num_outputs: The number of a regression's targets, which should be standardised.
        feature_fraction: The share of the features that each tree reads, chosen at random.
        scale_inputs: Whether the model scales its features, as in `resnet_dt`.
        **tree_options: `leaves`, `splits`, `hard` or `temperature`, as in `NeuralTree`.

    Example:
        >>> kb.zoo.dndf(16, 26, num_trees=2).output_shape
        (None, 26)

    Reference: Kontschieder and others, "Deep Neural Decision Forests", 2015.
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
    """Build an AdaNet of neural trees, which keeps a tree only if it lowers a penalised loss.

    Args:
        num_features: The number of input columns.
        num_classes: The number of classes, or None for regression.
        num_trees: The number of trees to try.
        depth: The depth of each tree.
        **overrides: The other options of `kb.models.AdaNet`.

    Example:
        >>> model = kb.zoo.adanet_dt(16, 26, num_trees=2, depth=2)

    Reference: Cortes and others, "AdaNet: Adaptive Structural Learning of Artificial Neural
    Networks", 2017.
    """
    return AdaNet(num_features, num_classes, num_trees=num_trees, depth=depth, **overrides)


@register
def grownet(
    num_features: int | None = None,
    objective: str | Objective = "binary",
    num_stages: int = 40,
    hidden_units: int = 32,
    **overrides: Any,
) -> GrowNet:
    """Build a GrowNet, which is gradient boosting of shallow networks.

    Args:
        num_features: The number of input columns. A model with a `stem` needs none.
        objective: The loss to boost, by name or as a `kb.objectives.Objective`.
        num_stages: The number of learners.
        hidden_units: The width of each learner.
        **overrides: The other options of `kb.models.GrowNet`.

    Example:
        >>> model = kb.zoo.grownet(16, "squared_error", num_stages=2)

    Reference: Badirli and others, "Gradient Boosting Neural Networks: GrowNet", 2020.
    """
    return GrowNet(
        num_features, objective, num_stages=num_stages, hidden_units=hidden_units, **overrides
    )


def _inputs(num_features: int, scale: bool) -> tuple[Tensor, Tensor]:
    """Return the model's input, and the features that its trees read."""
    check_integer("num_features", num_features)
    features = keras.Input((num_features,), name="features")
    return features, InputScaler(name="scaler")(features) if scale else features
