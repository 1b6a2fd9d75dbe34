"""Reads the user's rows in batches, and runs them through every stage of a cascade."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_boostres._backend.keras_internals import graph_of, numpy_batches
from keras_boostres.exits.cascade import Scheduler

DEFAULT_BATCH_SIZE = 32
_INFINITE = -1  # the cardinality of a tf.data.Dataset that repeats for ever


class Batches:
    """Yields `(inputs, labels or None)` from any data that `predict` takes.

    Args:
        data: Arrays, a dict or list of them, or a dataset of batches.
        model: The model that the inputs are for. If it has a tokenizer, that is applied.
        batch_size: The number of rows in a batch, for arrays.
        labels: The labels, for arrays.

    Attributes:
        rows: The number of rows, or None for a dataset.
        count: The number of batches, if it is known.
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

    @classmethod
    def from_data(cls, data: Any, model: keras.Model, batch_size: int | None) -> Self:
        """Read a pair as `(x, y)`, unless the model takes both of its arrays as inputs."""
        is_pair = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], str)
        takes_two = len(graph.inputs) == 2 if (graph := graph_of(model)) else isinstance(data, list)
        if is_pair and (not takes_two or isinstance(data[0], dict | list | tuple)):
            return cls(data[0], model, batch_size, np.asarray(data[1]))
        return cls(data, model, batch_size)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for batch in self._batches:
            x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
            yield preprocessed(x, self._model), y

    def first_rows(self) -> Any:
        """Return the inputs of the first two rows, without using them up."""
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
        """Yield the batches, with a bar in a terminal or a notebook and one line in a log."""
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


# More rows than this hardly improve an exit, so a random sample of them is kept.
MAX_ROWS, MAX_BYTES = 20_000, 2**29


@dataclasses.dataclass
class StageOutputs:
    """What every stage of a cascade gave for some rows, in a random order.

    Attributes:
        results: A list of arrays for each stage, with one entry for each row.
        labels: The rows' labels, if they came with any.
        seconds: The time that each stage took for a row. It is infinite where a tensor that the
            stage hands on does not have one row for each input, since no row can stop there.
    """

    results: list[list[np.ndarray]]
    labels: np.ndarray | None
    seconds: np.ndarray

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, rows: Any) -> "StageOutputs":
        labels = None if self.labels is None else self.labels[rows]
        return StageOutputs(
            [[x[rows] for x in stage] for stage in self.results], labels, self.seconds
        )

    @property
    def outputs(self) -> np.ndarray:
        """The outputs of the whole model."""
        return self.results[-1][0].astype(float)

    def exits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(rows, exits, units)` answers and the `(rows, exits)` scores."""
        answers = np.zeros((len(self), len(self.results) - 1, self.outputs.shape[1]), "float32")
        scores = np.zeros(answers.shape[:2], "float32")
        for index, (answer, score) in enumerate(self.results[:-1]):
            answers[:, index], scores[:, index] = answer, score
        return answers, scores


def collect_outputs(
    scheduler: Scheduler, batches: Iterable[tuple[Any, Any]], min_kept: int = 0
) -> StageOutputs:
    """Run every row through every stage, in memory that does not grow with the data.

    Args:
        scheduler: The compiled stages.
        batches: Pairs of inputs and labels, which may be None.
        min_kept: The number of rows to keep even if they exceed `MAX_ROWS` or `MAX_BYTES`.
    """
    rng, kept, timings, limit = np.random.default_rng(0), [], [], 0
    for inputs, labels in batches:
        results, seconds = _run_through(scheduler, inputs)
        timings.append(seconds)
        rows = len(results[-1][0])
        # The rows with the smallest random keys are a fair sample, however the data is sorted.
        kept.append((rng.random(rows), results, [] if labels is None else [np.asarray(labels)]))
        row_bytes = sum(x.nbytes for x in keras.tree.flatten(results)) // rows
        limit = limit or max(min_kept, min(MAX_ROWS, MAX_BYTES // row_bytes))
        if len(kept) % 16 == 0 and sum(len(keys) for keys, *_ in kept) > 1.25 * limit:
            kept = [_smallest_keys(kept, limit)]
    if not kept:
        raise ValueError("The data has no rows.")
    _, results, labels = _smallest_keys(kept, limit)
    # The first batch pays for compiling, and other programs only ever add time.
    typical = np.quantile(timings[1:] or timings, 0.25, axis=0, method="lower")
    return StageOutputs(results, labels[0] if labels else None, typical)


def _run_through(scheduler: Scheduler, inputs: Any) -> tuple[list[list[np.ndarray]], list[float]]:
    state, results, seconds = scheduler.cascade.start(inputs), [], []
    rows = len(state["0"])
    for stage in scheduler.stages:
        start = time.perf_counter()
        found, state = stage(state)
        if found:  # an exit would copy the rows that go on, so that is timed too
            state = {name: value.copy() for name, value in state.items()}
        seconds.append((time.perf_counter() - start) / rows)
        if found and any(len(value) != rows for value in [*found, *state.values()]):
            found, seconds[-1] = [np.zeros((rows, *x.shape[1:]), x.dtype) for x in found], np.inf
        results.append(found)
    return results, seconds


def _smallest_keys(chunks: list[Any], count: int) -> Any:
    order = np.argsort(np.concatenate([keys for keys, *_ in chunks]))[:count]
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts)[order], *chunks)
