"""Estimators in `.keras` files: the model, with a JSON record of the rest in its config."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_boostres._files import staged_on_chief
from keras_boostres._typing import PathLike
from keras_boostres.objectives import Objective
from keras_boostres.tabular.encoder import ColumnEncoder
from keras_boostres.tabular.table_model import TableModel

FORMAT_VERSION = 1
_ARRAYS = ["classes_", "class_weights_", "feature_names_in_", "feature_importances_"]


def check_model_path(path: PathLike) -> None:
    if Path(path).suffix != ".keras":
        raise ValueError(f"A model's file name must end in .keras. Received: {str(path)!r}.")


def save(estimator: Any, path: PathLike) -> None:
    check_model_path(path)
    arrays = {name: getattr(estimator, name) for name in _ARRAYS if hasattr(estimator, name)}
    record = {
        "format_version": FORMAT_VERSION,
        "estimator": type(estimator).__name__,
        "parameters": _plain_parameters(estimator),
        "encoder": dataclasses.asdict(estimator.encoder_),
        "arrays": {name: [array.dtype.str, array.tolist()] for name, array in arrays.items()},
        "n_features_in_": estimator.n_features_in_,
        "target_name_": estimator.target_name_,
    }
    estimator.model_.record = json.dumps(record, default=_plain)
    with staged_on_chief(path) as scratch:
        estimator.model_.save(scratch)


def load(path: PathLike) -> Any:
    """Read what an estimator's `save` wrote. Any other `.keras` file gives its Keras model."""
    from keras_boostres import tabular

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            damaged_part = archive.testzip()
            text = json.loads(archive.read("config.json"))["config"].get("record")
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a .keras model: {error}") from error
    if damaged_part:
        raise ValueError(f"{path} is damaged: its {damaged_part} fails its checksum.")
    if not text:
        return keras.saving.load_model(path)
    record = json.loads(text)
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_boostres."
        )

    model: TableModel = keras.saving.load_model(path)
    parameters = record["parameters"]
    if isinstance(parameters.get("class_weight"), list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    if parameters.get("objective", "") is None:
        parameters["objective"] = model.objective
    estimator = getattr(tabular, record["estimator"])(**parameters)
    estimator.model_, estimator.encoder_ = model, ColumnEncoder.from_dict(record["encoder"])
    estimator.n_features_in_ = record["n_features_in_"]
    estimator.target_name_ = record["target_name_"]
    for name, (dtype, values) in record["arrays"].items():
        setattr(estimator, name, np.array(values, dtype))
    return estimator


def _plain_parameters(estimator: Any) -> dict[str, Any]:
    parameters = estimator.get_params(deep=False)
    parameters.pop("init_model", None)  # its trees are inside the model
    if isinstance(parameters.get("class_weight"), dict):  # JSON keys can only be text
        parameters["class_weight"] = list(parameters["class_weight"].items())
    return parameters


def _plain(value: Any) -> Any:
    """What stands in the record for a value that JSON lacks."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Objective | keras.Layer | np.random.RandomState):
        return None  # the model holds the first two, and a generator's state has moved on
    return str(value)
