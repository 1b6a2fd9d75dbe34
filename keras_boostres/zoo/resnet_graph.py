"""The options and the architectures of the CIFAR and ImageNet ResNets. `resnets.py` names them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import keras
import numpy as np
from keras import layers

from keras_boostres._checks import check_choice, check_integer, check_keys, check_number
from keras_boostres._outputs import Logits
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.layers import MaxNormResidual, ShrinkageAdd
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm
from keras_boostres.layers.image_input import ImageInput
from keras_boostres.layers.shared_head import ModuleWeights, ReadOut, SharedHead, loss_weights
from keras_boostres.models.base import output_layout

Block = Callable[[Tensor, int, int], Tensor]


class ResNetOptions(TypedDict, total=False):
    """The options of every ResNet builder. The docstring of `resnet` describes them."""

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

# The options that only some variants have.
_VARIANTS_OF_OPTION = {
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
    for name, variants in _VARIANTS_OF_OPTION.items():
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
    """A run of blocks of `width` output channels. A smaller `inner` makes them bottlenecks."""

    blocks: int
    inner: int
    width: int


@keras.saving.register_keras_serializable(package="keras_boostres")
class Float32L2(keras.regularizers.L2):
    """An L2 penalty in float32. Keras cannot add a penalty of another dtype to its loss."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(keras.ops.cast(x, "float32"))


class ResNetGraph:
    """Builds a ResNet's graph on a symbolic batch of images.

    A subclass supplies the scaling of the pixels, the stem and the residual branch. Layers have the
    same names in every variant, which is how one variant loads another's weights.
    """

    is_preactivated = False
    has_bias = True
    epsilon = 1e-3

    def __init__(self, stacks: Sequence[Stack], variant: str, options: ResNetOptions) -> None:
        check_integer("frozen_stacks", options["frozen_stacks"], 0, len(stacks))
        self.stacks, self.variant, self.options = stacks, variant, options

    def image_input(self) -> ImageInput:
        """Return the layer that scales pixels from 0-255."""
        raise NotImplementedError

    def stem(self, x: Tensor) -> Tensor:
        """Apply the layers that come before the first block."""
        raise NotImplementedError

    def branch(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        """Apply the layers of one block's residual branch."""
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
                skip, branch = x, self._bounded_branch(x, stack, strides, name)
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
        logits_for = "softmax" if options["num_classes"] and activation == "linear" else None
        last: Any = {"dtype": "float32", "name": "class_logits" if logits_for else "read_out"}
        # The head stays in float32 under mixed precision.
        head: Any = {"trainable": not options["frozen_head"], "dtype": "float32", "name": "head"}
        if self.variant != "shared":
            outputs = layers.Dense(units, activation, **head)(features)
            return Logits(logits_for, **last)(outputs) if logits_for else outputs
        logits = SharedHead(units, **head)([*earlier, features])
        weights = loss_weights(options["module_weights"], len(earlier) + 1)
        return ReadOut(activation, weights, options["distillation"], logits_for, **last)(logits)

    def _bounded_branch(self, x: Tensor, stack: Stack, strides: int, name: str) -> Tensor:
        """Apply the user's `block` or this family's branch, within any `max_norm`."""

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
