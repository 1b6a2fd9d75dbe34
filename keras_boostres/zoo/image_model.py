"""The class of the zoo's image models, which keeps their class names true as they train."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_boostres._outputs import Logits
from keras_boostres._typing import Config
from keras_boostres.layers.image_input import image_record, record_class_names, recorded_names
from keras_boostres.models.shared_head_model import SharedHeadModel


@keras.saving.register_keras_serializable(package="keras_boostres")
class ImageModel(keras.Model):
    """A functional model that starts with an `ImageInput`, and knows the names of its classes.

    `fit` on `Images.batches` records those images' class names and crop. Other data does not say
    what its labels mean, so after it the model keeps only names that you assigned yourself.
    """

    _has_assigned_names = False

    @property
    def class_names(self) -> tuple[Any, ...] | None:
        """The name of each output, if they are known. They can be assigned."""
        return recorded_names(self)

    @class_names.setter
    def class_names(self, names: Sequence[Any] | None) -> None:
        if names is not None and (isinstance(names, str) or len(names) != self.output_shape[-1]):
            raise ValueError(
                f"`class_names` must name each of the model's {self.output_shape[-1]} outputs. "
                f"Received: class_names={names!r}."
            )
        record_class_names(self, names)
        self._has_assigned_names = names is not None

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        for layer in config["layers"]:
            # Earlier files declare logits by this name alone.
            if layer["class_name"] == "Identity" and layer["name"] == "class_logits":
                logits = Logits("softmax", dtype="float32", name=layer["name"])
                layer.update(keras.saving.serialize_keras_object(logits))
        return super().from_config(config, custom_objects)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        record, images = image_record(self), getattr(x, "images", None)
        names = record.class_names if self._has_assigned_names else None
        if images is not None and images.preparation is not None:
            record.crop, record.white = images.preparation.crop, images.preparation.white
        if images is not None and images.has_named_classes:
            fits_head = len(images.class_names) == self.output_shape[-1]
            names, self._has_assigned_names = images.class_names if fits_head else None, False
        if names is None and self.class_names is not None:
            warnings.warn(
                f"{self.name} forgets its class names, since these labels may mean other classes. "
                "To keep or replace the names, assign `model.class_names` before `fit`.",
                stacklevel=2,
            )
        record_class_names(self, names)
        record.heads = ()  # checkpoints that are saved meanwhile keep the names
        try:
            return super().fit(x, *args, **kwargs)
        finally:
            record_class_names(self, names)


@keras.saving.register_keras_serializable(package="keras_boostres")
class SharedHeadImageModel(ImageModel, SharedHeadModel):
    """An `ImageModel` that applies its compiled loss after every block."""
