"""A dense layer that is monotone in chosen inputs, whatever its weights are."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._checks import check_choice, check_integer
from keras_boostres._typing import Config, Shape, Tensor

# The intervals that make "relu" convex, concave and saturating. Units take them in turn.
_RELU_INTERVALS = np.array([(0, np.inf), (-np.inf, 0), (-1, 1)], "float32")


@keras.saving.register_keras_serializable(package="keras_boostres")
class MonotoneDense(keras.layers.Layer):
    """A dense layer whose outputs never fall, or never rise, as chosen inputs rise.

    It computes `activation(x @ w + bias)`. For an input with the constraint 1 or -1, `w` is that
    sign times `kernel**2`; for an input with the constraint 0 it is `kernel`. The constraint
    therefore holds for any value of the weights, under any optimizer or training loop.

    To build a network, give the first layer your constraints, and leave the later layers at the
    default of 1. The unconstrained inputs can still have any effect, and interact freely.

    Positive weights and ordinary ReLUs could only learn convex functions. So with "relu", the units
    take turns to compute `max(z, 0)`, `min(z, 0)` and `clip(z, -1, 1)`, as in "Constrained
    Monotonic Neural Networks" (Runje and Shankaranarayana, 2023).

    Args:
        units: The number of outputs.
        activation: "relu", or None for the last layer. To get probabilities, follow that layer
            with `keras.layers.Activation("sigmoid")`.
        monotonic_cst: For each input, 1 if the outputs may only rise with it, -1 if they may only
            fall, and 0 for no constraint. A single number applies to all inputs.
        members: If given, the layer holds this many independent layers, for an ensemble, and runs
            them as one batched product.

    Shapes: `(..., features)` in, `(..., units)` out. With `members`, it takes `(batch, features)`,
    which all members read, or `(batch, members, features)`, and gives `(batch, members, units)`.

    Example:
        >>> first = kb.layers.MonotoneDense(16, "relu", monotonic_cst=[1, -1, 0])
        >>> model = keras.Sequential([first, kb.layers.MonotoneDense(1)])
        >>> low, high = model(np.array([[0.0, 0.0, 5.0], [1.0, 0.0, 5.0]]))
        >>> bool(high[0] >= low[0])
        True
    """

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        *,
        monotonic_cst: int | Sequence[int] = 1,
        members: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_integer("units", units)
        check_choice("activation", activation, [None, "relu"])
        if members is not None:
            check_integer("members", members)
        signs = np.asarray(monotonic_cst)
        if signs.ndim > 1 or signs.dtype.kind not in "iuf" or not np.isin(signs, [-1, 0, 1]).all():
            raise ValueError(
                "`monotonic_cst` must be -1, 0 or 1, or a list with one of those for each input. "
                f"Received: monotonic_cst={monotonic_cst!r}."
            )
        self.units = units
        self.activation = activation
        self.monotonic_cst = tuple(map(int, signs)) if signs.ndim else int(signs)
        self.members = members
        self.supports_masking = members is None

    def build(self, input_shape: Shape) -> None:
        self._check_shape(input_shape)
        features, stack = input_shape[-1] or 0, (self.members,) if self.members else ()
        # At this scale a unit's squared weights add up to about 1, so deep stacks stay in range.
        initializer = keras.initializers.RandomNormal(stddev=features**-0.5)
        self.kernel = self.add_weight((*stack, features, self.units), initializer, name="kernel")
        # Units with weights of one sign start out alike, unless they bend in different places.
        spread = keras.initializers.RandomUniform(-1, 1) if self.activation else "zeros"
        self.bias = self.add_weight((*stack, self.units), spread, name="bias")

    def signed_kernel(self) -> Tensor:
        """Return the weights `w` that multiply the inputs, each of the sign that it must have."""
        signs = np.broadcast_to(self.monotonic_cst, self.kernel.shape[-2])[:, None]
        kernel = ops.convert_to_tensor(self.kernel)
        return ops.where(signs == 0, kernel, ops.cast(signs, kernel.dtype) * ops.square(kernel))

    def call(self, inputs: Tensor) -> Tensor:
        kernel = self.signed_kernel()
        if self.members is None:
            products = ops.matmul(inputs, kernel)
        elif len(inputs.shape) == 2:
            side_by_side = ops.reshape(ops.swapaxes(kernel, 0, 1), (inputs.shape[-1], -1))
            products = ops.reshape(ops.matmul(inputs, side_by_side), (-1, self.members, self.units))
        else:
            products = ops.swapaxes(ops.matmul(ops.swapaxes(inputs, 0, 1), kernel), 0, 1)
        return self._activate(products + self.bias)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.members is None:
            return (*input_shape[:-1], self.units)
        return (input_shape[0], self.members, self.units)

    def get_config(self) -> Config:
        names = ["units", "activation", "monotonic_cst", "members"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _activate(self, z: Tensor) -> Tensor:
        if self.activation is None:
            return z
        low, high = _RELU_INTERVALS[np.arange(self.units) % len(_RELU_INTERVALS)].T
        return ops.minimum(ops.maximum(z, ops.cast(low, z.dtype)), ops.cast(high, z.dtype))

    def _check_shape(self, shape: Shape) -> None:
        if not shape[-1]:
            raise ValueError(f"MonotoneDense needs a known last axis. Received shape: {shape}.")
        if isinstance(self.monotonic_cst, tuple) and len(self.monotonic_cst) != shape[-1]:
            raise ValueError(
                f"`monotonic_cst` has {len(self.monotonic_cst)} entries, and needs one for each "
                f"input. Received shape: {shape}."
            )
        if self.members and tuple(shape[1:-1]) not in [(), (self.members,)]:
            raise ValueError(
                f"With members={self.members}, MonotoneDense takes (batch, features) or "
                f"(batch, {self.members}, features). Received shape: {shape}."
            )
