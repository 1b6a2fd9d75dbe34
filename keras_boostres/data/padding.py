"""Batches of few shapes, since XLA compiles anew for each, and a TPU wants just one."""

from typing import TYPE_CHECKING

from keras_boostres._backend.ops import replica_count
from keras_boostres._typing import Tensor

if TYPE_CHECKING:
    import tensorflow as tf


def evenly_shared(rows: int) -> int:
    """So many rows, or the next number that the replicas can share evenly."""
    return -(-rows // replica_count()) * replica_count()


def padded(batches: "tf.data.Dataset", size: int | None) -> "tf.data.Dataset":
    """Batches of (x, y, weights), filled up with their own rows again at weight 0.

    Args:
        batches: Of (x, y) or (x, y, weights).
        size: The rows of every batch, or None for each one's next power of two.
    """
    import tensorflow as tf

    @tf.autograph.experimental.do_not_convert
    def pad(x: Tensor, y: Tensor, weights: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
        count = tf.shape(y)[0]
        powers = tf.constant([2**power for power in range(3, 31)])
        indices = tf.range(size or tf.reduce_min(powers[powers >= count]))
        weights = tf.ones([count]) if weights is None else tf.reshape(weights, [-1])
        x, y, weights = tf.nest.map_structure(
            lambda part: tf.ensure_shape(tf.gather(part, indices % count), [size, *part.shape[1:]]),
            (x, y, tf.cast(weights, "float32")),
        )
        return x, y, tf.where(indices < count, weights, 0.0)

    return batches.map(pad)
