"""The signature that takes JPEG or PNG files, as a client has them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_boostres.serving.writers import Signature, label_table

_TOP_CLASSES = 5


def takes_images(inputs: list[tf.TensorSpec]) -> bool:
    spec = inputs[0]
    return (
        len(inputs) == 1
        and spec.shape.rank == 4
        and spec.shape[-1] in (1, 3)
        and spec.dtype != tf.string
    )


def encoded_signature(default: Signature, class_names: Sequence[Any] | None) -> Signature:
    (spec,) = default.inputs
    serve_pixels = tf.function(default.function, input_signature=[spec], autograph=False)

    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        if spec.shape[1:].is_fully_defined():
            pixels = tf.map_fn(
                lambda file: _decoded(file, spec), images, fn_output_signature=spec.dtype
            )
            outputs = dict(serve_pixels(pixels))
        else:  # images of any size cannot share a batch
            outputs = _one_by_one(serve_pixels, images, spec)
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


def _one_by_one(
    serve: Callable[..., Any], images: tf.Tensor, spec: tf.TensorSpec
) -> dict[str, tf.Tensor]:
    def one(file: tf.Tensor) -> dict[str, tf.Tensor]:
        return {name: value[0] for name, value in serve(_decoded(file, spec)[None]).items()}

    outputs = serve.get_concrete_function().structured_outputs  # type: ignore[attr-defined]
    return tf.map_fn(
        one, images, fn_output_signature={n: value.dtype for n, value in outputs.items()}
    )


def _decoded(file: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Pixels in 0-255, on white where they are transparent, as `kb.data.read_images` gives them."""
    rgba = tf.cond(
        tf.strings.substr(file, 1, 3) == "PNG",
        lambda: tf.io.decode_png(file, 4),
        lambda: tf.pad(
            tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE"),
            [[0, 0], [0, 0], [0, 1]],
            constant_values=255,
        ),
    )
    colours, alpha = tf.split(tf.cast(rgba, tf.float32), [3, 1], axis=-1)
    pixels = 255 + (colours - 255) * (alpha / 255)
    size = [wanted or tf.shape(pixels)[axis] for axis, wanted in enumerate(spec.shape[1:3])]
    pixels = tf.clip_by_value(tf.image.resize(pixels, size, "bicubic", antialias=True), 0, 255)
    pixels = tf.image.rgb_to_grayscale(pixels) if spec.shape[-1] == 1 else pixels
    return tf.ensure_shape(tf.cast(pixels, spec.dtype), spec.shape[1:])
