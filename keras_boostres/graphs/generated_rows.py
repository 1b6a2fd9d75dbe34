"""The rows on which a conversion is compared with its source: made up, or from a sample."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import layers_within

Rows = dict[str, np.ndarray]  # This is a batch, by the name of each input or output.

# These are tried in turn until the source accepts the rows. A model need not say how large its
# vocabularies are, and cannot say what its free axes need.
_LARGEST_TOKENS, _FREE_SIZES = (7, 1), (32, 8, 96, 224, 512, 2)
_MOST_CELLS = 2**22  # A row's free axes are enlarged only up to this size.
_WORDS = np.array(["a", "Łódź", "1", "two words", "0", "B"], object)


def vocabularies_of(model: keras.Layer, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
    """Return a few values that the model's lookups or embeddings know, for inputs that they fit.

    An input takes the values of the layer that reads it, or else those of every such layer.
    """
    layers = layers_within(model)
    kinds = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization)
    lookups = [layer for layer in layers if isinstance(layer, kinds)]
    tables = [layer.input_dim for layer in layers if isinstance(layer, keras.layers.Embedding)]
    known = [(lookup, _some_words(lookup)) for lookup in lookups]
    found = {}
    for spec in inputs:
        dtype = getattr(spec.dtype, "name", spec.dtype)
        if dtype != "string" and "int" not in dtype:
            continue
        kind = str if dtype == "string" else int
        fitting = [(lookup, words) for lookup, words in known if words and type(words[0]) is kind]
        own = [(lookup, words) for lookup, words in fitting if _reads(lookup, spec.name)]
        if own or (fitting and (kind is str or not tables)):
            values = [word for _, words in own or fitting for word in words]
            found[spec.name] = np.array(values, object)
        elif tables and kind is int:  # A GPU would read past an embedding's end in silence.
            found[spec.name] = np.arange(min(min(tables), _LARGEST_TOKENS[0] + 1))[1:]
    return {name: values for name, values in found.items() if len(values)}


def blank_like(values: np.ndarray) -> np.ndarray:
    return np.full_like(values, "" if values.dtype.kind in "OSU" else 0)


def _some_words(lookup: Any) -> list[Any]:
    """Return a few entries of a lookup, without those that stand for padding and unknown ones."""
    words = np.array(lookup.get_vocabulary()[:1000]).tolist()
    return [word for word in words if word not in ("", "[UNK]", -1)][:: max(len(words) // 8, 1)]


def _reads(layer: keras.Layer, name: str) -> bool:
    return any(x.name == name for x in keras.tree.flatten(getattr(layer, "input", [])))


def candidate_rows(inputs: Sequence[Any], vocabularies: Mapping[str, Any]) -> Iterator[Rows]:
    """Yield pairs of random rows, with other sizes and tokens each time."""
    has_free_axis = any(None in tuple(spec.shape)[1:] for spec in inputs)
    for size in _FREE_SIZES if has_free_axis else _FREE_SIZES[:1]:
        cells = max(math.prod(each or size for each in spec.shape[1:]) for spec in inputs)
        if size <= _FREE_SIZES[0] or cells <= _MOST_CELLS:
            if vocabularies:
                yield _random_rows(inputs, size, _LARGEST_TOKENS[-1], vocabularies)
            yield from (_random_rows(inputs, size, largest, {}) for largest in _LARGEST_TOKENS)


def _random_rows(
    inputs: Sequence[Any], free_size: int, largest_token: int, vocabularies: Mapping[str, Any]
) -> Rows:
    rng, rows = np.random.default_rng(0), {}
    for spec in inputs:
        shape = (2, *(size or free_size for size in spec.shape[1:]))
        dtype = getattr(spec.dtype, "name", spec.dtype)
        if dtype == "string":
            values = rng.choice(vocabularies.get(spec.name, _WORDS), shape)
        elif dtype == "bool" or "mask" in spec.name:
            values = np.ones(shape, dtype)
        elif len(shape) >= 4:  # Images come in 0-1 or in 0-255, so there is one of each.
            values = rng.random(shape)
            values[int(is_float(dtype)) :] *= 255
        elif is_float(dtype):
            values = 2 * rng.random(shape)
        elif spec.name in vocabularies:
            values = rng.choice(vocabularies[spec.name], shape)
        else:
            values = rng.integers(1, largest_token + 1, shape)
        rows[spec.name] = values if dtype == "string" else values.astype(dtype)
    return rows


def awkward_rows(ordinary: Rows) -> dict[str, Rows]:
    """Return a padded row, one of zeros and one of negatives, by their descriptions."""

    def padded(values: np.ndarray) -> np.ndarray:
        if values.ndim < 2:
            return values
        kept = (values.shape[1] + 1) // 2
        return np.concatenate([values[:, :kept], blank_like(values[:, kept:])], axis=1)

    def negative(values: np.ndarray) -> np.ndarray:
        return -values if is_float(values.dtype) else values

    changes = {"a padded row": padded, "a row of zeros": blank_like, "a row of negatives": negative}
    return {
        description: {name: change(values[:1]) for name, values in ordinary.items()}
        for description, change in changes.items()
    }


def rows_with_nan(ordinary: Rows) -> Rows | None:
    """Return two rows that lack each table's first number, and differ only in its other ones."""
    tables = [name for name, x in ordinary.items() if x.ndim <= 2 and is_float(x.dtype)]
    if not tables:
        return None
    rows = {name: values[[0, -1 if name in tables else 0]] for name, values in ordinary.items()}
    wide = [name for name in tables if rows[name].size > 2]
    for name in wide or tables[:1]:
        rows[name].reshape(2, -1)[:, 0] = np.nan
    return rows


def filling_the_batch(rows: Rows, inputs: Sequence[Any]) -> Rows:
    """Repeat the rows to fill the batch, where a model fixes its size."""
    size = next((spec.shape[0] for spec in inputs if spec.shape[0] is not None), None)
    return {name: x[np.arange(size) % len(x)] for name, x in rows.items()} if size else rows


def named_rows(sample: Any, inputs: Any) -> Rows:
    """Match `sample_data` to symbolic inputs: a dictionary by name, and a list by position."""
    paths, specs = zip(*keras.tree.flatten_with_path(inputs), strict=True)
    names = [spec.name for spec in specs]
    if not isinstance(sample, Mapping):
        arrays = [sample] if len(names) == 1 else keras.tree.flatten(sample)
    elif len(sample) == len(names) == 1:
        arrays = list(sample.values())
    elif isinstance(inputs, Mapping) and sample.keys() >= inputs.keys():
        arrays = [functools.reduce(operator.getitem, path, sample) for path in paths]
    else:
        arrays = [sample[name] for name in names if name in sample]
    if len(arrays) != len(names):
        received = list(sample) if isinstance(sample, Mapping) else f"{len(arrays)} arrays"
        raise ValueError(f"`sample_data` must have the inputs {names}. Received: {received}.")

    rows = {}
    for spec, values in zip(specs, arrays, strict=True):
        dtype = "float32" if "float16" in spec.dtype else spec.dtype
        rows[spec.name] = np.asarray(values, object if dtype == "string" else dtype)
        shape = rows[spec.name].shape
        sizes = zip(spec.shape[1:], shape[1:], strict=False)
        fits = len(shape) == len(spec.shape) and all(a in (None, b) for a, b in sizes)
        if not (fits and shape[0] == count_rows(rows) > 0):
            raise ValueError(
                f"`sample_data` for {spec.name!r} must have the shape {spec.shape}, with as many "
                f"rows as any other input. Received: {shape}."
            )
    return rows


def spread(rows: Rows, count: int) -> Rows:
    """Take at most `count` rows from all over a sample, which may be sorted."""
    total = count_rows(rows)
    chosen = np.linspace(0, total - 1, min(count, total)).astype(int)
    return {name: values[chosen] for name, values in rows.items()}


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def is_float(dtype: Any) -> bool:
    return "float" in str(dtype)
