"""The image ResNets."""

import numbers
from typing import Unpack

import keras

from keras_boostres._checks import check_choice
from keras_boostres.zoo import pretrained
from keras_boostres.zoo.image_model import ImageModel, SharedHeadImageModel
from keras_boostres.zoo.registry import register
from keras_boostres.zoo.resnet_graph import (
    CifarGraph,
    ImageNetGraph,
    PreactivatedCifarGraph,
    ResNetGraph,
    Stack,
)
from keras_boostres.zoo.resnet_options import IMAGENET_DEFAULTS, ResNetOptions, complete_options

_VARIANTS = ["plain", "shrinkage", "shared"]

# Each stack's (inner, output) width, by version.
_CIFAR_WIDTHS = {1: [(16, 16), (32, 32), (64, 64)], 2: [(16, 64), (64, 128), (128, 256)]}

IMAGENET_STACKS = {
    18: [Stack(2, 64, 64), Stack(2, 128, 128), Stack(2, 256, 256), Stack(2, 512, 512)],
    50: [Stack(3, 64, 256), Stack(4, 128, 512), Stack(6, 256, 1024), Stack(3, 512, 2048)],
}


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
        frozen_stacks: Freeze the stem and this many stacks, for fine-tuning. Defaults to 0.
        l2: The penalty on convolution kernels. Defaults to 1e-4.
        batch_norm_momentum: Defaults to 0.99; 0.9 suits runs of a few hundred steps.

    Example:
        >>> kb.zoo.resnet(8, input_shape=(28, 28, 1), num_classes=3).output_shape
        (None, 3)
    """
    check_choice("version", version, [1, 2])
    check_choice("variant", variant, _VARIANTS)
    blocks = _blocks_per_stack(depth, version)
    stacks = [Stack(blocks, inner, width) for inner, width in _CIFAR_WIDTHS[version]]
    family = CifarGraph if version == 1 else PreactivatedCifarGraph
    graph = family(stacks, variant, complete_options(overrides, variant))
    return _model(graph, f"resnet{depth}{'v2' if version == 2 else ''}")


def imagenet_resnet(depth: int, variant: str, **overrides: Unpack[ResNetOptions]) -> keras.Model:
    """Build an ImageNet ResNet from its depth and variant."""
    check_choice("depth", depth, IMAGENET_STACKS)
    check_choice("variant", variant, _VARIANTS)
    options = complete_options(IMAGENET_DEFAULTS | overrides, variant)
    return _model(ImageNetGraph(IMAGENET_STACKS[depth], variant, options), f"resnet{depth}")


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


@register
def resnet18(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ImageNet's ResNet-18 with ordinary additions. Takes the options of `resnet18_shrinkage`."""
    return imagenet_resnet(18, "plain", **overrides)


@register
def resnet18_shrinkage(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ImageNet's ResNet-18 with a learned shrinkage on every skip. It takes pixels in 0-255.

    It takes the options of `resnet`, from `input_shape` on, and these differ:

    Args:
        input_shape: Defaults to `(224, 224, 3)`.
        num_classes: Defaults to 1000. With another number, the model gets a new head.
        weights: None; "imagenet", for timm's `resnet18.a1_in1k` from the Hugging Face hub; a
            folder that holds that model's `model.safetensors`; or your own `.weights.h5` or
            `.keras` file. Every theta starts at 0, so all variants predict as timm's model does.
        l2: Defaults to 0.
        batch_norm_momentum: Defaults to 0.9.

    Example:
        >>> kb.zoo.resnet18_shrinkage(num_classes=5, frozen_stacks=2).output_shape
        (None, 5)

    Reference: He and others, "Deep Residual Learning for Image Recognition", 2015.
    """
    return imagenet_resnet(18, "shrinkage", **overrides)


@register
def resnet18_shared(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ResNet-18 with one head after every block. Takes the options of `resnet18_shrinkage`."""
    return imagenet_resnet(18, "shared", **overrides)


@register
def resnet50(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ImageNet's ResNet-50 with ordinary additions. Takes the options of `resnet18_shrinkage`."""
    return imagenet_resnet(50, "plain", **overrides)


@register
def resnet50_shrinkage(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ImageNet's ResNet-50 with shrinkage. Takes the options of `resnet18_shrinkage`."""
    return imagenet_resnet(50, "shrinkage", **overrides)


@register
def resnet50_shared(**overrides: Unpack[ResNetOptions]) -> keras.Model:
    """ResNet-50 with one head after every block. Takes the options of `resnet18_shrinkage`."""
    return imagenet_resnet(50, "shared", **overrides)


def _model(graph: ResNetGraph, architecture: str) -> keras.Model:
    options = graph.options
    name = f"{architecture}_{graph.variant}".removesuffix("_plain")
    images = keras.Input(tuple(options["input_shape"]), name="images")
    image_input = graph.image_input()
    image_input.record.size = pretrained.required_size(options)
    is_shared = graph.variant == "shared" and options["include_top"]
    model_class = SharedHeadImageModel if is_shared else ImageModel
    model = model_class(images, graph(image_input(images)), name=options["name"] or name)
    if options["weights"] is not None:
        is_imagenet = isinstance(graph, ImageNetGraph)
        pretrained.load_weights(model, options["weights"], name, is_imagenet=is_imagenet)
    return model


def _blocks_per_stack(depth: int, version: int) -> int:
    step = 6 if version == 1 else 9
    if isinstance(depth, numbers.Integral) and depth > 2 and (depth - 2) % step == 0:
        return (depth - 2) // step
    examples = ", ".join(str(step * n + 2) for n in (1, 2, 3, 54 // step, 108 // step))
    raise ValueError(
        f"`depth` must be {step}n + 2 for version {version}, such as {examples}. "
        f"Received: depth={depth!r}."
    )
