"""Draws distinct rows to fit and to calibrate on, in memory that does not grow with the data.

A row's key is a hash of its values. Copies therefore share a key, and the rows with the smallest
keys are a random sample, however the data is sorted.
"""

import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres.exits.calibration import Limit
from keras_boostres.exits.fitting import MIN_FITTING_ROWS
from keras_boostres.exits.padding import Padding, trimmed_rows
from keras_boostres.exits.rows import Arrays, Batches, as_state, in_windows, selected

CALIBRATION_SHARE = 0.4  # This much of `data` calibrates, if there is no `validation_data`.
# More rows than these hardly improve an exit.
MAX_ROWS = 20_000
MAX_BYTES = 2**29
# Data of unknown length may be endless, so no more of it is read.
MAX_ROWS_READ = 50_000


@dataclasses.dataclass
class Sample:
    """Distinct rows in a random order.

    Attributes:
        keys: Each row's hash.
        results: A nested structure of arrays, each with an entry for every row.
        labels: The rows' labels, if they were asked for and came with any.
    """

    keys: np.ndarray
    results: Any
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Any) -> "Sample":
        results = keras.tree.map_structure(lambda values: values[rows], self.results)
        return Sample(self.keys[rows], results, None if self.labels is None else self.labels[rows])


class UserRows:
    """The rows that `early_exit` was given, and the limit that says how many it needs.

    Attributes:
        first: The batches of `data`, or of `validation_data` if there is nothing else.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        validation_data: Any,
        batch_size: int | None,
        limit: Limit,
        verbose: int,
    ) -> None:
        self.limit = limit
        self._verbose = verbose
        self._seen = set[int]()
        given = {"validation_data": validation_data, "data": data}
        self._sets = {
            name: Batches.maybe_labelled(rows, model, batch_size)
            for name, rows in given.items()
            if rows is not None
        }
        self.first = self._sets["validation_data" if data is None else "data"]
        for name, batches in self._sets.items():
            self._check_count(name, batches.rows)

    def samples(
        self, run: Callable[[Arrays], Any], inputs: Any, paddings: Sequence[Padding]
    ) -> tuple[Sample, Sample]:
        """Return what `run` gives for the fitting rows, and for the separate calibration rows."""
        drawn = {name: self._draw(name, run, inputs, paddings) for name in self._sets}
        if len(drawn) == 2:
            return drawn["data"], drawn["validation_data"]
        (rows,) = drawn.values()
        if "data" in drawn:
            wanted = min(round(CALIBRATION_SHARE * len(rows)), len(rows) - MIN_FITTING_ROWS)
            split = max(wanted, self.limit.rows_needed)
        else:  # A shared head fits nothing, but needs some rows to show which read-outs pay.
            can_spare = len(rows) >= self.limit.rows_needed + MIN_FITTING_ROWS
            split = len(rows) - MIN_FITTING_ROWS if can_spare else len(rows)
        return rows[split:], rows[:split]

    def _check_count(self, name: str, rows: int | None) -> None:
        only_fits = name == "data" and "validation_data" in self._sets
        to_calibrate = 0 if only_fits else self.limit.rows_needed
        to_fit = MIN_FITTING_ROWS if name == "data" else 0
        if rows is None or rows >= to_calibrate + to_fit:
            return
        parts = f": {to_calibrate:,} to calibrate on and {to_fit} to fit exits on"
        raise ValueError(
            f"To guarantee {self.limit.argument}={self.limit.share}, `{name}` needs at least "
            f"{to_calibrate + to_fit:,} rows{parts if to_fit and to_calibrate else ''}. It has "
            f"{rows:,}. Copies of a row count once"
            f"{'.' if to_calibrate else ', and those in `validation_data` do not count.'} "
            "Pass more rows, or a larger limit."
        )

    def _draw(
        self, name: str, run: Callable[[Arrays], Any], inputs: Any, paddings: Sequence[Padding]
    ) -> Sample:
        """Run the rows of one set that have not been seen before, and keep a sample of them."""
        data = self._sets[name]
        min_rows = 3 * self.limit.rows_needed  # Sampling must leave enough to calibrate on.
        largest_key = 2**64

        def new_rows() -> Iterator[Arrays]:
            for x, y, _ in to_read(data, f"Reading `{name}`", self._verbose, min_rows):
                rows = as_state(x, inputs)
                keys = keys_of(rows, paddings)
                new = {k: i for i, k in enumerate(keys) if k < largest_key and k not in self._seen}
                self._seen |= new.keys()
                rows["keys"] = np.array(keys, "uint64")
                if self.limit.uses_labels and name == "validation_data" and y is not None:
                    rows["labels"] = np.asarray(y)
                if new:
                    yield selected(rows, list(new.values()))

        parts = list[Sample]()
        for rows in in_windows(new_rows(), data.size):
            keys = rows.pop("keys")
            labels = rows.pop("labels", None)
            parts.append(Sample(keys, run(rows), labels))
            row_bytes = sum(x[:1].nbytes for x in keras.tree.flatten(parts[0].results))
            capacity = max(min_rows, min(MAX_ROWS, MAX_BYTES // row_bytes))
            if sum(map(len, parts)) > 1.1 * capacity:
                parts = [_first_by_key(parts, capacity)]
                largest_key = int(parts[0].keys[-1])
        self._check_count(name, sum(map(len, parts)))
        return _first_by_key(parts, capacity)


def to_read(data: Batches, title: str, verbose: int, min_rows: int = 0) -> Iterator[Any]:
    """Yield all the batches or, if their number is unknown, those of the first rows."""
    batches = data.with_progress(title, verbose)
    most = max(MAX_ROWS_READ, min_rows)
    yield from itertools.islice(batches, data.count or -(-most // data.size))
    if next(batches, None) is not None:
        warnings.warn(
            f"The data does not say how long it is, so only its first {most:,} rows were read. "
            "Unless they are shuffled, pass arrays, a PyDataset or `dataset.take(batches)`.",
            stacklevel=2,
        )


def keys_of(rows: Arrays, paddings: Sequence[Padding]) -> list[int]:
    """Return a 64-bit hash of each row without its padding."""
    keys = []
    for row in trimmed_rows(rows, paddings):
        digest = hashlib.sha256()
        for values in row.values():
            digest.update(
                repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
            )
        keys.append(int.from_bytes(digest.digest()[:8]))
    return keys


def _first_by_key(parts: Sequence[Sample], count: int) -> Sample:
    results = keras.tree.map_structure(lambda *x: np.concatenate(x), *(p.results for p in parts))
    labels = [part.labels for part in parts if part.labels is not None]
    keys = np.concatenate([part.keys for part in parts])
    return Sample(keys, results, np.concatenate(labels) if labels else None)[
        np.argsort(keys)[:count]
    ]
