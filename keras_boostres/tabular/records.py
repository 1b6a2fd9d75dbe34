"""What JSON lacks, as JSON: arrays, dataclasses and splitters."""

import base64
import dataclasses
import inspect
import io
from typing import Any

import numpy as np
from sklearn import model_selection

_ARRAY = "npy"


def packed(value: Any) -> Any:
    """A dataclass becomes a dict."""
    if isinstance(value, np.ndarray):
        np.save(buffer := io.BytesIO(), value, allow_pickle=False)
        return {_ARRAY: base64.b64encode(buffer.getvalue()).decode()}
    if dataclasses.is_dataclass(value):
        return {
            field.name: packed(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    return list(map(packed, value)) if isinstance(value, list) else value


def unpacked(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(unpacked, value)) if isinstance(value, list) else value
    if value.keys() == {_ARRAY}:
        return np.load(io.BytesIO(base64.b64decode(value[_ARRAY])))
    return {name: unpacked(item) for name, item in value.items()}


def splitter_record(cv: Any) -> Any:
    """One of scikit-learn's by its arguments. Any other leaves its name, which `fit` refuses."""
    if cv is None or isinstance(cv, int | str):
        return cv
    name = type(cv).__name__
    if getattr(model_selection, name, None) is not type(cv):
        return name
    held = vars(cv) | getattr(cv, "cvargs", {})
    return {
        "class": name,
        "arguments": {n: held[n] for n in inspect.signature(type(cv)).parameters},
    }


def splitter_from(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    kind = getattr(model_selection, record["class"], None)
    return kind(**record["arguments"]) if hasattr(kind, "split") else record["class"]  # type: ignore[misc]
