"""The graph of the Keras CIFAR sample's ResNets, with boosting at their additions."""

import keras
from keras import layers

from keras_boostres._utils.outputs import LOGITS
from keras_boostres._utils.typing import Tensor
from keras_boostres.layers import MaxNormResidual, ShrinkageAdd
from keras_boostres.layers.fused_batch_norm import FusedBatchNorm
from keras_boostres.models.tasks import output_layout
from keras_boostres.zoo.heads import plain_head, shared_head
from keras_boostres.zoo.resnet_options import ResNetOptions

# Each stack's (inner, output) width, by version.
_STACKS = {1: [(16, 16), (32, 32), (64, 64)], 2: [(16, 64), (64, 128), (128, 256)]}


class ResNetGraph:
    """Maps a symbolic batch of images to outputs. Layer names are alike in all variants."""

    def __init__(self, version: int, variant: str, options: ResNetOptions) -> None:
        self.version, self.variant, self.options = version, variant, options

    def __call__(self, images: Tensor, blocks_per_stack: int) -> Tensor:
        x = layers.Rescaling(1 / 127.5, -1, name="rescaling")(images)
        x = self._norm_relu(self._conv(16, 3, 1, "stem_conv")(x), "stem")
        read_outs: list[Tensor] = []
        for stack, (inner, width) in enumerate(_STACKS[self.version], 1):
            for index in range(1, blocks_per_stack + 1):
                name = f"stack{stack}_block{index}"
                strides = 2 if stack > 1 and index == 1 else 1
                skip, branch = x, self._module(x, inner, width, strides, name)
                if x.shape[-1] != width:
                    shortcut = self._conv(width, 1, strides, f"{name}_shortcut")
                    skip = shortcut(x)
                    read_outs = [shortcut(pooled) for pooled in read_outs]
                x = self._add(skip, branch, name)
                read_outs.append(layers.GlobalAveragePooling2D(keepdims=True)(x))
        if self.version == 2:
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

    def _module(self, x: Tensor, inner: int, width: int, strides: int, name: str) -> Tensor:
        if self.options["max_norm"] is None:
            return self._branch(x, inner, width, strides, name)
        inputs = keras.Input(x.shape[1:], dtype=x.dtype)
        branch = self._branch(inputs, inner, width, strides, name)
        module = keras.Model(inputs, branch, name=f"{name}_branch")
        return MaxNormResidual(module, self.options["max_norm"], name=f"{name}_max_norm")(x)

    def _branch(self, x: Tensor, inner: int, width: int, strides: int, name: str) -> Tensor:
        if self.options["block"] is not None:
            return self.options["block"](x, width, strides)
        if self.version == 1:
            x = self._norm_relu(self._conv(width, 3, strides, f"{name}_conv1")(x), f"{name}_1")
            return self._norm(self._conv(width, 3, 1, f"{name}_conv2")(x), f"{name}_2")
        if name != "stack1_block1":  # the stem has just activated it
            x = self._norm_relu(x, f"{name}_0")
        x = self._norm_relu(self._conv(inner, 1, strides, f"{name}_conv1")(x), f"{name}_1")
        x = self._norm_relu(self._conv(inner, 3, 1, f"{name}_conv2")(x), f"{name}_2")
        return self._conv(width, 1, 1, f"{name}_conv3")(x)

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
        return layers.ReLU(name=f"{name}_relu")(x) if self.version == 1 else x

    def _conv(self, filters: int, size: int, strides: int, name: str) -> layers.Layer:
        l2, bound = self.options["l2"], self.options["kernel_max_norm"]
        return layers.Conv2D(
            filters,
            size,
            strides,
            padding="same",
            data_format="channels_last",
            kernel_initializer="he_normal",
            kernel_regularizer=keras.regularizers.L2(l2) if l2 else None,
            kernel_constraint=keras.constraints.MaxNorm(bound, axis=[0, 1, 2]) if bound else None,
            name=name,
        )

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return FusedBatchNorm(momentum=self.options["batch_norm_momentum"], name=f"{name}_norm")(x)

    def _norm_relu(self, x: Tensor, name: str) -> Tensor:
        return layers.ReLU(name=f"{name}_relu")(self._norm(x, name))
