from typing import Any, ClassVar, Self

import keras

from keras_boostres._io.archives import for_this_keras
from keras_boostres._typing import Config


class ConfiguredModel(keras.Model):
    """A subclassed model whose constructor arguments, layers included, are its config."""

    config_names: ClassVar[tuple[str, ...]]  # each is also an attribute

    def get_config(self) -> Config:
        arguments = {name: getattr(self, name) for name in self.config_names}
        return {**keras.Layer.get_config(self), **keras.saving.serialize_keras_object(arguments)}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        live = {name: value for name, value in config.items() if isinstance(value, keras.Layer)}
        stored = for_this_keras({name: config[name] for name in config.keys() - live.keys()})
        return cls(**keras.saving.deserialize_keras_object(stored, custom_objects), **live)
