"""Runs the stages of a cascade from Python, which can keep the later stages' batches full."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_boostres._backend import tf
from keras_boostres._backend.prediction import is_slow_alone
from keras_boostres.exits.cascade import Cascade, Stage
from keras_boostres.exits.padding import Padding, in_trimmed_batches, trimmed_rows
from keras_boostres.exits.rows import Arrays, State, joined, selected
from keras_boostres.graphs.generated_rows import count_rows

CompiledStage = Callable[[Arrays], tuple[list[np.ndarray], Arrays]]
_TIMED_ROUNDS = 3


class _Step(NamedTuple):
    """One call of a stage: the positions of its rows, what it gave, and which rows stopped."""

    stage: int
    rows: np.ndarray
    results: list[np.ndarray]
    stops: np.ndarray
    seconds: float


@dataclasses.dataclass
class Scheduler:
    """Runs compiled stages. Rows that pass an exit wait until they fill a batch for the next.

    Attributes:
        stages: The stages, in order.
        paddings: What may be cut from the rows.
        fallback: Answers the rows that are left, if the last stage has an exit too.
    """

    stages: Sequence[CompiledStage]
    paddings: tuple[Padding, ...]
    fallback: "Scheduler | None" = None

    @classmethod
    def of(cls, cascade: Cascade, variables: list[Any], paddings: tuple[Padding, ...]) -> Self:
        """Compile each stage for the backend. `variables` are all that the stages may read."""
        return cls([compiled(stage, variables) for stage in cascade.stages], paddings)

    def run(self, rows: Arrays, threshold: float, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's answer, and the position of the stage that gave it."""
        stages = np.full(count_rows(rows), len(self.stages))
        answers = None
        for step in self._steps(rows, threshold, size):
            answer = step.results[0]
            answers = _blank(answer, len(stages)) if answers is None else answers
            answers[step.rows[step.stops]] = answer[step.stops]
            stages[step.rows[step.stops]] = step.stage
        assert answers is not None
        if self.fallback and (is_left := stages == len(self.stages)).any():
            answers[is_left] = self.fallback.run(selected(rows, is_left), threshold, size)[0]
        return answers, stages

    def run_through(self, rows: Arrays, size: int) -> list[list[np.ndarray]]:
        """Return every stage's results for all rows, and last the fallback's."""
        results = dict[int, list[np.ndarray]]()
        for step in self._steps(rows, None, size):
            if step.stage not in results:
                results[step.stage] = [_blank(x, count_rows(rows)) for x in step.results]
            for whole, part in zip(results[step.stage], step.results, strict=True):
                whole[step.rows] = part
        return [
            *results.values(),
            *(self.fallback.run_through(rows, size) if self.fallback else []),
        ]

    def seconds(self, rows: Arrays, size: int) -> np.ndarray:
        """Return the time that a row takes in each stage, and last in the fallback."""
        rounds = [list(self._steps(rows, None, size)) for _ in range(_TIMED_ROUNDS)]
        # The first round compiles, and other programs only ever add time.
        quickest = np.min([[step.seconds for step in steps] for steps in rounds], axis=0)
        own = np.bincount([step.stage for step in rounds[0]], quickest) / count_rows(rows)
        return np.r_[own, self.fallback.seconds(rows, size) if self.fallback else []]

    def _steps(self, inputs: Arrays, threshold: float | None, size: int) -> Iterator[_Step]:
        """Run each row until it stops. With no `threshold`, none does."""
        # Only rows of the same shapes can share a batch, so each stage has a queue for each.
        queues = [collections.defaultdict[Any, list[Arrays]](list) for _ in self.stages]

        def advance(index: int, batch: Arrays) -> Iterator[_Step]:
            if count_rows(batch) == 1 < size and is_slow_alone(batch):
                batch = selected(batch, [0, 0])
            start = time.perf_counter()
            rows = batch.pop("rows")
            results, state = self.stages[index](batch)
            stops = _stops(results, threshold, len(rows))
            yield _Step(index, rows, results, stops, time.perf_counter() - start)
            if stops.all() or index + 1 == len(self.stages):
                return
            state["rows"] = rows
            queue = queues[index + 1][tuple(x.shape[1:] for x in state.values())]
            queue.append(selected(state, ~stops) if stops.any() else state)
            if sum(map(count_rows, queue)) >= size:
                waiting = joined(queue)
                rest = selected(waiting, slice(size, None))
                queue[:] = [rest] if count_rows(rest) else []
                yield from advance(index + 1, selected(waiting, slice(size)))

        numbered = inputs | {"rows": np.arange(count_rows(inputs))}
        for batch in in_trimmed_batches(numbered, self.paddings, size):
            yield from advance(0, batch)
        for index, waiting in enumerate(queues):  # These rows never filled a batch.
            for queue in filter(None, waiting.values()):
                yield from advance(index, joined(queue))


class RowScheduler(Scheduler):
    """Runs stages that take one row at a time, so that no row affects another's rounding.

    All the rows of a batch pass a stage before any goes on, which keeps its weights in the cache.
    """

    def _steps(self, inputs: Arrays, threshold: float | None, size: int) -> Iterator[_Step]:
        numbered = inputs | {"rows": np.arange(count_rows(inputs))}
        for batch in in_trimmed_batches(numbered, self.paddings, size):
            rows = batch.pop("rows")
            states = list(trimmed_rows(batch, self.paddings))
            for index, stage in enumerate(self.stages):
                start = time.perf_counter()
                found, carried = zip(*map(stage, states), strict=True)
                results = [np.concatenate(each) for each in zip(*found, strict=True)]
                stops = _stops(results, threshold, len(rows))
                yield _Step(index, rows, results, stops, time.perf_counter() - start)
                if stops.all():
                    break
                rows = rows[~stops]
                states = list(itertools.compress(carried, ~stops))


def _stops(results: list[np.ndarray], threshold: float | None, rows: int) -> np.ndarray:
    """Return which rows stop. All do at the model's own output, which has no score."""
    if threshold is None:
        return np.zeros(rows, bool)
    return results[1] > threshold if len(results) > 1 else np.ones(rows, bool)


def _blank(like: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *like.shape[1:]), like.dtype)


def compiled(stage: Stage, variables: list[Any], body: Any = None) -> CompiledStage:
    """Compile a stage. On TensorFlow, a `body` that takes the same state may stand in for it."""
    if keras.backend.backend() == "tensorflow":
        return _for_tensorflow(stage, body or stage.__call__)
    return _for_jax(stage, variables) if keras.backend.backend() == "jax" else _for_torch(stage)


def specs_of(stage: Stage, state: State, batch_size: int | None) -> dict[str, Any]:
    """Return TensorFlow's specs for a state, which leave free the axes that the model does."""
    specs = {}
    for name, value in state.items():
        declared = stage.taken[int(name.removesuffix("_mask"))].shape
        sizes = [fixed and size for size, fixed in zip(value.shape, declared, strict=False)]
        dtype = tf.string if value.dtype == object else value.dtype
        specs[name] = tf.TensorSpec([batch_size, *sizes[1:]], dtype, f"state_{name}")
    return specs


def _for_tensorflow(stage: Stage, body: Any) -> CompiledStage:
    trace = None

    def run(state: Arrays) -> tuple[list[np.ndarray], Arrays]:
        nonlocal trace
        if trace is None:
            function = tf.function(body, autograph=False)
            trace = function.get_concrete_function(specs_of(stage, state, None))
        results, carried = trace({name: tf.convert_to_tensor(x) for name, x in state.items()})
        return list(map(np.asarray, results)), {n: np.asarray(x) for n, x in carried.items()}

    return run


def _for_jax(stage: Stage, variables: list[Any]) -> CompiledStage:
    """JAX compiles for each size of batch, so the last rows are padded to a power of two."""
    import jax

    @jax.jit
    def function(values: list[Any], state: State) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return stage(state)

    def run(state: Arrays) -> tuple[list[np.ndarray], Arrays]:
        count = count_rows(state)
        padded = np.minimum(np.arange(1 << (count - 1).bit_length()), count - 1)
        state = selected(state, padded) if len(padded) > count else state
        outputs = function([variable.value for variable in variables], state)
        return jax.tree.map(lambda value: np.asarray(value)[:count], outputs)

    return run


def _for_torch(stage: Stage) -> CompiledStage:
    import torch

    @torch.no_grad()
    def run(state: Arrays) -> tuple[list[np.ndarray], Arrays]:
        outputs = stage({name: keras.ops.convert_to_tensor(x) for name, x in state.items()})
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

    return run
