"""Reads columns from serialised tf.Examples, whichever of its three types each value has.

`tf.io.parse_example` needs one type for each feature, and TFX writes whole numbers as int64.
"""

import numpy as np
import tensorflow as tf


class Examples:
    """A batch of serialised tf.Examples, parsed as far as their features' keys."""

    def __init__(self, serialised: tf.Tensor) -> None:
        _, features = _field(serialised, "Example", "features")
        _, entries = _field(features[:, 0], "Features", "feature")
        self.keys, self.features = (
            _field(entries, "Features.FeatureEntry", name)[1][..., 0] for name in ("key", "value")
        )

    def column(self, names: list[str], dtype: tf.DType) -> tf.Tensor:
        """Return the feature with one of `names` as float64 or text. An absent one is missing."""
        is_named = tf.reduce_any(self.keys[..., None] == tf.constant(names), axis=-1)
        index = tf.argmax(tf.cast(is_named, tf.int32), axis=1)
        feature = tf.where(
            tf.reduce_any(is_named, 1), tf.gather(self.features, index, batch_dims=1), ""
        )
        counts, values = [], []
        for kind, own_dtype in [("Bytes", tf.string), ("Float", tf.float32), ("Int64", tf.int64)]:
            _, listed = _field(feature, "Feature", f"{kind.lower()}_list")
            count, value = _field(listed[:, 0], f"{kind}List", "value", own_dtype)
            counts.append(count)
            values.append(value[:, 0])
        (texts, floats, integers), (text, fraction, whole) = counts, values

        is_single = tf.reduce_all(texts + floats + integers <= 1)
        tf.debugging.Assert(is_single, [f"The feature {names[0]} takes one value."])
        if dtype == tf.string:
            # Seven digits are all that a float32 has, but a whole one may have more.
            spelt = tf.strings.as_string(fraction, precision=7, shortest=True)
            is_whole = (floats > 0) & (fraction % 1 == 0)
            whole = tf.where(is_whole, tf.cast(fraction, tf.int64), whole)
            text = tf.where(floats > 0, spelt, text)
            return tf.where(is_whole | (integers > 0), tf.strings.as_string(whole), text)
        tf.debugging.Assert(tf.reduce_all(text == ""), [f"The feature {names[0]} takes a number."])
        number = tf.where(floats > 0, tf.cast(fraction, dtype), tf.constant(np.nan, dtype))
        return tf.where(integers > 0, tf.cast(whole, dtype), number)


def _field(
    messages: tf.Tensor, kind: str, name: str, dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return how many values each message has in a field, and the values on a new last axis."""
    counts, (values,) = tf.io.decode_proto(messages, f"tensorflow.{kind}", [name], [dtype])
    return counts[..., 0], values
