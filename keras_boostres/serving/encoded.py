"""The signature "serving_encoded", which takes image files, as a client has them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_boostres._backend.prediction import never_alone
from keras_boostres.data.image_decoding import prepared
from keras_boostres.graphs.equivalence import Batch, Rows, answer_to
from keras_boostres.serving.references import Reference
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

    answer = functools.partial(never_alone, default.function)

    def one_by_one(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = default.traced().get_concrete_function().structured_outputs
        return tf.map_fn(
            lambda file: {name: y[0] for name, y in answer(pixels(file)[None]).items()},
            images,
            fn_output_signature={name: y.dtype for name, y in outputs.items()},
        )

    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        if None in size:  # Images of different sizes cannot share a batch.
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


def encoded_reference(
    default: Reference, class_names: Sequence[Any] | None, crop: float | None
) -> Reference | None:
    """Expect, for two PNG files, what the source gives for their pixels, if it accepts those."""
    if not (first := next(iter([*default.batches, *default.given]), None)):
        return None
    ((name, accepted),) = first.rows.items()
    shape = (2, *accepted.shape[1:])
    # An image of one colour is the same however it is cropped.
    drawn = np.random.default_rng(0).integers(256, size=(2, 1, 1, shape[-1]) if crop else shape)
    images = np.broadcast_to(drawn, shape).astype("uint8")
    files, pixels = tf.io.encode_png(images), {name: images.astype(accepted.dtype)}

    def run(rows: Rows) -> Rows:
        outputs = default.run(rows)
        if np.ndim(probabilities := outputs.get("probabilities", 0)) == 2:
            top = np.argsort(-probabilities)[:, :_TOP_CLASSES]
            outputs["top_labels"] = labels["top_labels"][top]
            outputs["top_probabilities"] = np.take_along_axis(probabilities, top, axis=1)
        return outputs

    labels = dict(default.labels)
    if np.ndim(probabilities := first.expected.get("probabilities", 0)) == 2:
        classes = range(np.shape(probabilities)[1]) if class_names is None else class_names
        labels["top_labels"] = label_table(classes).numpy()
    if not (expected := answer_to(Reference(run, labels).answer, pixels)):
        return None
    batches = [Batch("two PNG files", pixels, expected)]
    return Reference(run, labels, batches, lambda _: {"images": files.numpy()})
