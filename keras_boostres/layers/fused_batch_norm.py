"""Batch normalisation as the zoo's ResNets use it."""

import keras
from keras import ops

from keras_boostres._backend import tf
from keras_boostres._backend.ops import replica_count
from keras_boostres._typing import Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class FusedBatchNorm(keras.layers.BatchNormalization):
    """BatchNormalization of channels-last images, which trains faster on TensorFlow.

    On one replica it uses TensorFlow's fused kernel, which Keras does not. On several, the replicas
    pool their statistics. That is decided in each call and not in the config, so that a saved model
    trains on any backend. A call with `use_moving_statistics=True` acts as in inference, even while
    the model trains.
    """

    def call(
        self,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor = None,
        use_moving_statistics: bool = False,
    ) -> Tensor:
        training = training and not use_moving_statistics
        if not (training and self.trainable and keras.backend.backend() == "tensorflow"):
            return super().call(inputs, training=training, mask=mask)
        gamma, beta = ops.convert_to_tensor(self.gamma), ops.convert_to_tensor(self.beta)
        # The fused kernel takes only float32 weights.
        if replica_count() > 1 or self.variable_dtype != "float32":
            dtype = "float64" if self.variable_dtype == "float64" else "float32"
            wide, gamma, beta = (ops.cast(each, dtype) for each in (inputs, gamma, beta))
            mean, variance = ops.moments(wide, [0, 1, 2], synchronized=True)
            outputs = ops.batch_normalization(wide, mean, variance, -1, beta, gamma, self.epsilon)
        else:
            outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
                inputs, gamma, beta, epsilon=self.epsilon
            )
            count = ops.cast(ops.size(inputs) // inputs.shape[-1], "float32")
            variance = unbiased * (count - 1) / count  # Keras tracks the biased estimate
        for moving, batch in [(self.moving_mean, mean), (self.moving_variance, variance)]:
            previous = ops.cast(moving, batch.dtype)
            moving.assign(previous * self.momentum + batch * (1 - self.momentum))
        return ops.cast(outputs, self.compute_dtype)
