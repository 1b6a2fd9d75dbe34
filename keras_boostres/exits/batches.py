"""Reads what `predict` takes as batches of a model's inputs, with or without labels."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import numpy_batches

DEFAULT_BATCH_SIZE = 32
_INFINITE = -1  # the cardinality of a tf.data.Dataset that repeats for ever


class Batches:
    """Yields `(inputs, labels or None)`, one batch at a time.

    Args:
        data: Arrays, a dict or list of them, or a dataset of batches.
        model: The model, for its preprocessor.
        batch_size: Rows a batch, for arrays.
        labels: For arrays, their labels.
    """

    def __init__(
        self, data: Any, model: keras.Model, batch_size: int | None = None, labels: Any = None
    ) -> None:
        self.is_endless = hasattr(data, "cardinality") and data.cardinality() == _INFINITE
        if isinstance(data, list) and data and isinstance(data[0], str | bytes):
            data = np.array(data, object)
        arrays = keras.tree.flatten(data) if isinstance(data, dict | list | tuple) else [data]
        has_rows = bool(arrays) and all(hasattr(each, "shape") for each in arrays)
        self.rows = len(arrays[0]) if has_rows else None
        if labels is not None and len(labels) != self.rows:
            raise ValueError(f"There are {self.rows} rows and {len(labels)} labels.")
        self._model = model
        self._batches, self.count = numpy_batches(data, labels, batch_size or DEFAULT_BATCH_SIZE)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for batch in self._batches:
            x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
            yield preprocessed(x, self._model), y

    def first_rows(self) -> Any:
        """Return the inputs of the first two rows, which will still be read."""
        first = next(self._batches, None)
        if first is None:
            raise ValueError("The data has no rows.")
        self._batches = itertools.chain([first], self._batches)
        x = preprocessed(keras.utils.unpack_x_y_sample_weight(first)[0], self._model)
        return keras.tree.map_structure(lambda values: values[:2], x)

    def symbolic_inputs(self) -> Any:
        """Return inputs with the shapes and dtypes of the rows, for a model that declares none."""

        def input_like(path: tuple[Any, ...], values: np.ndarray) -> Any:
            dtype = "string" if values.dtype.kind in "OSU" else values.dtype.name
            name = "_".join(map(str, path)) if isinstance(rows, dict) else None
            dtype = keras.config.floatx() if dtype == "float64" else dtype
            return keras.Input(values.shape[1:], dtype=dtype, name=name)

        rows = self.first_rows()
        inputs = [input_like(*pair) for pair in keras.tree.flatten_with_path(rows)]
        return keras.tree.pack_sequence_as(rows, inputs)

    def with_progress(self, title: str, verbose: int) -> Iterator[tuple[Any, Any]]:
        """Show a bar in a terminal or a notebook, and one line in a log."""
        if self.is_endless:
            raise ValueError("The dataset repeats for ever. Pass `dataset.take(batches)`.")
        is_live = sys.stdout.isatty() or "ipykernel" in sys.modules
        bar = keras.utils.Progbar(self.count, verbose=verbose and (1 if is_live else 2))
        if verbose:
            print(title)
        done = 0
        for done, batch in enumerate(self, 1):
            yield batch
            bar.update(done, finalize=False)
        bar.target = done
        bar.update(done, finalize=True)


def preprocessed(x: Any, model: keras.Model) -> Any:
    """Tokenise raw text for a KerasHub task, whose tokenizer cannot be part of a graph."""
    preprocessor = getattr(model, "preprocessor", None)
    if preprocessor is None:
        return x
    is_text = all(np.asarray(each).dtype.kind in "OSU" for each in keras.tree.flatten(x))
    return preprocessor(x) if is_text else x
