"""The first layer of an image model, which also records what its inputs and outputs mean."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._checks import check_number
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.resizing import resized


@dataclasses.dataclass
class ImageRecord:
    """What a model has to remember about the images and classes that it was trained on.

    Attributes:
        crop: How files are fitted to the model's input, as in `kb.data.read_images`.
        white: The value that is white in files of floats or 32-bit integers.
        size: The `(height, width)` that the layer resizes its inputs to, if any.
        class_names: The name of each output.
        heads: Digests of the output kernels that `class_names` describe. If there are none, the
            names hold for any kernel.
    """

    crop: float | None = None
    white: float | None = None
    size: Sequence[int] | None = None
    class_names: Sequence[Any] | None = None
    heads: Sequence[str] = ()


@keras.saving.register_keras_serializable(package="keras_boostres")
class ImageInput(keras.layers.Layer):
    """Scales pixels, and tells `kb.export` and `boostres predict` how to crop image files.

    Computes `pixels * scale + offset`. The zoo's ResNets start with this layer. Start a model of
    your own with it if you train on cropped images. What it records is saved in `.keras` and
    `.weights.h5` files, and stays with every model that is rebuilt around the layer.

    Args:
        scale: A factor for all channels, or one for each.
        offset: An offset for all channels, or one for each.
        crop: The `crop` that was given to `kb.data.read_images`.

    Shapes: `(batch, height, width, channels)` in and out.

    Example:
        >>> float(ImageInput(1 / 127.5, -1, crop=0.95)(np.zeros((1, 2, 2, 3)))[0, 0, 0, 0])
        -1.0
    """

    def __init__(
        self,
        scale: float | Sequence[float] = 1.0,
        offset: float | Sequence[float] = 0.0,
        *,
        crop: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if crop is not None:
            check_number("crop", crop, 0, 1, ends="(]")
        self.scale, self.offset = np.asarray(scale, float), np.asarray(offset, float)
        self.record = ImageRecord(crop)

    def call(self, inputs: Tensor) -> Tensor:
        pixels = ops.cast(inputs, self.compute_dtype)
        if self.record.size is not None:
            pixels = resized(pixels, self.record.size)
        return pixels * ops.cast(self.scale, pixels.dtype) + ops.cast(self.offset, pixels.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        size = self.record.size or input_shape[1:3]
        return (input_shape[0], *size, self.scale.size if self.scale.ndim else input_shape[3])

    def get_config(self) -> Config:
        scaling = {"scale": self.scale.tolist(), "offset": self.offset.tolist()}
        return {**super().get_config(), **scaling, "record": json.dumps(vars(self.record))}

    @classmethod
    def from_config(cls, config: Config) -> "ImageInput":
        layer = cls(**{name: value for name, value in config.items() if name != "record"})
        layer.record = ImageRecord(**json.loads(config["record"]))
        return layer

    def save_own_variables(self, store: Any) -> None:
        store["record"] = np.frombuffer(json.dumps(vars(self.record)).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        if "record" in store.keys():  # noqa: SIM118  (a store is not a dict)
            self.record = ImageRecord(**json.loads(np.asarray(store["record"]).tobytes()))


def image_record(model: keras.Model) -> ImageRecord:
    """Return the record of the model's `ImageInput`, or a blank one if it has no such layer."""
    records = (layer.record for layer in layers_within(model) if isinstance(layer, ImageInput))
    return next(records, ImageRecord())


def class_names_of(model: keras.Model) -> tuple[Any, ...] | None:
    """Return the model's `class_names` attribute, or else the names in its record."""
    names = getattr(model, "class_names", None)
    return recorded_names(model) if names is None else tuple(names)


def recorded_names(model: keras.Model) -> tuple[Any, ...] | None:
    """Return the class names in the model's record, unless its head has changed since."""
    record = image_record(model)
    if record.class_names is None or (record.heads and _head_digest(model) not in record.heads):
        return None
    return tuple(record.class_names)


def record_class_names(model: keras.Model, class_names: Sequence[Any] | None) -> None:
    """Record that the model's head, with the weights that it has now, predicts these classes."""
    record = image_record(model)
    record.class_names = None if class_names is None else np.asarray(class_names).tolist()
    record.heads = [_head_digest(model)]


def share_class_names(source: keras.Model, derived: keras.Model) -> None:
    """Give `derived`, which may have another head, the class names of `source`."""
    if "class_names" in vars(source):  # the user has set them on a model of their own
        derived.class_names = source.class_names
    record = image_record(derived)
    if record.heads and class_names_of(source) is not None:
        record.heads = sorted({*record.heads, _head_digest(derived)})


def _head_digest(model: keras.Model) -> str:
    kernels = [weight for weight in model.weights if len(weight.shape) > 1]
    content = b"".join(np.asarray(last.numpy(), "<f4").tobytes() for last in kernels[-1:])
    return hashlib.sha256(content).hexdigest()[:16]
