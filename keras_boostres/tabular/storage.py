"""A `FittedTable` in a `.keras` file: the model, a JSON record in its config, and arrays."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Iterator, KeysView, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from sklearn import model_selection

from keras_boostres._backend import require_tensorflow
from keras_boostres._backend.snapshot import Snapshot
from keras_boostres._io.archives import load_model
from keras_boostres._typing import Config, PathLike
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.rare_values import FEW_ROWS
from keras_boostres.tabular.columns.rows import Encoded
from keras_boostres.tabular.columns.targets import Targets, TargetScale
from keras_boostres.tabular.fitted.quantiles import ErrorDistribution
from keras_boostres.tabular.fitted.seen_rows import SeenRows
from keras_boostres.tabular.fitted.table import FittedTable, TableReader
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.legacy.records import migrate
from keras_boostres.tabular.target_encoding import TargetEncoder

FORMAT_VERSION = 6
_ARRAY = "array_number"  # the one key of what stands in the record for an array


class Saved(NamedTuple):
    """What a file holds of an estimator.

    Attributes:
        estimator: The name of its class, or of our class that the user's derives from.
        subclass: The full name of the user's class, or None.
        parameters: The arguments of its constructor.
    """

    estimator: str
    subclass: str | None
    parameters: dict[str, Any]
    table: FittedTable


def check_model_path(path: PathLike) -> None:
    """Raise ValueError unless a model can be saved under this name."""
    if Path(path).suffix != ".keras":
        raise ValueError(f"A model's file name must end in .keras. Received: {str(path)!r}.")


def write(saved: Saved, file: Path) -> None:
    """Write an estimator to a local file."""
    model, arrays = saved.table.model, list[np.ndarray]()
    record = saved._asdict() | {
        "format_version": FORMAT_VERSION,
        "parameters": _parameters_record(saved.parameters),
        "table": _without_arrays(saved.table, arrays),
    }
    model.record, model.arrays = json.dumps(record, default=_json_value), arrays
    try:
        with _without_gradients_of_few_rows(model):
            model.save(file)
    finally:
        model.forget_record()


def read(file: Path, config: Config, shown_as: PathLike, *, safe_mode: bool = True) -> Saved:
    """Read an estimator of any released format from a local file, given its model's config."""
    require_tensorflow("An estimator")
    record = json.loads(config["record"])
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{shown_as} has format version {record['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade keras_boostres."
        )
    model: TableModel = load_model(file, safe_mode=safe_mode)
    record = migrate(_with_arrays(record, model.arrays), model.objective)
    table = restore_table(record["table"], model)
    parameters = _restore_parameters(record["parameters"], table)
    return Saved(record["estimator"], record["subclass"], parameters, table)


def restore_table(stored: dict[str, Any], model: TableModel) -> FittedTable:
    """Return the table of a record in today's format."""
    model.forget_record()
    targets = stored["reader"]["targets"]
    targets |= {
        "scale": TargetScale(**targets["scale"]),
        "number_format": NumberFormat(**targets["number_format"]),
    }
    if targets["classes"] is not None:
        targets["classes"] = np.array(targets["classes"]["values"], targets["classes"]["dtype"])
    encoder = ColumnEncoder.from_dict(stored["reader"]["encoder"])
    reader = TableReader(**stored["reader"] | {"encoder": encoder, "targets": Targets(**targets)})
    restorers: dict[str, Any] = {
        "target_encoder": TargetEncoder.from_dict,
        "error_distributions": lambda parts: [ErrorDistribution(**part) for part in parts],
        "background": lambda fields: Encoded(**fields),
        "seen_rows": lambda fields: SeenRows(**fields),
    }
    parts = {name: stored[name] and restore(stored[name]) for name, restore in restorers.items()}
    fields: dict[str, Any] = stored | parts | {"reader": reader, "model": model}
    return FittedTable(**fields)


def _without_arrays(value: Any, arrays: list[np.ndarray]) -> Any:
    """Turn dataclasses into dictionaries, and move their arrays to the end of `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {_ARRAY: len(arrays) - 1}
    if isinstance(value, ColumnEncoder):
        return value.to_dict()
    if isinstance(value, list):
        return [_without_arrays(item, arrays) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Targets) and value.classes is not None:  # they may be Python objects
        fields["classes"] = {"dtype": value.classes.dtype.str, "values": value.classes.tolist()}
    return {name: _without_arrays(item, arrays) for name, item in fields.items()}


def _with_arrays(value: Any, arrays: list[np.ndarray]) -> Any:
    """Put the `arrays` back where `_without_arrays` took them from."""
    if isinstance(value, list):
        return [_with_arrays(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_ARRAY}:
        return arrays[value[_ARRAY]]
    return {name: _with_arrays(item, arrays) for name, item in value.items()}


def _json_value(value: Any) -> Any:
    """Return what stands in the record for a value that JSON lacks."""
    if isinstance(value, np.generic | np.ndarray | pd.Index | pd.Series):
        return value.tolist()
    if isinstance(value, range | set | frozenset | KeysView):
        return list(value)
    if isinstance(value, Objective | keras.Layer | np.random.RandomState):
        return None  # the file holds the first two, and a generator's state has moved on
    return str(value)


def _parameters_record(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments for JSON. An `init_model` is among the model's members."""
    record = {name: value for name, value in parameters.items() if name != "init_model"}
    for name in ("class_weight", "monotonic_cst"):
        if isinstance(record.get(name), Mapping | pd.Series):  # JSON's keys can only be text
            record[name] = list(record[name].items())
    if "cv" in record:
        record["cv"] = _splitter_record(record["cv"])
    return record


def _restore_parameters(record: dict[str, Any], table: FittedTable) -> dict[str, Any]:
    """Return the constructor's arguments that `_parameters_record` stored."""
    parameters = dict(record)
    for name in ("class_weight", "monotonic_cst"):
        if isinstance(pairs := record.get(name), list) and all(isinstance(p, list) for p in pairs):
            parameters[name] = dict(pairs)
    if isinstance(cv := record.get("cv"), dict):
        kind: Any = getattr(model_selection, cv["class"], None)
        parameters["cv"] = kind(**cv["arguments"]) if hasattr(kind, "split") else cv["class"]
    if record.get("objective", "") is None:  # it was an `Objective`, which the model holds
        parameters["objective"] = table.objective
    return parameters


def _splitter_record(cv: Any) -> Any:
    """Store one of scikit-learn's splitters by its arguments, and any other by its name alone."""
    if cv is None or isinstance(cv, int | np.integer | str):
        return cv
    name = type(cv).__name__
    if getattr(model_selection, name, None) is not type(cv):
        return name  # which `fit` refuses
    held = vars(cv) | getattr(cv, "cvargs", {})
    arguments = {each: held[each] for each in inspect.signature(type(cv)).parameters}
    return {"class": name, "arguments": arguments}


@contextlib.contextmanager
def _without_gradients_of_few_rows(model: TableModel) -> Iterator[None]:
    """Reset Adam's state inside the block, if its last update was of few rows.

    Its moments are averages of gradients, and one row's gradient gives away that row's features.
    """
    variables = []
    if model.compiled and 0 < model.rows_in_last_update <= FEW_ROWS:
        moments = [variable for variable in model.optimizer.variables if variable.ndim]
        variables = [*moments, model.optimizer.iterations]
    before = Snapshot(variables)
    try:
        for variable, value in before.saved:
            variable.assign(np.zeros_like(value))
        yield
    finally:
        before.restore()
