"""The signature that takes image files, as a client has them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_boostres.data.image_decoding import prepared
from keras_boostres.serving.writers import Signature, label_table

_TOP_CLASSES = 5


def takes_images(inputs: list[tf.TensorSpec]) -> bool:
    """Return whether the only input is a batch of grey or RGB images."""
    spec = inputs[0]
    return (
        len(inputs) == 1
        and spec.shape.rank == 4
        and spec.shape[-1] in (1, 3)
        and spec.dtype != tf.string
    )


def encoded_signature(
    default: Signature, class_names: Sequence[Any] | None, *, crop: float | None = None
) -> Signature:
    """Return `default` for encoded files, which it prepares as `kb.data.read_images` does."""
    (spec,) = default.inputs
    *size, channels = spec.shape[1:]

    def pixels(file: tf.Tensor) -> tf.Tensor:
        return tf.cast(prepared(file, size, channels, crop), spec.dtype)

    def answer(batch: tf.Tensor) -> dict[str, tf.Tensor]:
        # oneDNN convolves a batch of one hundreds of times more slowly than a batch of two.
        count = tf.shape(batch)[0]
        copies = tf.where(count == 1, 2, 1)
        outputs = default.function(tf.ensure_shape(tf.tile(batch, [copies, 1, 1, 1]), spec.shape))
        return {name: y[:count] for name, y in outputs.items()}

    def one_by_one(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = default.traced().get_concrete_function().structured_outputs
        return tf.map_fn(
            lambda file: {name: y[0] for name, y in answer(pixels(file)[None]).items()},
            images,
            fn_output_signature={name: y.dtype for name, y in outputs.items()},
        )

    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        if None in size:  # images of any size cannot share a batch
            outputs = one_by_one(images)
        else:
            outputs = answer(tf.map_fn(pixels, images, fn_output_signature=spec.dtype))
        if "probabilities" in outputs and outputs["probabilities"].shape.rank == 2:
            classes = outputs["probabilities"].shape[-1]
            top = tf.math.top_k(outputs["probabilities"], min(_TOP_CLASSES, classes))
            names = label_table(range(classes) if class_names is None else class_names)
            outputs |= {
                "top_labels": tf.gather(names, top.indices),
                "top_probabilities": top.values,
            }
        return outputs

    return Signature(serve, [tf.TensorSpec([None], tf.string, "images")])
