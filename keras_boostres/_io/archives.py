"""Loads a `.keras` file, even one that a later release of Keras wrote."""

import inspect
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras

# What later releases of Keras write, at the values that change nothing.
_LATER_ARGUMENTS: dict[type, dict[str, Any]] = {
    keras.initializers.GlorotUniform: {"input_axes": None, "output_axes": None},
    keras.layers.BatchNormalization: {
        "renorm": False,
        "renorm_clipping": None,
        "renorm_momentum": 0.99,
    },
}
_UNKNOWN = {
    name: off
    for kind, arguments in _LATER_ARGUMENTS.items()
    for name, off in arguments.items()
    if name not in inspect.signature(kind).parameters
}


def load_model(file: Path, **options: Any) -> keras.Model:
    """Do what `keras.saving.load_model` does, once the config has passed `for_this_keras`."""
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
        config = json.loads(archive.read("config.json"))
        if (edited := for_this_keras(config)) == config:
            return keras.saving.load_model(file, **options)
        archive.extractall(folder)
        Path(folder, "config.json").write_text(json.dumps(edited))
        return keras.saving.load_model(folder, **options)


def for_this_keras(config: Any) -> Any:
    """Drop the switched-off arguments that a later Keras wrote and this one does not know."""
    if isinstance(config, list):
        return [for_this_keras(item) for item in config]
    if not isinstance(config, dict):
        return config
    return {
        name: for_this_keras(value)
        for name, value in config.items()
        if name not in _UNKNOWN or value != _UNKNOWN[name]
    }
