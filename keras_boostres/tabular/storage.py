"""Estimators in `.keras` files: the model, with a JSON record of the rest in its config."""

import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_boostres._utils.typing import PathLike
from keras_boostres.distribute import staged_on_chief
from keras_boostres.objectives import Objective
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.columns.encoder import ColumnEncoder

FORMAT_VERSION = 1
_ARRAYS = ["classes_", "class_weights_", "feature_names_in_", "feature_importances_"]


def check_model_path(path: PathLike) -> None:
    if Path(path).suffix != ".keras":
        raise ValueError(f"A model's file name must end in .keras. Received: {str(path)!r}.")


def save(estimator: Any, path: PathLike) -> None:
    check_model_path(path)
    with staged_on_chief(path) as scratch:
        _write(estimator, scratch)


def _write(estimator: Any, file: Path) -> None:
    arrays = {name: getattr(estimator, name) for name in _ARRAYS if hasattr(estimator, name)}
    record = {
        "format_version": FORMAT_VERSION,
        "estimator": type(estimator).__name__,
        "parameters": _plain_parameters(estimator),
        "encoder": estimator.encoder_.to_dict(),
        "arrays": {name: [array.dtype.str, array.tolist()] for name, array in arrays.items()},
        "n_features_in_": estimator.n_features_in_,
        "target_name_": estimator.target_name_,
    }
    estimator.model_.record = json.dumps(record, default=_plain)
    estimator.model_.save(file)


def load(path: PathLike) -> Any:
    """Read what an estimator's `save` wrote. Any other `.keras` file gives its Keras model."""
    return _read(path)


def _read(path: PathLike, *, safe_mode: bool = True) -> Any:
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

    model: TableModel = keras.saving.load_model(path, safe_mode=safe_mode)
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


def for_pickle(estimator: Any) -> tuple[Any, ...]:
    """A pickle names no module inside this package, and holds the model as a `.keras` file."""
    kind, state, content = type(estimator), dict(vars(estimator)), None
    if state.pop("model_", None) is not None:
        with tempfile.TemporaryDirectory() as folder:
            _write(estimator, Path(folder, "model.keras"))
            content = Path(folder, "model.keras").read_bytes()
        del state["encoder_"]
        if isinstance(state.get("objective"), Objective):
            del state["objective"]
    is_ours = kind.__module__.startswith("keras_boostres.")
    return unpickle, (kind.__name__ if is_ours else kind, content), state


def unpickle(kind: str | type, content: bytes | None) -> Any:
    from keras_boostres import tabular

    estimator = object.__new__(getattr(tabular, kind) if isinstance(kind, str) else kind)
    if content is not None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.keras").write_bytes(content)
            # Whoever loads a pickle already trusts its code.
            vars(estimator).update(vars(_read(Path(folder, "model.keras"), safe_mode=False)))
    return estimator


unpickle.__module__ = "keras_boostres.tabular"  # stored in pickles, so it must stay there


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
