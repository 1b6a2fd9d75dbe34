"""Reads the user's rows, in any form that `predict` takes, as the arrays that stages run on."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from scipy import sparse

from keras_boostres._backend.keras_internals import graph_of, numpy_batches
from keras_boostres._typing import Tensor
from keras_boostres.graphs.generated_rows import count_rows
from keras_boostres.graphs.replay import ordered_inputs, symbolic_tensors

# What a stage takes: each tensor under its position, and its Keras mask under "0_mask" and so on.
State = dict[str, Tensor]
Arrays = dict[str, np.ndarray]

DEFAULT_BATCH_SIZE = 32
_TIMED_ROWS = 64
# A window is as many batches as are run together, so that their rows can be sorted and pooled.
_WINDOW_BATCHES = 16
_WINDOW_BYTES = 2**26


class Batches:
    """Yields `(inputs, labels, weights)` from any data that `predict` or `evaluate` takes.

    Args:
        data: Arrays, a dict or list of them, or a dataset of batches.
        model: The model that the inputs are for. If it has a tokenizer, that is applied.
        batch_size: The number of rows in a batch, for arrays.
        labels: The labels, for arrays.
        weights: The rows' weights, for arrays.

    Attributes:
        rows: The number of rows, or None for a dataset.
        count: The number of batches, or None if that is unknown or endless.
        size: The number of rows in the first batch.
    """

    def __init__(
        self,
        data: Any,
        model: keras.Model,
        batch_size: int | None = None,
        labels: Any = None,
        weights: Any = None,
    ) -> None:
        data = _with_text_as_arrays(data)
        arrays = keras.tree.flatten(data) if isinstance(data, dict | list | tuple) else [data]
        has_rows = bool(arrays) and all(hasattr(each, "shape") for each in arrays)
        self.rows = arrays[0].shape[0] if has_rows else None
        if labels is not None and len(labels) != self.rows:
            raise ValueError(f"There are {self.rows} rows and {len(labels)} labels.")
        labels = np.asarray(labels) if isinstance(labels, list) else labels
        batches, self.count = numpy_batches(data, labels, batch_size or DEFAULT_BATCH_SIZE, weights)
        triples = map(keras.utils.unpack_x_y_sample_weight, batches)
        unpacked = ((preprocessed(x, model), y, weights) for x, y, weights in triples)
        if (first := next(unpacked, None)) is None:
            raise ValueError("The data has no rows.")
        self._batches = itertools.chain([first], unpacked)
        self.first_inputs = first[0]
        self.size = keras.tree.flatten(self.first_inputs)[0].shape[0]

    @classmethod
    def maybe_labelled(cls, data: Any, model: keras.Model, batch_size: int | None) -> Self:
        """Read a pair as `(x, y)`, unless the model takes both of its parts as inputs."""
        data = _with_text_as_arrays(data)
        if not isinstance(data, tuple | list) or len(data) != 2:
            return cls(data, model, batch_size)
        x, y = data
        if getattr(model, "preprocessor", None) is not None and _is_text(x):
            takes_both = _is_text(y)
            if takes_both and len(set(y)) <= max(model.output_shape[-1], 2) < len(y):
                raise ValueError(
                    "The second part of the data could be names of classes, or the second "
                    "sentences of pairs. Pass labels as numbers, and such pairs as a dataset."
                )
        else:
            graph = graph_of(model)
            takes_two = len(graph.inputs) == 2 if graph else isinstance(data, list)
            takes_both = takes_two and not keras.tree.is_nested(x)
        return cls(data, model, batch_size) if takes_both else cls(x, model, batch_size, y)

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        return self._batches

    def first_rows(self, inputs: Any) -> Arrays:
        """Return enough of the first rows to time a model on, without using them up."""
        first = list(itertools.islice(self._batches, -(-_TIMED_ROWS // self.size)))
        self._batches = itertools.chain(first, self._batches)
        return next(in_windows((as_state(x, inputs) for x, _, _ in first), self.size))

    def symbolic_inputs(self) -> Any:
        """Return inputs with the shapes and dtypes of the rows, for a model that declares none."""

        def input_like(path: tuple[Any, ...], values: np.ndarray) -> Any:
            dtype = "string" if _is_text(values) else values.dtype.name
            dtype = keras.config.floatx() if dtype == "float64" else dtype
            name = "_".join(map(str, path)) if isinstance(self.first_inputs, dict) else None
            return keras.Input(values.shape[1:], dtype=dtype, name=name)

        inputs = [input_like(*pair) for pair in keras.tree.flatten_with_path(self.first_inputs)]
        return keras.tree.pack_sequence_as(self.first_inputs, inputs)

    def with_progress(self, title: str, verbose: int) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the batches, with a bar in a terminal or a notebook and one line in a log."""
        is_live = sys.stdout.isatty() or "ipykernel" in sys.modules
        bar = keras.utils.Progbar(self.count, verbose=verbose and (1 if is_live else 2))
        if verbose:
            print(title)
        done = 0
        try:
            for done, batch in enumerate(self, 1):
                yield batch
                bar.update(done, finalize=False)
        finally:  # The reader may stop early.
            bar.target = done
            bar.update(done, finalize=True)


def preprocessed(x: Any, model: keras.Model) -> Any:
    """Tokenise raw text for a KerasHub task, whose tokenizer cannot be part of a graph."""
    x = _with_text_as_arrays(x)
    if getattr(model, "preprocessor", None) is None or not _is_text(x):
        return x
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model.preprocess_samples(x))


def _with_text_as_arrays(data: Any) -> Any:
    """Turn each list, array or Series of strings into an array of objects, which Keras slices."""
    is_sequence = isinstance(data, list | tuple)
    if is_sequence and data and isinstance(data[0], str | bytes):
        return np.array(data, object)
    if is_sequence:
        return type(data)(map(_with_text_as_arrays, data))
    if isinstance(data, dict):
        return {name: _with_text_as_arrays(each) for name, each in data.items()}
    is_text = getattr(getattr(data, "dtype", None), "kind", "f") in "OSU"
    return np.asarray(data, object) if is_text else data


def _is_text(x: Any) -> bool:
    return all(np.asarray(each).dtype.kind in "OSU" for each in keras.tree.flatten(x))


def as_state(x: Any, inputs: Any, convert: Callable[[Any, str], Tensor] | None = None) -> State:
    """Return a batch with the dtypes and ranks of symbolic `inputs`, by default in NumPy."""
    state = {}
    pairs = zip(ordered_inputs(x, inputs), symbolic_tensors(inputs), strict=True)
    for index, (value, symbolic) in enumerate(pairs):
        value = (convert or _as_array)(value, symbolic.dtype)
        if len(value.shape) == len(symbolic.shape) - 1 and symbolic.shape[-1] == 1:
            value = value[..., None]
        sizes = zip(value.shape[1:], symbolic.shape[1:], strict=False)
        if len(value.shape) != len(symbolic.shape) or any(a and b and a != b for a, b in sizes):
            raise ValueError(
                f"The input {symbolic.name!r} must have the shape {symbolic.shape}. "
                f"Received: {tuple(value.shape)}."
            )
        state[f"{index}"] = value
    return state


def _as_array(value: Any, dtype: str) -> np.ndarray:
    value = value.toarray() if sparse.issparse(value) else value
    return np.asarray(value, object if dtype == "string" else dtype)


def in_windows(batches: Iterable[Arrays], size: int) -> Iterator[Arrays]:
    """Join neighbouring batches of the same shapes, of `size` rows each, into windows."""
    for _, alike in itertools.groupby(batches, lambda rows: [x.shape[1:] for x in rows.values()]):
        window = list[Arrays]()
        for batch in alike:
            window.append(batch)
            rows = sum(map(count_rows, window))
            held = sum(x.nbytes for each in window for x in each.values())
            if rows >= _WINDOW_BATCHES * max(size, DEFAULT_BATCH_SIZE) or held >= _WINDOW_BYTES:
                yield joined(window)
                window = []
        if window:
            yield joined(window)


def selected(rows: Arrays, which: Any) -> Arrays:
    return {name: values[which] for name, values in rows.items()}


def joined(batches: Sequence[Arrays]) -> Arrays:
    if len(batches) == 1:
        return dict(batches[0])
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
