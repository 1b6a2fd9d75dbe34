"""The layers of a boosted residual block: a shrinking addition and a bounded branch."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._checks import check_number
from keras_boostres._typing import Config, Rates, Shape, Tensor


def shrunk_sum(skip_and_branch: Sequence[Tensor], theta: Tensor, eta: float = 1.0) -> Tensor:
    """Return `(1 - theta) * skip + eta * branch`."""
    skip, branch = skip_and_branch
    if eta != 1:  # otherwise the product costs a pass over the activations, for nothing
        branch = branch * eta
    return (1 - theta) * skip + branch


class Interval(keras.constraints.Constraint):
    """Projects a variable onto [low, high] after each update."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def __call__(self, w: Tensor) -> Tensor:
        return ops.clip(w, self.low, self.high)


@keras.saving.register_keras_serializable(package="keras_boostres")
class ShrinkageAdd(keras.layers.Layer):
    """A residual addition that learns to shrink its skip connection.

    Computes `(1 - theta) * skip + eta * branch`. The scalar weight `theta` starts at 0, where
    the layer with `eta=1` is an ordinary addition. See "Residual Networks Behave Like Boosting
    Algorithms" (Siu, 2019).

    Args:
        eta: The branch's step size, in (0, 1].
        theta_bounds: The `(low, high)` interval, around 0, that the optimizer keeps `theta` in.
            Defaults to `(0, eta)`.
        keep_mask: Merge the two inputs' masks, as `keras.layers.Add` does. Otherwise the output
            has no mask, as that of `skip + branch` has none.

    Shapes: `[skip, branch]` of any one shape, which is also the output's.

    Example:
        >>> ones = np.ones((2, 3))
        >>> float(kb.layers.ShrinkageAdd(eta=0.5)([ones, ones])[0, 0])
        1.5
    """

    def __init__(
        self,
        eta: float = 1.0,
        *,
        theta_bounds: Sequence[float] | None = None,
        keep_mask: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("eta", eta, 0, 1, ends="(]")
        if theta_bounds is not None and not (
            len(theta_bounds) == 2 and theta_bounds[0] <= 0 <= theta_bounds[1]
        ):
            raise ValueError(
                "`theta_bounds` must be a pair (low, high) with low <= 0 <= high. "
                f"Received: theta_bounds={theta_bounds!r}."
            )
        self.eta = eta
        self.theta_bounds = None if theta_bounds is None else tuple(theta_bounds)
        self.keep_mask = keep_mask
        self.supports_masking = True

    def build(self, input_shape: Sequence[Shape]) -> None:
        self.compute_output_shape(input_shape)
        # A constraint, not a clip in `call`, so that a theta on its bound still gets a gradient.
        self.theta = self.add_weight(
            name="theta",
            shape=(),
            initializer="zeros",
            constraint=Interval(*(self.theta_bounds or (0, self.eta))),
            aggregation="only_first_replica",  # every replica applies the constraint
        )

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return shrunk_sum(inputs, self.theta, self.eta)

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: Any) -> Tensor:
        if not self.keep_mask or previous_mask is None or any(m is None for m in previous_mask):
            return None
        return ops.logical_or(*previous_mask)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Shape:
        if len(input_shape) == 2 and all(isinstance(s, tuple | list) for s in input_shape):
            skip, branch = input_shape
            if len(skip) == len(branch) and all(
                a == b or None in (a, b) for a, b in zip(skip, branch, strict=True)
            ):
                return tuple(skip)
        raise ValueError(
            "ShrinkageAdd takes [skip, branch], two tensors of one shape; project the skip if "
            f"they differ. Received shapes: {input_shape}."
        )

    def get_config(self) -> Config:
        config = {"eta": self.eta, "theta_bounds": self.theta_bounds, "keep_mask": self.keep_mask}
        return {**super().get_config(), **config}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["eta"] = np.float64(self.eta)

    def load_own_variables(self, store: Any) -> None:
        _check_trained_with(store, "eta", self.eta)
        super().load_own_variables({name: store[name] for name in set(store.keys()) - {"eta"}})


def _check_trained_with(store: Any, name: str, value: float) -> None:
    """Raise if a file of weights records another value for this argument. Older files have none."""
    trained = float(np.asarray(store[name])) if name in set(store.keys()) else value
    if not np.isclose(trained, value):
        raise ValueError(
            f"These weights were trained with {name}={trained}, and compute something else with "
            f"another. Received: {name}={value}."
        )


def shrinkage_additions(model: keras.Layer) -> list[ShrinkageAdd]:
    """Return the `ShrinkageAdd` layers that a model holds directly, in order."""
    return [layer for layer in getattr(model, "layers", []) if isinstance(layer, ShrinkageAdd)]


def thetas_of(model: keras.Layer) -> Rates:
    """Return the thetas of a model's residual additions, as `stage_rates` reports them."""
    thetas = [add.theta.numpy() for add in shrinkage_additions(model)]
    return [("theta", np.array(thetas))] if thetas else []


def cap_norm(x: Tensor, max_norm: float) -> Tensor:
    """Project each example onto the Euclidean ball of radius `max_norm`."""
    # The squares would overflow in half precision.
    wide = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    squared = ops.sum(ops.square(wide), axis=tuple(range(1, len(x.shape))), keepdims=True)
    # The maximum comes before the root, whose gradient at zero is infinite.
    return ops.cast(wide * ops.rsqrt(ops.maximum(squared / max_norm**2, 1.0)), x.dtype)


@keras.saving.register_keras_serializable(package="keras_boostres")
class MaxNormResidual(keras.layers.Layer):
    """A residual module whose output is bounded, as the regret bound of online boosting needs.

    Computes `r * min(1, max_norm / |r|)` for `r = module(x)`, where `|r|` is the Euclidean norm
    over every axis but the batch. It adds no skip: pair it with `ShrinkageAdd`. See
    "Residual Networks Behave Like Boosting Algorithms" (Siu, 2019).

    Args:
        module: The layer or model to bound.
        max_norm: The largest norm that an example's output may have.

    Shapes: those of `module`.

    Example:
        >>> layer = kb.layers.MaxNormResidual(keras.layers.Identity(), max_norm=1.0)
        >>> keras.ops.convert_to_numpy(layer(np.array([[3.0, 4.0]]))).round(2)
        array([[0.6, 0.8]], dtype=float32)
    """

    def __init__(self, module: keras.layers.Layer, max_norm: float = 4.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(module, keras.layers.Layer):
            raise ValueError(
                f"`module` must be a Keras layer or model. Received: module={module!r}."
            )
        check_number("max_norm", max_norm)
        self.module = module
        self.max_norm = max_norm
        self.supports_masking = module.supports_masking

    def build(self, input_shape: Shape) -> None:
        if not self.module.built:
            # A symbolic call also builds a module that has no `build` of its own.
            self.module(keras.KerasTensor(input_shape, self.compute_dtype))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return cap_norm(self.module(inputs, training=training), self.max_norm)

    def save_own_variables(self, store: Any) -> None:
        store["max_norm"] = np.float64(self.max_norm)

    def load_own_variables(self, store: Any) -> None:
        _check_trained_with(store, "max_norm", self.max_norm)

    def get_config(self) -> Config:
        module = keras.saving.serialize_keras_object(self.module)
        return {**super().get_config(), "module": module, "max_norm": self.max_norm}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        module = keras.saving.deserialize_keras_object(config["module"])
        return cls(**{**config, "module": module})
