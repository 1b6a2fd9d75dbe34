"""The image ResNets."""

import numbers
from typing import Unpack

import keras

from keras_boostres._utils.checks import check_choice
from keras_boostres.models.shared_head_model import SharedHeadModel
from keras_boostres.zoo.pretrained import load_weights
from keras_boostres.zoo.registry import register
from keras_boostres.zoo.resnet_graph import ResNetGraph
from keras_boostres.zoo.resnet_options import ResNetOptions, complete_options


@register
def resnet(
    depth: int = 20,
    version: int = 1,
    variant: str = "shrinkage",
    **overrides: Unpack[ResNetOptions],
) -> keras.Model:
    """A ResNet of the Keras CIFAR sample: pixels in 0-255 in, class probabilities out.

    Args:
        depth: 6n + 2 for version 1, 9n + 2 for version 2; there are n blocks in each of 3 stacks.
        version: 1 for two-convolution blocks, 2 for pre-activation bottlenecks.
        variant: "plain"; "shrinkage", with a `ShrinkageAdd` at each addition; or "shared", which
            also applies one head, and the compiled loss, after every block.
        input_shape: `(height, width, channels)`. Defaults to `(32, 32, 3)`.
        num_classes: Defaults to 10. None makes a regressor of `num_outputs` targets.
        include_top: If False, the model ends before its head, at `pooling`.
        pooling: Without the top: None for the last feature map, "avg" or "max".
        classifier_activation: "softmax" (the default), "sigmoid", or None for logits.
        name: The model's name.
        weights: None, "cifar10", or the path of a `.weights.h5` or `.keras` file. With
            other classes than the file's, the model gets a new head.
        eta: The step size of each `ShrinkageAdd`. Defaults to 1.
        theta_bounds: The interval that each theta stays in. Defaults to `(0, eta)`.
        max_norm: A bound on the norm of each block's output for one image. Defaults to none.
        kernel_max_norm: A bound on the norm of each convolution filter. Defaults to none.
        block: Your own residual branch: `block(x, filters, strides)` applies layers to `x`.
        module_weights: The shared variant's loss weights: "rising" (the default: the cube of a
            block's number), "equal", or one number a block.
        distillation: In the shared variant, the part of each earlier block's loss that comes from
            the last one's prediction, and not from the labels. Defaults to 0.
        frozen_head: Keep the head as a random projection. Defaults to False.
        l2: The penalty on convolution kernels. Defaults to 1e-4.
        batch_norm_momentum: Defaults to 0.99; 0.9 suits runs of a few hundred steps.

    Example:
        >>> kb.zoo.resnet(8, input_shape=(28, 28, 1), num_classes=3).output_shape
        (None, 3)
    """
    check_choice("version", version, [1, 2])
    check_choice("variant", variant, ["plain", "shrinkage", "shared"])
    options = complete_options(overrides, variant)
    blocks_per_stack = _blocks_per_stack(depth, version)

    images = keras.Input(tuple(options["input_shape"]), name="images")
    outputs = ResNetGraph(version, variant, options)(images, blocks_per_stack)
    name = f"resnet{depth}{'v2' if version == 2 else ''}_{variant}".removesuffix("_plain")
    model_class = SharedHeadModel if variant == "shared" and options["include_top"] else keras.Model
    model = model_class(images, outputs, name=options["name"] or name)
    if options["weights"] is not None:
        load_weights(model, options["weights"], name)
    return model


@register
def resnet20(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ResNet-20 with ordinary additions. Takes the options of `resnet`."""
    return resnet(depth=20, variant="plain", **overrides)


@register
def resnet20_shrinkage(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ResNet-20 with a learned shrinkage on every skip. Takes the options of `resnet`."""
    return resnet(depth=20, variant="shrinkage", **overrides)


@register
def resnet20_shared(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ResNet-20 with shrinkage and one head after every block. Takes the options of `resnet`."""
    return resnet(depth=20, variant="shared", **overrides)


def _blocks_per_stack(depth: int, version: int) -> int:
    step = 6 if version == 1 else 9
    if isinstance(depth, numbers.Integral) and depth > 2 and (depth - 2) % step == 0:
        return (depth - 2) // step
    examples = ", ".join(str(step * n + 2) for n in (1, 2, 3, 54 // step, 108 // step))
    raise ValueError(
        f"`depth` must be {step}n + 2 for version {version}, such as {examples}. "
        f"Received: depth={depth!r}."
    )
