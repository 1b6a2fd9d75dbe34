"""What every ResNet builder accepts."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

from keras_boostres._checks import check_choice, check_integer, check_keys, check_number
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.layers.read_out import ModuleWeights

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
