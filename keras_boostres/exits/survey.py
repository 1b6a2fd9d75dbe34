"""One pass of the data through the whole model, which keeps each block's pooled output."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_boostres.exits.scheduler import Scheduler

# More rows than this hardly improve an exit, so a random sample of them is kept.
MOST_ROWS, MOST_BYTES = 20_000, 2**29


@dataclasses.dataclass
class Survey:
    """What every stage of a cascade gave for some rows, in a random order.

    Attributes:
        results: For each stage, each of its results.
        labels: The rows' labels, if they came with any.
        seconds: What each stage took for a row. It is infinite where the stage's state does not
            have one row for each input, so that no row could stop there.
    """

    results: list[list[np.ndarray]]
    labels: np.ndarray | None
    seconds: np.ndarray

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, rows: Any) -> "Survey":
        labels = None if self.labels is None else self.labels[rows]
        return Survey([[x[rows] for x in stage] for stage in self.results], labels, self.seconds)

    @property
    def outputs(self) -> np.ndarray:
        """Those of the whole model."""
        return self.results[-1][0].astype(float)

    def exits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(rows, exits, units)` answers and the `(rows, exits)` scores."""
        answers = np.zeros((len(self), len(self.results) - 1, self.outputs.shape[1]), "float32")
        scores = np.zeros(answers.shape[:2], "float32")
        for index, (answer, score) in enumerate(self.results[:-1]):
            answers[:, index], scores[:, index] = answer, score
        return answers, scores


def survey(scheduler: Scheduler, batches: Iterable[tuple[Any, Any]], least_rows: int = 0) -> Survey:
    """Run every row through every stage, in memory that does not grow with the data.

    Args:
        scheduler: Has the compiled stages.
        batches: Pairs of inputs and labels, which may be None.
        least_rows: Keep this many rows if there are as many, whatever room they take.
    """
    rng, kept, timings, limit = np.random.default_rng(0), [], [], 0
    for inputs, labels in batches:
        results, seconds = _run_through(scheduler, inputs)
        timings.append(seconds)
        rows = len(results[-1][0])
        # The rows with the smallest random keys are a fair sample, however the data is sorted.
        kept.append((rng.random(rows), results, [] if labels is None else [np.asarray(labels)]))
        row_bytes = sum(x.nbytes for x in keras.tree.flatten(results)) // rows
        limit = limit or max(least_rows, min(MOST_ROWS, MOST_BYTES // row_bytes))
        if len(kept) % 16 == 0 and sum(len(keys) for keys, *_ in kept) > 1.25 * limit:
            kept = [_smallest_keys(kept, limit)]
    if not kept:
        raise ValueError("The data has no rows.")
    _, results, labels = _smallest_keys(kept, limit)
    # The first batch pays for compiling, and other programs only ever add time.
    typical = np.quantile(timings[1:] or timings, 0.25, axis=0, method="lower")
    return Survey(results, labels[0] if labels else None, typical)


def _run_through(scheduler: Scheduler, inputs: Any) -> tuple[list[list[np.ndarray]], list[float]]:
    state, results, seconds = scheduler.cascade.start(inputs), [], []
    rows = len(state["0"])
    for stage in scheduler.stages:
        start = time.perf_counter()
        found, state = stage(state)
        if found:  # stopping would copy the rows that go on
            state = {name: value.copy() for name, value in state.items()}
        seconds.append((time.perf_counter() - start) / rows)
        if found and any(len(value) != rows for value in [*found, *state.values()]):
            found, seconds[-1] = [np.zeros((rows, *x.shape[1:]), x.dtype) for x in found], np.inf
        results.append(found)
    return results, seconds


def _smallest_keys(chunks: list[Any], count: int) -> Any:
    order = np.argsort(np.concatenate([keys for keys, *_ in chunks]))[:count]
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts)[order], *chunks)
