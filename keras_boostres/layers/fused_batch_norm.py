import keras
from keras import ops

from keras_boostres._utils.backend import replica_count
from keras_boostres._utils.typing import Tensor


@keras.saving.register_keras_serializable(package="keras_boostres")
class FusedBatchNorm(keras.layers.BatchNormalization):
    """BatchNormalization of channels-last images, with two changes when TensorFlow trains it.

    One replica uses TensorFlow's fused kernel, which Keras does not. Several replicas pool their
    statistics; deciding that here, not in the config, lets the saved model train on any backend.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if not (training and self.trainable and keras.backend.backend() == "tensorflow"):
            return super().call(inputs, training=training, mask=mask)
        import tensorflow as tf

        gamma, beta = ops.convert_to_tensor(self.gamma), ops.convert_to_tensor(self.beta)
        if replica_count() > 1:
            wide = ops.cast(inputs, "float32")
            mean, variance = ops.moments(wide, [0, 1, 2], synchronized=True)
            outputs = ops.batch_normalization(wide, mean, variance, -1, beta, gamma, self.epsilon)
        else:
            outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
                inputs, gamma, beta, epsilon=self.epsilon
            )
            count = ops.cast(ops.size(inputs) // inputs.shape[-1], "float32")
            variance = unbiased * (count - 1) / count  # Keras tracks the biased estimate
        for moving, batch in [(self.moving_mean, mean), (self.moving_variance, variance)]:
            moving.assign(moving * self.momentum + batch * (1 - self.momentum))
        return ops.cast(outputs, self.compute_dtype)
