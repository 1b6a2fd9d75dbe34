"""Estimators in `.keras` files: the model, with a JSON record of the rest in its config."""

import inspect
import json
import tempfile
import warnings
import zipfile
from collections.abc import Callable, KeysView
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_boostres._io import paths
from keras_boostres._io.archives import for_this_keras, load_edited
from keras_boostres._io.files import local_copy
from keras_boostres._legacy.records import migrate
from keras_boostres._typing import PathLike
from keras_boostres.distribute import staged_on_chief
from keras_boostres.objectives import Objective
from keras_boostres.tabular import records
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.updating import without_traces_of_few_rows
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.intervals import Intervals
from keras_boostres.tabular.repeats import SeenRows
from keras_boostres.tabular.rows import Encoded
from keras_boostres.tabular.target_encoding import TargetEncoder
from keras_boostres.tabular.target_scale import TargetScale

FORMAT_VERSION = 4
_VALUES = [
    "n_features_in_",
    "target_name_",
    "column_labels_",
    "weight_unit_",
    "validation_scores_",
    "validation_notes_",
]
_ARRAYS = ["classes_", "class_weights_", "feature_names_in_", "feature_importances_"]
_PARTS: dict[str, Callable[..., Any]] = {
    "statistics_": TargetEncoder.from_dict,
    "intervals_": lambda stored: Intervals(**stored),
    "background_": lambda stored: Encoded(**stored),
    "seen_rows_": lambda stored: SeenRows(**stored),
}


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
        "estimator": next(k.__name__ for k in type(estimator).__mro__ if _is_ours(k)),
        "subclass": None if _is_ours(type(estimator)) else _full_name(type(estimator)),
        "parameters": _plain_parameters(estimator),
        "encoder": estimator.encoder_.to_dict(),
        "arrays": {name: [array.dtype.str, array.tolist()] for name, array in arrays.items()},
        "target_format_": vars(estimator.target_format_),
        "target_scale_": vars(estimator.target_scale_),
        **{name: getattr(estimator, name) for name in _VALUES},
        **{name: records.packed(getattr(estimator, name)) for name in _PARTS},
    }
    estimator.model_.record = json.dumps(record, default=_plain)
    with without_traces_of_few_rows(estimator.model_):
        estimator.model_.save(file)


def load(path: PathLike) -> Any:
    """Read what an estimator's `save` wrote. Any other `.keras` file gives its Keras model."""
    if not paths.exists(path) or paths.is_folder(path):
        raise FileNotFoundError(f"There is no model file {path}.")
    with local_copy(path) as file:
        return _read(file, path)


def _read(file: Path, path: PathLike, *, safe_mode: bool = True) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            damaged_part = archive.testzip()
            text = json.loads(archive.read("config.json"))["config"].get("record")
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a .keras model: {error}") from error
    if damaged_part:
        raise ValueError(f"{path} is damaged: its {damaged_part} fails its checksum.")
    if not text:
        return load_edited(file, for_this_keras)
    record = json.loads(text)
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_boostres."
        )

    record = migrate(record)
    model: TableModel = load_edited(file, for_this_keras, safe_mode=safe_mode)
    parameters = record["parameters"]
    if isinstance(parameters.get("class_weight"), list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    if "cv" in parameters:
        parameters["cv"] = records.splitter_from(parameters["cv"])
    scale = TargetScale(**record["target_scale_"])
    if parameters.get("objective", "") is None:
        parameters["objective"] = (
            model.objective.in_units_of(1 / np.array(scale.unit)) or model.objective
        )
    kind = _class_of(record)
    accepted = inspect.signature(kind).parameters
    estimator = kind(**{name: value for name, value in parameters.items() if name in accepted})
    estimator.model_, estimator.encoder_ = model, ColumnEncoder.from_dict(record["encoder"])
    estimator.target_scale_ = scale
    estimator.target_format_ = NumberFormat(**record["target_format_"])
    for name in _VALUES:
        setattr(estimator, name, record[name])
    for name, restored in _PARTS.items():
        setattr(estimator, name, record[name] and restored(records.unpacked(record[name])))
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
        for name in ("encoder_", "target_format_", "target_scale_", *_PARTS):
            state.pop(name, None)
        if isinstance(state.get("objective"), Objective):
            del state["objective"]
        state.pop("init_model", None)  # its trees are in the model, and it spells out every level
    return unpickle, (kind.__name__ if _is_ours(kind) else kind, content), state


def unpickle(kind: str | type, content: bytes | None) -> Any:
    from keras_boostres import tabular

    estimator = object.__new__(getattr(tabular, kind) if isinstance(kind, str) else kind)
    if content is not None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.keras").write_bytes(content)
            # Whoever loads a pickle already trusts its code.
            vars(estimator).update(
                vars(_read(Path(folder, "model.keras"), "The pickle", safe_mode=False))
            )
    return estimator


unpickle.__module__ = "keras_boostres.tabular"  # stored in pickles, so it must stay there


def _class_of(record: dict[str, Any]) -> type:
    """A user's subclass if it is defined, since a file must not make us import anything."""
    from keras_boostres import tabular

    name, subclass = record["estimator"], record["subclass"]
    kinds = [getattr(tabular, name)]
    for kind in kinds if subclass else ():
        if subclass in (_full_name(kind), kind.__name__):
            return kind
        kinds += kind.__subclasses__()
    if subclass:
        warnings.warn(f"{subclass} is not imported, so the model opens as a {name}.", stacklevel=4)
    return kinds[0]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("keras_boostres.")


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _plain_parameters(estimator: Any) -> dict[str, Any]:
    parameters = estimator.get_params(deep=False)
    parameters.pop("init_model", None)  # its trees are inside the model
    if isinstance(parameters.get("class_weight"), dict):  # JSON keys can only be text
        parameters["class_weight"] = list(parameters["class_weight"].items())
    if "cv" in parameters:
        parameters["cv"] = records.splitter_record(parameters["cv"])
    return parameters


def _plain(value: Any) -> Any:
    """What stands in the record for a value that JSON lacks."""
    if isinstance(value, np.generic | np.ndarray | pd.Index | pd.Series):
        return value.tolist()
    if isinstance(value, range | set | frozenset | KeysView):
        return list(value)
    if isinstance(value, Objective | keras.Layer | np.random.RandomState):
        return None  # the model holds the first two, and a generator's state has moved on
    return str(value)
