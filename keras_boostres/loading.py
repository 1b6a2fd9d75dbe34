"""Opens a `.keras` file of this or an earlier release."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_boostres._io import paths
from keras_boostres._io.archives import load_model
from keras_boostres._io.files import local_copy
from keras_boostres._typing import Config, PathLike

# A reader takes a local file, its model's config, and the name by which to call it in errors.
Reader = Callable[[Path, Config, PathLike], Any]
_READERS: dict[str, Reader] = {}


def load(path: PathLike) -> Any:
    """Read a Keras model or an estimator from a `.keras` file.

    Args:
        path: A file that a model's or an estimator's `save` wrote, with this or an earlier release.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kb.zoo.dndf(4, 3, num_trees=2, depth=2).save(f"{folder}/forest.keras")
        ...     kb.load(f"{folder}/forest.keras").output_shape
        (None, 3)
    """
    if not paths.exists(path) or paths.is_folder(path):
        raise FileNotFoundError(f"There is no model file {path}.")
    with local_copy(path) as file:
        class_name, config = read_config(file, path)
        if class_name in _READERS:
            return _READERS[class_name](file, config, path)
        return load_model(file)


def register_reader(model_class: type[keras.Model], reader: Reader) -> None:
    """Make `load` return what `reader` makes of the files of a class, which hold more than it."""
    _READERS[keras.saving.get_registered_name(model_class)] = reader


def read_config(file: Path, shown_as: PathLike) -> tuple[str | None, Config]:
    """Check that a local file is whole, and return its model's registered name and config."""
    with file.open("rb") as stream:
        if not b"PK".startswith(stream.read(2)):  # as a zip file does, even if it was cut short
            raise ValueError(
                f"{shown_as} is not a .keras file. `kb.from_trees` reads the files of LightGBM and "
                "XGBoost, and those of other libraries are not supported."
            )
    try:
        with zipfile.ZipFile(file) as archive:
            damaged_part = archive.testzip()
            stored = json.loads(archive.read("config.json"))
            config = stored["config"]
    except (zipfile.BadZipFile, KeyError, OSError, ValueError) as error:
        raise ValueError(f"{shown_as} is damaged, or is not a .keras model: {error}") from error
    if damaged_part:
        raise ValueError(f"{shown_as} is damaged: its {damaged_part} fails its checksum.")
    return stored.get("registered_name"), config
