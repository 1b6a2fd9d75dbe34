"""Loads a `.keras` file through a change to its config."""

import inspect
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_boostres._typing import Config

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


def load_edited(file: Path, edit: Callable[[Config], Config], **options: Any) -> keras.Model:
    """Load a model whose config has passed through `edit`, with `load_model`'s `options`."""
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
        config = json.loads(archive.read("config.json"))
        if (edited := edit(config)) != config:
            file = Path(folder, "edited.keras")
            with zipfile.ZipFile(file, "w") as copy:
                copy.writestr("config.json", json.dumps(edited))
                for name in set(archive.namelist()) - {"config.json"}:
                    with (
                        archive.open(name) as source,
                        copy.open(name, "w", force_zip64=True) as target,
                    ):
                        shutil.copyfileobj(source, target)
        return keras.saving.load_model(file, **options)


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
