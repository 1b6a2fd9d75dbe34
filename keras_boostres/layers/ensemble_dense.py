"""The first layer of an ensemble of networks that share their other weights."""

from typing import Any

import keras
from keras import ops

from keras_boostres._checks import check_integer
from keras_boostres._typing import Config, Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class EnsembleDense(keras.layers.Layer):
    """The first layer of an ensemble whose members share all that follows.

    Member m computes `(x * gains * scales[m]) @ kernel + bias[m]`. Its scales start as random
    signs, so the members differ from the first step, as in TabM (Gorishniy and others, 2025). Give
    each member its own loss, and average their predictions.

    Args:
        units: The number of outputs of each member.
        members: The size of the ensemble.

    Attributes:
        gains: A fixed weight for each feature, which is 1 until you assign another.

    Shapes: `(batch, ..., features)` in, `(batch, ..., members, units)` out.

    Example:
        >>> kb.layers.EnsembleDense(8, members=4)(np.ones((2, 5))).shape == (2, 4, 8)
        True
    """

    def __init__(self, units: int, members: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_integer("units", units)
        check_integer("members", members)
        self.units, self.members = units, members

    def build(self, input_shape: Shape) -> None:
        features = input_shape[-1]
        self.scales = self.add_weight((self.members, features), _signs, name="scales")
        # A stack of one matrix, which is what `StackedMuon` orthogonalises.
        self.kernel = self.add_weight((1, features, self.units), "lecun_normal", name="kernel")
        self.bias = self.add_weight((self.members, self.units), "zeros", name="bias")
        self.gains = self.add_weight((features,), "ones", trainable=False, name="gains")

    def call(self, inputs: Tensor) -> Tensor:
        # Scaling the kernel, and not the inputs, leaves one product and no copies of the batch.
        kernels = ops.transpose(self.scales * self.gains)[:, :, None] * self.kernel[0][:, None]
        outputs = ops.matmul(inputs, ops.reshape(kernels, (-1, self.members * self.units)))
        shape = (-1, *ops.shape(inputs)[1:-1], self.members, self.units)
        return ops.reshape(outputs, shape) + self.bias

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.members, self.units)

    def get_config(self) -> Config:
        return {**super().get_config(), "units": self.units, "members": self.members}


def _signs(shape: Shape, dtype: str) -> Tensor:
    return ops.sign(keras.initializers.RandomNormal()(shape, dtype))
