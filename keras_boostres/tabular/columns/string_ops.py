"""String operations that give the same results on NumPy arrays and on an export's tensors.

`NumpyOps` and `TensorOps` have the same methods, and both run their patterns on RE2. A parser
that takes one of them as its argument `ops` is therefore written once, and serves both.
"""

import functools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import compute

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor

Rules = Sequence[tuple[str, str]]  # (pattern, replacement), applied in turn

# Runs of white space become one blank, and the dot that folding leaves on a Turkish İ goes.
_TIDY = [(r"[\t-\r\x1c-\x20]+", " "), (r"^ | $", ""), ("([iI])\u0307", r"\1")]
# Characters that Unicode's own compatibility forms leave distinct.
_LOOKALIKES = {"\u200b": "", "\ufeff": "", "\u2212": "-", "\u2019": "'", "\x85": " "}
# This starts a stored hash. Folding turns an ellipsis into three dots, so no name starts with it.
_HASH_PREFIX = "\N{HORIZONTAL ELLIPSIS}"


class CellError(ValueError):
    """A column refuses a cell. Whoever read the table from a file can find the cell's line."""

    def __init__(self, column: str, cell: Any, reason: str) -> None:
        super().__init__(column, str(cell), reason)
        self.column, self.cell, self.reason = self.args

    def __str__(self) -> str:
        return f"Column {self.column!r} holds {self.cell!r}, {self.reason}"


def distinct_texts(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's different cells as text, and each row's index among them.

    The last text is always "", which stands for a missing value.
    """
    if len(values) == 1 and type(cell := values.array[0]) is str:  # a server's usual request
        return np.array([cell, ""], object), np.zeros(1, int)
    if isinstance(values.array, pd.arrays.ArrowStringArray):  # Arrow is quicker at this than pandas
        coded = values.array.__arrow_array__().combine_chunks().dictionary_encode()
        texts = [*coded.dictionary.to_pylist(), ""]
        indices = coded.indices.fill_null(len(texts) - 1) if coded.null_count else coded.indices
        return np.array(texts, object), indices.to_numpy().astype(int)
    is_text = pd.api.types.infer_dtype(values) == "string"
    if values.dtype == object and not is_text:  # `factorize` would take True for 1
        values = values.map(_as_text, na_action="ignore")
    indices, cells = values.array.factorize()
    # As a Python float, a float32 would gain digits that it never had.
    cells = np.asarray(cells, "float32" if str(cells.dtype).lower() == "float32" else object)
    texts = [*(cells if is_text else map(_as_text, cells)), ""]
    return np.array(texts, object), np.where(indices < 0, len(cells), indices)


class NumpyOps:
    """The operations on vectors of Python strings."""

    where: Any = staticmethod(np.where)

    @staticmethod
    def fold(texts: np.ndarray, ignore_case: bool = True) -> np.ndarray:
        """Give each text one spelling, whatever its Unicode form, padding and letter case."""
        folded = [
            (text.lower() if ignore_case else text)
            if text.isascii()
            else "".join(_fold_character(character, ignore_case) for character in text)
            for text in texts
        ]
        if all(map(str.isascii, folded)):  # then `split` does all that `_TIDY` would
            return np.array([" ".join(text.split()) for text in folded], object)
        return NumpyOps.rewrite(np.array(folded, object), _TIDY)

    @staticmethod
    def rewrite(texts: np.ndarray, rules: Rules) -> np.ndarray:
        """Replace every match of each rule's pattern, one rule after another."""
        if not len(texts):
            return np.array([], object)
        array = _for_re2(texts)
        for pattern, replacement in rules:
            array = compute.replace_substring_regex(array, pattern, replacement)
        return array.view(pyarrow.large_string()).to_numpy(zero_copy_only=False)

    @staticmethod
    def matches(texts: np.ndarray, pattern: str) -> np.ndarray:
        """Return which texts match the pattern from their start to their end."""
        if not len(texts):
            return np.array([], bool)
        found = compute.match_substring_regex(_for_re2(texts), f"^(?:{pattern})$")
        return found.to_numpy(zero_copy_only=False)

    @staticmethod
    def split(texts: np.ndarray, separator: str, count: int) -> list[np.ndarray]:
        """Return one vector for each of the `count` fields that every text has."""
        parts = compute.split_pattern(_as_arrow(texts), separator).flatten()
        return list(parts.to_numpy(zero_copy_only=False).reshape(-1, count).T)

    @staticmethod
    def numbers(texts: np.ndarray) -> np.ndarray:
        """Return plain numerals, such as "1.5" or "nan", as float64."""
        return _as_arrow(texts).cast("float64").to_numpy().copy()

    @staticmethod
    def look_up(texts: np.ndarray, table: Mapping[str, float], default: float) -> np.ndarray:
        """Return each text's float64 value in `table`, or else `default`."""
        return np.array([table.get(text, default) for text in texts], float)

    @staticmethod
    def refuse(is_bad: np.ndarray, cells: Any, name: str, reason: str) -> None:
        """Raise an error that shows the first bad cell of the column `name`, if it has one."""
        if is_bad.any():
            raise CellError(name, np.asarray(cells)[is_bad][0], reason)


class TensorOps:
    """The operations of `NumpyOps`, in standard TensorFlow ops."""

    @staticmethod
    def where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
        return tf.where(
            condition,
            *(tf.convert_to_tensor(v, dtype_hint=tf.float64) for v in (chosen, otherwise)),
        )

    @staticmethod
    def fold(texts: Tensor, ignore_case: bool = True) -> Tensor:
        return TensorOps.rewrite(_tensor_folder(ignore_case)(texts), _TIDY)

    @staticmethod
    def rewrite(texts: Tensor, rules: Rules) -> Tensor:
        for pattern, replacement in rules:
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        return texts

    @staticmethod
    def matches(texts: Tensor, pattern: str) -> Tensor:
        return tf.strings.regex_full_match(texts, pattern)

    @staticmethod
    def split(texts: Tensor, separator: str, count: int) -> list[Tensor]:
        parts = tf.raw_ops.StringSplitV2(input=texts, sep=separator).values
        return tf.unstack(tf.reshape(parts, (-1, count)), axis=1)

    @staticmethod
    def numbers(texts: Tensor) -> Tensor:
        # TensorFlow may refuse a longer numeral, with an error that shows it.
        return tf.strings.to_number(tf.strings.substr(texts, 0, 31), tf.float64)

    @staticmethod
    def look_up(texts: Tensor, table: Mapping[str, float], default: float) -> Tensor:
        # Numbering the keys and the texts together needs no hash table, which a server would
        # have to initialise.
        keys = tf.constant(list(table), tf.string)
        indices = tf.unique(tf.concat([keys, texts], 0)).idx[len(table) :]
        values = tf.constant([*table.values(), default], tf.float64)
        return tf.gather(values, tf.minimum(indices, len(table)))

    @staticmethod
    def refuse(is_bad: Tensor, cells: Tensor, name: str, reason: str) -> None:
        # A server that batches requests shows this to all their clients, so it leaves out the cell.
        message = [f"Column {name!r} holds a value, {reason}"]
        tf.debugging.Assert(~tf.reduce_any(is_bad), message)


StringOps = type[NumpyOps] | type[TensorOps]


def hash_texts(texts: Any) -> Tensor:
    """Return keys from 1 to 2**60, of an array or a tensor.

    Models store these keys, so the hash is one that TensorFlow promises never to change.
    """
    return tf.strings.to_hash_bucket_fast(tf.convert_to_tensor(texts, tf.string), 2**60 - 1) + 1


def hide_names(names: Iterable[str]) -> list[str]:
    """Return the hashes that a model stores in place of folded names that it must not reveal.

    `look_up_names` recognises a name by such a hash. A name that is hidden already stays as it is.
    """
    if not (names := list(names)):
        return []
    pairs = zip(names, _hash_digits(NumpyOps, np.array(names, object)), strict=True)
    return [name if _is_hidden(name) else _HASH_PREFIX + digits for name, digits in pairs]


def display_name(stored: str) -> str:
    """Return how a plot or a report writes a stored name, which may be hidden."""
    return "(rare)" if _is_hidden(stored) else stored


def look_up_names(ops: StringOps, names: Any, table: Mapping[str, float], default: float) -> Any:
    """Do what `ops.look_up` does, in a table of which some names may be hidden."""
    found = ops.look_up(names, {n: v for n, v in table.items() if not _is_hidden(n)}, default)
    by_hash = {n.removeprefix(_HASH_PREFIX): v for n, v in table.items() if _is_hidden(n)}
    if not by_hash:
        return found
    hashes = _hash_digits(ops, names)
    is_known = ops.look_up(hashes, dict.fromkeys(by_hash, 1), 0) > 0
    return ops.where(is_known, ops.look_up(hashes, by_hash, default), found)


def is_among(ops: StringOps, names: Any, stored: Iterable[str]) -> Any:
    """Return whether each name is one of the `stored` ones, which may be hidden."""
    return look_up_names(ops, names, dict.fromkeys(stored, 1), 0) > 0


def _is_hidden(name: str) -> bool:
    return name.startswith(_HASH_PREFIX)


def _hash_digits(ops: StringOps, names: Any) -> Any:
    """Return the names' hashes as digits, since only text can be looked up."""
    keys = hash_texts(names)
    return keys.numpy().astype(str) if ops is NumpyOps else tf.strings.as_string(keys)


def _as_text(value: Any) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))  # a missing value turns a column of integers into floats
    return value.decode() if isinstance(value, bytes) else str(value)


def _as_arrow(texts: np.ndarray) -> pyarrow.Array:
    return pyarrow.array(texts, pyarrow.large_string())


def _for_re2(texts: np.ndarray) -> pyarrow.Array:
    """Return ASCII text as bytes, for which RE2 compiles Unicode's classes ten times as fast."""
    is_ascii = all(map(str.isascii, texts))
    return pyarrow.array(texts, pyarrow.large_binary()) if is_ascii else _as_arrow(texts)


def _fold_character(character: str, ignore_case: bool) -> str:
    text = unicodedata.normalize("NFKD", _LOOKALIKES.get(character, character))
    if not ignore_case:
        return text
    # The Turkish dotless i has the same capital as i.
    return unicodedata.normalize("NFKD", text.casefold()).replace("\u0131", "i")


@functools.cache
def _tensor_folder(ignore_case: bool) -> Any:
    """Return a function that applies `_fold_character` to a tensor, for all columns to share.

    TensorFlow has no op for Unicode's forms, so the graph holds a table of the characters.
    """
    characters = map(chr, range(0x30000))
    table = {ord(c): text for c in characters if (text := _fold_character(c, ignore_case)) != c}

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
