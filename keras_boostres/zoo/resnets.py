"""The image ResNets."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import keras
import numpy as np
from keras import layers

from keras_boostres._checks import check_choice, check_integer, check_keys, check_number
from keras_boostres._outputs import LOGITS
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.layers import MaxNormResidual, ShrinkageAdd
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm
from keras_boostres.layers.image_input import ImageInput
from keras_boostres.layers.shared_head import ModuleWeights
from keras_boostres.models.base import output_layout
from keras_boostres.zoo import pretrained
from keras_boostres.zoo.heads import plain_head, shared_head
from keras_boostres.zoo.image_model import ImageModel, SharedHeadImageModel
from keras_boostres.zoo.registry import register

Block = Callable[[Tensor, int, int], Tensor]


class ResNetOptions(TypedDict, total=False):
    input_shape: Sequence[int | None]
    num_classes: int | None
    num_outputs: int
    include_top: bool
    pooling: str | None
    classifier_activation: str | None
    name: str | None
    weights: PathLike | None
    eta: float
    theta_bounds: Sequence[float] | None
    max_norm: float | None
    kernel_max_norm: float | None
    block: Block | None
    module_weights: ModuleWeights
    distillation: float
    frozen_head: bool
    frozen_stacks: int
    l2: float
    batch_norm_momentum: float


_DEFAULTS = ResNetOptions(
    input_shape=(32, 32, 3),
    num_classes=10,
    num_outputs=1,
    include_top=True,
    pooling=None,
    classifier_activation="softmax",
    name=None,
    weights=None,
    eta=1.0,
    theta_bounds=None,
    max_norm=None,
    kernel_max_norm=None,
    block=None,
    module_weights="rising",
    distillation=0.0,
    frozen_head=False,
    frozen_stacks=0,
    l2=1e-4,
    batch_norm_momentum=0.99,
)

# Where the ImageNet ResNets' defaults differ from those above.
IMAGENET_DEFAULTS = ResNetOptions(
    input_shape=(224, 224, 3), num_classes=1000, l2=0.0, batch_norm_momentum=0.9
)

_VARIANTS_WITH = {
    "eta": ["shrinkage", "shared"],
    "theta_bounds": ["shrinkage", "shared"],
    "module_weights": ["shared"],
    "distillation": ["shared"],
}


def complete_options(overrides: ResNetOptions, variant: str) -> ResNetOptions:
    """Fill in the defaults, and refuse what is wrong or would have no effect."""
    check_keys("ResNet option", overrides, _DEFAULTS)
    options = _DEFAULTS | overrides
    shape = options["input_shape"]
    if not (
        isinstance(shape, Sequence)
        and len(shape) == 3
        and shape[-1] is not None
        and all(size is None or size >= 1 for size in shape)
    ):
        raise ValueError(
            "`input_shape` must be (height, width, channels), such as (28, 28, 1); height and "
            f"width may be None. Received: input_shape={shape!r}."
        )
    if options["num_classes"] is not None:
        check_integer("num_classes", options["num_classes"], 2)
    check_choice("pooling", options["pooling"], [None, "avg", "max"])
    check_choice(
        "classifier_activation",
        options["classifier_activation"],
        ["softmax", "sigmoid", "linear", None],
    )
    check_number("l2", options["l2"], ends="[)")
    check_number("batch_norm_momentum", options["batch_norm_momentum"], 0, 1, ends="[)")
    if options["kernel_max_norm"] is not None:
        check_number("kernel_max_norm", options["kernel_max_norm"])
    for name, variants in _VARIANTS_WITH.items():
        value: Any = options.get(name)
        default: Any = _DEFAULTS.get(name)
        if variant not in variants and not np.array_equal(value, default):
            raise ValueError(
                f"`{name}` needs a variant in {variants}. "
                f"Received: {name}={value!r} with variant={variant!r}."
            )
    return options


_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225])


@dataclasses.dataclass(frozen=True)
class Stack:
    """A run of blocks with `width` output channels, which are bottlenecks if `inner` is less."""

    blocks: int
    inner: int
    width: int


@keras.saving.register_keras_serializable(package="keras_boostres")
class Float32L2(keras.regularizers.L2):
    """An L2 penalty for kernels of another dtype, whose own Keras cannot add to a float32 loss."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(keras.ops.cast(x, "float32"))


class ResNetGraph:
    """Maps a symbolic batch of images to outputs. Layer names are alike in all variants.

    A family of ResNets supplies the scaling of its pixels, its stem and its residual branch.
    """

    is_preactivated = False
    has_bias = True
    epsilon = 1e-3

    def __init__(self, stacks: Sequence[Stack], variant: str, options: ResNetOptions) -> None:
        check_integer("frozen_stacks", options["frozen_stacks"], 0, len(stacks))
        self.stacks, self.variant, self.options = stacks, variant, options

    def image_input(self) -> ImageInput:
        raise NotImplementedError

    def stem(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def branch(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        raise NotImplementedError

    def shortcut(
        self, x: Tensor, read_outs: list[Tensor], width: int, strides: int, name: str
    ) -> tuple[Tensor, list[Tensor]]:
        """Project a block's input, and the earlier blocks' pooled outputs, to a new width."""
        convolution = self._conv(width, 1, strides, f"{name}_shortcut")
        return convolution(x), [convolution(pooled) for pooled in read_outs]

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self.stem(pixels)
        read_outs: list[Tensor] = []
        for number, stack in enumerate(self.stacks, 1):
            for index in range(1, stack.blocks + 1):
                name = f"stack{number}_block{index}"
                strides = 2 if number > 1 and index == 1 else 1
                skip, branch = x, self._module(x, stack, strides, name)
                if x.shape[-1] != stack.width:
                    skip, read_outs = self.shortcut(x, read_outs, stack.width, strides, name)
                x = self._add(skip, branch, name)
                read_outs.append(layers.GlobalAveragePooling2D(keepdims=True)(x))
            if number == self.options["frozen_stacks"]:
                keras.Model(pixels, x).trainable = False
        if self.is_preactivated:
            x = self._norm_relu(x, "final")
        if self.options["include_top"]:
            return self._top(layers.GlobalAveragePooling2D(name="pool")(x), read_outs[:-1])
        pools = {"avg": layers.GlobalAveragePooling2D, "max": layers.GlobalMaxPooling2D}
        return pools[pooling](name="pool")(x) if (pooling := self.options["pooling"]) else x

    def _top(self, features: Tensor, earlier: list[Tensor]) -> Tensor:
        options = self.options
        units, activation = output_layout(options["num_classes"], options["num_outputs"])
        if options["num_classes"]:
            activation = options["classifier_activation"] or "linear"
        name = LOGITS if options["num_classes"] and activation == "linear" else None
        if self.variant != "shared":
            outputs = plain_head(features, units, activation, frozen=options["frozen_head"])
            return layers.Identity(dtype="float32", name=name)(outputs) if name else outputs
        return shared_head(
            [*earlier, features],
            units,
            activation,
            frozen=options["frozen_head"],
            module_weights=options["module_weights"],
            distillation=options["distillation"],
            name=name or "read_out",
        )

    def _module(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        def residual(inputs: Tensor) -> Tensor:
            if self.options["block"] is not None:
                return self.options["block"](inputs, stack.width, strides)
            return self.branch(inputs, stack, strides, name)

        if self.options["max_norm"] is None:
            return residual(x)
        inputs = keras.Input(x.shape[1:], dtype=x.dtype)
        module = keras.Model(inputs, residual(inputs), name=f"{name}_branch")
        return MaxNormResidual(module, self.options["max_norm"], name=f"{name}_max_norm")(x)

    def _add(self, skip: Tensor, branch: Tensor, name: str) -> Tensor:
        if skip.shape != branch.shape:
            raise ValueError(
                "`block(x, filters, strides)` must return `filters` channels at 1/`strides` of "
                f"x's size: {skip.shape} for {name}. Received: {branch.shape}."
            )
        if self.variant == "plain":
            add = layers.Add(name=f"{name}_add")
        else:
            eta, bounds = self.options["eta"], self.options["theta_bounds"]
            add = ShrinkageAdd(eta, theta_bounds=bounds, name=f"{name}_add")
        x = add([skip, branch])
        return x if self.is_preactivated else layers.ReLU(name=f"{name}_relu")(x)

    def _conv(self, filters: int, size: int, strides: int, name: str, padding: str = "same") -> Any:
        l2, bound = self.options["l2"], self.options["kernel_max_norm"]
        is_float32 = keras.config.dtype_policy().variable_dtype == "float32"
        penalty = keras.regularizers.L2 if is_float32 else Float32L2
        return layers.Conv2D(
            filters,
            size,
            strides,
            padding=padding,
            data_format="channels_last",
            use_bias=self.has_bias,
            kernel_initializer="he_normal",
            kernel_regularizer=penalty(l2) if l2 else None,
            kernel_constraint=keras.constraints.MaxNorm(bound, axis=[0, 1, 2]) if bound else None,
            name=name,
        )

    def _norm(self, name: str) -> FusedBatchNorm:
        momentum = self.options["batch_norm_momentum"]
        return FusedBatchNorm(momentum=momentum, epsilon=self.epsilon, name=f"{name}_norm")

    def _norm_relu(self, x: Tensor, name: str) -> Tensor:
        return layers.ReLU(name=f"{name}_relu")(self._norm(name)(x))


class CifarGraph(ResNetGraph):
    """Version 1 of the Keras CIFAR sample, with two convolutions in a block."""

    def image_input(self) -> ImageInput:
        return ImageInput(1 / 127.5, -1, name="rescaling")

    def stem(self, x: Tensor) -> Tensor:
        return self._norm_relu(self._conv(16, 3, 1, "stem_conv")(x), "stem")

    def branch(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        x = self._norm_relu(self._conv(stack.width, 3, strides, f"{name}_conv1")(x), f"{name}_1")
        x = self._conv(stack.width, 3, 1, f"{name}_conv2")(x)
        return self._norm(f"{name}_2")(x)


class PreactivatedCifarGraph(CifarGraph):
    """Version 2 of the Keras CIFAR sample, with pre-activation bottlenecks."""

    is_preactivated = True

    def branch(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        if name != "stack1_block1":  # the stem has just activated it
            x = self._norm_relu(x, f"{name}_0")
        x = self._norm_relu(self._conv(stack.inner, 1, strides, f"{name}_conv1")(x), f"{name}_1")
        x = self._norm_relu(self._conv(stack.inner, 3, 1, f"{name}_conv2")(x), f"{name}_2")
        return self._conv(stack.width, 1, 1, f"{name}_conv3")(x)


class ImageNetGraph(ResNetGraph):
    """The ImageNet ResNet as timm builds it, in which a bottleneck strides in its 3x3 layer."""

    has_bias = False
    epsilon = 1e-5

    def image_input(self) -> ImageInput:
        if self.options["input_shape"][-1] not in (1, 3):
            return ImageInput(1 / 127.5, -1, name="rescaling")
        # A grey image is broadcast to three channels, so it suits the pretrained stem too.
        scale, offset = 1 / (255 * _IMAGENET_DEVIATION), -_IMAGENET_MEAN / _IMAGENET_DEVIATION
        return ImageInput(scale.tolist(), offset.tolist(), name="rescaling")

    def stem(self, x: Tensor) -> Tensor:
        x = self._norm_relu(self._centred_conv(x, self.stacks[0].inner, 7, 2, "stem_conv"), "stem")
        x = layers.ZeroPadding2D(1, "channels_last", name="stem_pool_pad")(x)
        return layers.MaxPooling2D(3, 2, data_format="channels_last", name="stem_pool")(x)

    def branch(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        inner, width = stack.inner, stack.width
        basic = [(width, 3, strides), (width, 3, 1)]
        bottleneck = [(inner, 1, 1), (inner, 3, strides), (width, 1, 1)]
        *hidden, last = basic if inner == width else bottleneck
        for number, convolution in enumerate(hidden, 1):
            x = self._centred_conv(x, *convolution, f"{name}_conv{number}")
            x = self._norm_relu(x, f"{name}_{number}")
        x = self._centred_conv(x, *last, f"{name}_conv{len(hidden) + 1}")
        return self._norm(f"{name}_{len(hidden) + 1}")(x)

    def shortcut(
        self, x: Tensor, read_outs: list[Tensor], width: int, strides: int, name: str
    ) -> tuple[Tensor, list[Tensor]]:
        x, read_outs = super().shortcut(x, read_outs, width, strides, name)
        norm = self._norm(f"{name}_shortcut")
        # Pooled features vary far less than feature maps, and must not move their statistics.
        return norm(x), [norm(pooled, use_moving_statistics=True) for pooled in read_outs]

    def _centred_conv(self, x: Tensor, filters: int, size: int, strides: int, name: str) -> Tensor:
        """Pad both sides alike, as PyTorch does. With a stride, "same" pads the far side more."""
        if strides == 1:
            return self._conv(filters, size, 1, name)(x)
        x = layers.ZeroPadding2D(size // 2, "channels_last", name=f"{name}_pad")(x)
        return self._conv(filters, size, strides, name, "valid")(x)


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
