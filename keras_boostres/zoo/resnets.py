"""The image ResNets by name. Their architectures are in `resnet_graph.py`."""

import numbers
from typing import Protocol, Unpack

import keras

from keras_boostres._checks import check_choice
from keras_boostres.zoo import pretrained
from keras_boostres.zoo.image_model import ImageModel, SharedHeadImageModel
from keras_boostres.zoo.registry import register
from keras_boostres.zoo.resnet_graph import (
    IMAGENET_DEFAULTS,
    CifarGraph,
    ImageNetGraph,
    PreactivatedCifarGraph,
    ResNetGraph,
    ResNetOptions,
    Stack,
    complete_options,
)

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
    """Build a ResNet of the Keras CIFAR sample, which takes pixels in 0-255.

    The named builders, such as `resnet20_shrinkage`, take the same keyword arguments. Those of
    ResNet-18 and ResNet-50 default to `input_shape=(224, 224, 3)`, `num_classes=1000`, `l2=0` and
    `batch_norm_momentum=0.9`.

    Args:
        depth: The number of layers. With n blocks in each of the three stacks, it is 6n + 2 for
            version 1 and 9n + 2 for version 2.
        version: 1 for blocks of two convolutions, or 2 for pre-activation bottlenecks.
        variant: "plain"; "shrinkage", with a `ShrinkageAdd` at each addition; or "shared", which
            also applies one head, and the compiled loss, after every block.

    Keyword Args:
        input_shape: `(height, width, channels)`. Defaults to `(32, 32, 3)`.
        num_classes: The number of classes, or None for a regressor. Defaults to 10.
        num_outputs: The number of a regressor's targets. Defaults to 1.
        include_top: Whether the model has its head. Defaults to True.
        pooling: How a model without its head ends: "avg", "max", or None for the last feature map.
        classifier_activation: "softmax" (the default), "sigmoid", or None for logits.
        name: The model's name.
        weights: None, "cifar10", or the path of a `.weights.h5` or `.keras` file. ResNet-18 and
            ResNet-50 take "imagenet", or a folder with timm's `model.safetensors`, in place of
            "cifar10". With other classes than the weights', the model gets a new head.
        eta: The step size of each `ShrinkageAdd`. Defaults to 1.
        theta_bounds: The interval that each theta stays in. Defaults to `(0, eta)`.
        max_norm: A bound on the norm of each block's output for one image. Defaults to none.
        kernel_max_norm: A bound on the norm of each convolution filter. Defaults to none.
        block: Your own residual branch: `block(x, filters, strides)` applies layers to `x`.
        module_weights: The shared variant's loss weights: "rising" (the default: the cube of a
            block's number), "equal", or one number for each block.
        distillation: In the shared variant, the part of each earlier block's loss that comes from
            the last one's prediction, and not from the labels. Defaults to 0.
        frozen_head: Whether the head stays a random projection. Defaults to False.
        frozen_stacks: How many stacks to freeze, with the stem, for fine-tuning. Defaults to 0.
        l2: The penalty on convolution kernels. Defaults to 1e-4.
        batch_norm_momentum: The momentum of the moving statistics. Defaults to 0.99, but 0.9 suits
            a run of a few hundred steps.

    Example:
        >>> kb.zoo.resnet(8, input_shape=(28, 28, 1), num_classes=3).output_shape
        (None, 3)

    Reference:
        He and others, "Deep Residual Learning for Image Recognition" (2015), and Siu, "Residual
        Networks Behave Like Boosting Algorithms" (2019).
    """
    check_choice("version", version, [1, 2])
    check_choice("variant", variant, _VARIANTS)
    blocks = _blocks_per_stack(depth, version)
    stacks = [Stack(blocks, inner, width) for inner, width in _CIFAR_WIDTHS[version]]
    family = CifarGraph if version == 1 else PreactivatedCifarGraph
    graph = family(stacks, variant, complete_options(overrides, variant))
    return _build(graph, f"resnet{depth}{'v2' if version == 2 else ''}")


def imagenet_resnet(depth: int, variant: str, **overrides: Unpack[ResNetOptions]) -> keras.Model:
    """Build an ImageNet ResNet from its depth and variant."""
    check_choice("depth", depth, IMAGENET_STACKS)
    check_choice("variant", variant, _VARIANTS)
    options = complete_options(IMAGENET_DEFAULTS | overrides, variant)
    return _build(ImageNetGraph(IMAGENET_STACKS[depth], variant, options), f"resnet{depth}")


class _Preset(Protocol):
    def __call__(self, **overrides: Unpack[ResNetOptions]) -> keras.Model: ...


def _preset(depth: int, variant: str) -> _Preset:
    """Register the builder of one network in one variant."""
    name = f"resnet{depth}_{variant}".removesuffix("_plain")
    is_imagenet = depth in IMAGENET_STACKS

    def builder(**overrides: Unpack[ResNetOptions]) -> keras.Model:
        if is_imagenet:
            return imagenet_resnet(depth, variant, **overrides)
        return resnet(depth=depth, variant=variant, **overrides)

    builder.__name__ = builder.__qualname__ = name
    builder.__doc__ = f"""Build a ResNet-{depth} of the variant {variant!r}, for pixels in 0-255.

    Args:
        **overrides: The keyword arguments of `kb.zoo.resnet`, whose docstring lists them.

    Example:
        `kb.zoo.{name}(weights="{"imagenet" if is_imagenet else "cifar10"}", num_classes=5)`
    """
    return register(builder)


resnet20 = _preset(20, "plain")
"""Build a CIFAR ResNet-20 with ordinary additions."""
resnet20_shrinkage = _preset(20, "shrinkage")
"""Build a CIFAR ResNet-20 with a learned shrinkage on every skip."""
resnet20_shared = _preset(20, "shared")
"""Build a CIFAR ResNet-20 with shrinkage, and one head that reads every block."""
resnet18 = _preset(18, "plain")
"""Build an ImageNet ResNet-18 with ordinary additions."""
resnet18_shrinkage = _preset(18, "shrinkage")
"""Build an ImageNet ResNet-18 with a learned shrinkage on every skip."""
resnet18_shared = _preset(18, "shared")
"""Build an ImageNet ResNet-18 with shrinkage, and one head that reads every block."""
resnet50 = _preset(50, "plain")
"""Build an ImageNet ResNet-50 with ordinary additions."""
resnet50_shrinkage = _preset(50, "shrinkage")
"""Build an ImageNet ResNet-50 with a learned shrinkage on every skip."""
resnet50_shared = _preset(50, "shared")
"""Build an ImageNet ResNet-50 with shrinkage, and one head that reads every block."""


def _build(graph: ResNetGraph, architecture: str) -> keras.Model:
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
