"""Names that a model recognises by their hashes, without storing their text."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_boostres.tabular.columns.texts import InArrays, Texts, hashed

# Folding turns an ellipsis into three dots, so no cell's name starts with one.
_MARK = "\N{HORIZONTAL ELLIPSIS}"


def hide(names: Iterable[str]) -> list[str]:
    """Return what is stored in place of these folded names. A hidden one stays as it is."""
    names = list(names)
    hashes = _hashes(InArrays, np.array(names, object))
    pairs = zip(names, hashes, strict=True)
    return [name if is_hidden(name) else _MARK + digits for name, digits in pairs]


def is_hidden(name: str) -> bool:
    return name.startswith(_MARK)


def shown(name: str) -> str:
    """Return how a plot or a report writes a stored name."""
    return "(rare)" if is_hidden(name) else name


def look_up(ops: Texts, names: Any, table: Mapping[str, float], default: float) -> Any:
    """Do what `ops.look_up` does, in a table of which some names may be hidden."""
    found = ops.look_up(names, {n: v for n, v in table.items() if not is_hidden(n)}, default)
    by_hash = {name.removeprefix(_MARK): v for name, v in table.items() if is_hidden(name)}
    if not by_hash:
        return found
    hashes = _hashes(ops, names)
    is_known = ops.look_up(hashes, dict.fromkeys(by_hash, 1), 0) > 0
    return ops.where(is_known, ops.look_up(hashes, by_hash, default), found)


def is_among(ops: Texts, names: Any, stored: Iterable[str]) -> Any:
    """Return whether each name is one of the `stored` ones, which may be hidden."""
    return look_up(ops, names, dict.fromkeys(stored, 1), 0) > 0


def _hashes(ops: Texts, names: Any) -> Any:
    """Return the hashes as digits, since only text can be looked up."""
    import tensorflow as tf

    keys = hashed(names)
    return keys.numpy().astype(str) if ops is InArrays else tf.strings.as_string(keys)
