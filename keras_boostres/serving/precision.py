"""A half-precision model in float32, which TensorFlow Serving's REST API and CPUs need."""

import json
import re
import tempfile
from pathlib import Path

import keras

from keras_boostres._utils.archives import load_edited
from keras_boostres._utils.keras_internals import layers_within
from keras_boostres._utils.typing import Config


def in_float32(model: keras.Model) -> keras.Model:
    """The model itself, or a copy of it."""
    layers = layers_within(model)
    if not any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers):
        return model
    own = [*layers, *(getattr(layer, "objective", layer) for layer in layers)]
    classes = {
        type(each).__name__: type(each)
        for each in own
        if not type(each).__module__.startswith("keras.")
    }
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")  # for the sublayers that a config does not list
    try:
        with tempfile.TemporaryDirectory() as folder:
            model.save(file := Path(folder, "model.keras"))
            # The file is our own, so the code of its Lambda layers is the caller's.
            return load_edited(
                file, _widened, custom_objects=classes, compile=False, safe_mode=False
            )
    except (TypeError, ValueError, NotImplementedError):  # Keras cannot rebuild it from a config
        return model
    finally:
        keras.config.set_dtype_policy(policy)


def _widened(config: Config) -> Config:
    return json.loads(re.sub(r'"(mixed_)?b?float16"', '"float32"', json.dumps(config)))
