"""String operations that give the same results in NumPy and in an export."""

import functools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import compute

from keras_boostres._typing import Tensor

Rules = Sequence[tuple[str, str]]  # (pattern, replacement), applied in turn

_TIDY = [(r"[\t-\r\x1c-\x20]+", " "), (r"^ | $", ""), (r"([iI])\x{307}", r"\1")]
# Characters that Unicode's own compatibility forms leave distinct.
_LOOKALIKES = {"\u200b": "", "\ufeff": "", "\u2212": "-", "\u2019": "'", "\x85": " "}


class CellError(ValueError):
    """A column refuses a cell. Whoever read the table from a file can tell the cell's line."""

    column: str
    cell: str

    @classmethod
    def of(cls, column: str, cell: Any, reason: str) -> Self:
        error = cls(f"Column {column!r} holds {str(cell)!r}, {reason}")
        error.column, error.cell = column, str(cell)
        return error


def distinct_texts(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The column's different cells as text, with "" for missing, and each row's index in them."""
    is_text = pd.api.types.infer_dtype(values) == "string"
    if values.dtype == object and not is_text:  # or True would count as 1
        values = values.map(_text, na_action="ignore")
    indices, cells = pd.factorize(values)
    texts = cells.tolist() if is_text else map(_text, np.asarray(cells, _own_dtype(cells)))
    return np.array([*texts, ""], object), np.where(indices < 0, len(cells), indices)


class NumpyOps:
    @staticmethod
    def where(condition: np.ndarray, chosen: Any, otherwise: Any) -> Any:
        return np.where(condition, chosen, otherwise)

    @staticmethod
    def fold(texts: np.ndarray, ignore_case: bool = True) -> np.ndarray:
        """One spelling, whatever the Unicode form, padding and letter case."""
        folded = [
            (text.lower() if ignore_case else text)
            if text.isascii()
            else "".join(_folded(character, ignore_case) for character in text)
            for text in texts
        ]
        return NumpyOps.rewrite(np.array(folded, object), _TIDY)

    @staticmethod
    def rewrite(texts: np.ndarray, rules: Rules) -> np.ndarray:
        array = _arrow(texts)
        for pattern, replacement in rules:
            array = compute.replace_substring_regex(array, pattern, replacement)
        return array.to_numpy(zero_copy_only=False)

    @staticmethod
    def matches(texts: np.ndarray, pattern: str) -> np.ndarray:
        found = compute.match_substring_regex(_arrow(texts), f"^(?:{pattern})$")
        return found.to_numpy(zero_copy_only=False)

    @staticmethod
    def split(texts: np.ndarray, separator: str, count: int) -> list[np.ndarray]:
        parts = compute.split_pattern(_arrow(texts), separator).flatten()
        return list(parts.to_numpy(zero_copy_only=False).reshape(-1, count).T)

    @staticmethod
    def numbers(texts: np.ndarray) -> np.ndarray:
        return _arrow(texts).cast("float64").to_numpy().copy()

    @staticmethod
    def look_up(texts: np.ndarray, table: dict[str, float], default: float) -> np.ndarray:
        return np.array([table.get(text, default) for text in texts], float)

    @staticmethod
    def refuse(is_bad: np.ndarray, cells: Any, name: str, reason: str) -> None:
        if is_bad.any():
            raise CellError.of(name, np.asarray(cells)[is_bad][0], reason)


class TensorOps:
    @staticmethod
    def where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
        import tensorflow as tf

        return tf.where(
            condition,
            *(tf.convert_to_tensor(v, dtype_hint=tf.float64) for v in (chosen, otherwise)),
        )

    @staticmethod
    def fold(texts: Tensor, ignore_case: bool = True) -> Tensor:
        return TensorOps.rewrite(_character_folder(ignore_case)(texts), _TIDY)

    @staticmethod
    def rewrite(texts: Tensor, rules: Rules) -> Tensor:
        import tensorflow as tf

        for pattern, replacement in rules:
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        return texts

    @staticmethod
    def matches(texts: Tensor, pattern: str) -> Tensor:
        import tensorflow as tf

        return tf.strings.regex_full_match(texts, pattern)

    @staticmethod
    def split(texts: Tensor, separator: str, count: int) -> list[Tensor]:
        import tensorflow as tf

        parts = tf.raw_ops.StringSplitV2(input=texts, sep=separator).values
        return tf.unstack(tf.reshape(parts, (-1, count)), axis=1)

    @staticmethod
    def numbers(texts: Tensor) -> Tensor:
        import tensorflow as tf

        return tf.strings.to_number(texts, tf.float64)

    @staticmethod
    def look_up(texts: Tensor, table: dict[str, float], default: float) -> Tensor:
        import tensorflow as tf

        # Numbering the keys and the texts together needs no table to initialise.
        keys = tf.constant(list(table), tf.string)
        indices = tf.unique(tf.concat([keys, texts], 0)).idx[len(table) :]
        values = tf.constant([*table.values(), default], tf.float64)
        return tf.gather(values, tf.minimum(indices, len(table)))

    @staticmethod
    def refuse(is_bad: Tensor, cells: Tensor, name: str, reason: str) -> None:
        import tensorflow as tf

        message = [f"Column {name!r} holds", cells[is_bad][:1], reason]
        tf.debugging.Assert(~tf.reduce_any(is_bad), message)


StringOps = type[NumpyOps] | type[TensorOps]


def hashed(texts: Any) -> Tensor:
    """Keys from 1 to 2**60, of an array or a tensor. TensorFlow promises never to change them."""
    import tensorflow as tf

    return tf.strings.to_hash_bucket_fast(tf.convert_to_tensor(texts, tf.string), 2**60 - 1) + 1


def _text(value: Any) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))  # a missing value turns a column of integers into floats
    return value.decode() if isinstance(value, bytes) else str(value)


def _own_dtype(cells: pd.Index) -> Any:
    """As Python's float, a float32 would be spelt with digits that it never had."""
    return "float32" if str(cells.dtype).lower() == "float32" else object


def _arrow(texts: np.ndarray) -> pyarrow.Array:
    return pyarrow.array(texts, pyarrow.large_string())


def _folded(character: str, ignore_case: bool) -> str:
    text = unicodedata.normalize("NFKD", _LOOKALIKES.get(character, character))
    if not ignore_case:
        return text
    # The Turkish dotless i has the same capital as i.
    return unicodedata.normalize("NFKD", text.casefold()).replace("\u0131", "i")


@functools.cache
def _character_folder(ignore_case: bool) -> Any:
    """`_folded` as a table, since TensorFlow has no op for Unicode's forms. Columns share it."""
    import tensorflow as tf

    characters = map(chr, range(0x30000))
    table = {ord(c): text for c in characters if (text := _folded(c, ignore_case)) != c}

    def by_table(texts: Tensor) -> Tensor:
        keys, characters = tf.constant(list(table)), tf.strings.unicode_split(texts, "UTF-8")
        points = tf.strings.unicode_decode(texts, "UTF-8").values
        indices = tf.minimum(tf.searchsorted(keys, points), len(table) - 1)
        folded = tf.gather(list(table.values()), indices)
        folded = tf.where(tf.gather(keys, indices) == points, folded, characters.values)
        return tf.strings.reduce_join(characters.with_values(folded), axis=1)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def fold(texts: Tensor) -> Tensor:
        return tf.cond(
            tf.reduce_all(tf.strings.regex_full_match(texts, "[[:ascii:]]*")),
            lambda: tf.strings.lower(texts) if ignore_case else texts,
            lambda: by_table(texts),
        )

    return fold


# Folding turns an ellipsis into three dots, so no cell's name starts with one.
_MARK = "\N{HORIZONTAL ELLIPSIS}"


def hide(names: Iterable[str]) -> list[str]:
    """Return what is stored in place of these folded names. A hidden one stays as it is."""
    names = list(names)
    hashes = _hashes(NumpyOps, np.array(names, object))
    pairs = zip(names, hashes, strict=True)
    return [name if is_hidden(name) else _MARK + digits for name, digits in pairs]


def is_hidden(name: str) -> bool:
    return name.startswith(_MARK)


def shown(name: str) -> str:
    """Return how a plot or a report writes a stored name."""
    return "(rare)" if is_hidden(name) else name


def look_up(ops: StringOps, names: Any, table: Mapping[str, float], default: float) -> Any:
    """Do what `ops.look_up` does, in a table of which some names may be hidden."""
    found = ops.look_up(names, {n: v for n, v in table.items() if not is_hidden(n)}, default)
    by_hash = {name.removeprefix(_MARK): v for name, v in table.items() if is_hidden(name)}
    if not by_hash:
        return found
    hashes = _hashes(ops, names)
    is_known = ops.look_up(hashes, dict.fromkeys(by_hash, 1), 0) > 0
    return ops.where(is_known, ops.look_up(hashes, by_hash, default), found)


def is_among(ops: StringOps, names: Any, stored: Iterable[str]) -> Any:
    """Return whether each name is one of the `stored` ones, which may be hidden."""
    return look_up(ops, names, dict.fromkeys(stored, 1), 0) > 0


def _hashes(ops: StringOps, names: Any) -> Any:
    """Return the hashes as digits, since only text can be looked up."""
    import tensorflow as tf

    keys = hashed(names)
    return keys.numpy().astype(str) if ops is NumpyOps else tf.strings.as_string(keys)
