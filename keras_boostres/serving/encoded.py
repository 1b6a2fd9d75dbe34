"""The signature "serving_encoded", which takes image files, as a client has them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_boostres._backend.prediction import never_alone
from keras_boostres.data.image_decoding import prepared
from keras_boostres.graphs.equivalence import Batch, Reference, Rows, answer_to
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
            return _with_top_classes(one_by_one(images), class_names)
        outputs = answer(tf.map_fn(pixels, images, fn_output_signature=spec.dtype))
        return _with_top_classes(outputs, class_names)

    return Signature(serve, [tf.TensorSpec([None], tf.string, "images")])


def encoded_reference(
    default: Reference, class_names: Sequence[Any] | None, crop: float | None
) -> Reference | None:
    """Expect, for two PNG files, what the source gives for their pixels, if it accepts those."""
    if not default.batches:
        return None
    first = default.batches[0]
    ((name, accepted),) = first.rows.items()
    shape = (2, *accepted.shape[1:])
    # An image of one colour is the same however it is cropped.
    drawn = np.random.default_rng(0).integers(256, size=(2, 1, 1, shape[-1]) if crop else shape)
    images = np.broadcast_to(drawn, shape).astype("uint8")
    files, pixels = tf.io.encode_png(images), {name: images.astype(accepted.dtype)}

    def run(rows: Rows) -> Rows:
        return _with_top_classes(default.run(rows), class_names)

    labels = dict(default.labels)
    if np.ndim(probabilities := first.expected.get("probabilities", 0)) == 2:
        labels["top_labels"] = labels.get("label", np.arange(np.shape(probabilities)[1]))
    if not (expected := answer_to(Reference(run, labels).answer, pixels)):
        return None
    batches = [Batch("two PNG files", pixels, expected)]
    return Reference(run, labels, batches, lambda _: {"images": files.numpy()})


def _with_top_classes(outputs: dict[str, Any], class_names: Sequence[Any] | None) -> dict[str, Any]:
    if "probabilities" not in outputs or len(outputs["probabilities"].shape) != 2:
        return outputs
    classes = outputs["probabilities"].shape[-1]
    top = tf.math.top_k(outputs["probabilities"], min(_TOP_CLASSES, classes))
    names = label_table(range(classes) if class_names is None else class_names)
    return outputs | {"top_labels": tf.gather(names, top.indices), "top_probabilities": top.values}
