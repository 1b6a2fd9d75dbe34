"""Runs a cascade's compiled stages over many batches, and keeps later stages' batches full."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres.exits.cascade import Cascade, Stage, State, has_feature_maps

Arrays = dict[str, np.ndarray]
CompiledStage = Callable[[State], tuple[list[np.ndarray], Arrays]]


class Scheduler:
    """Rows that pass an exit wait until they fill a batch for the next stage.

    Each stage is compiled once on TensorFlow. On JAX it is compiled for each size of batch, so the
    last rows are padded to a power of two.

    Args:
        cascade: What to run.
        variables: Those of the model, which the stages may read beside the cascade's own.
    """

    def __init__(self, cascade: Cascade, variables: Sequence[keras.Variable]) -> None:
        self.cascade = cascade
        variables = list({id(v): v for v in [*variables, *cascade.variables]}.values())
        self.stages = [_compiled(stage, variables) for stage in cascade.stages]
        self._whole: dict[float, CompiledStage] = {}  # all stages as one, by threshold

    def predict(self, batches: Iterable[Any], threshold: float) -> np.ndarray:
        """Return each row's answer. Single rows have nothing to pool, so they take one graph."""
        batches = iter(batches)
        first = list(itertools.islice(batches, 1))
        batches, stage = itertools.chain(first, batches), self.cascade.stages[0]
        is_single = bool(first) and len(self.cascade.start(first[0])["0"]) == 1
        if not is_single or keras.backend.backend() != "tensorflow":
            return self.run(batches, threshold)[0]
        if threshold not in self._whole:
            self._whole[threshold] = _for_tensorflow(
                stage, [], lambda state: ([self.cascade.run_from(0, state, threshold)], {})
            )
        whole = self._whole[threshold]
        return np.concatenate([whole(self.cascade.start(batch))[0][0] for batch in batches])

    def run(self, batches: Iterable[Any], threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's answer, and the number of the block at which it stopped."""
        # Only rows of the same shapes can share a batch, so there is a queue for each.
        queues = [collections.defaultdict[Any, list[Any]](list) for _ in self.stages]
        finished, total, size = [], 0, 1

        def advance(index: int, rows: np.ndarray, state: Arrays) -> None:
            (answer, *score), state = self.stages[index](state)
            stops = score[0] > threshold if score else np.ones(len(rows), bool)
            number = np.full(stops.sum(), self.cascade.numbers[index])
            finished.append((rows[stops], answer[stops], number))
            if stops.all():
                return
            queue = queues[index + 1][tuple(value.shape[1:] for value in state.values())]
            queue.append(_select((rows, state), ~stops) if stops.any() else (rows, state))
            if sum(len(waiting) for waiting, _ in queue) >= size:
                joined = _join(queue)
                queue[:] = [_select(joined, slice(size, None))] * (len(joined[0]) > size)
                advance(index + 1, *_select(joined, slice(size)))

        for batch in batches:
            state = self.cascade.start(batch)
            count = len(state["0"])
            size = max(size, count)
            advance(0, np.arange(total, total + count), state)
            total += count
        if not total:
            raise ValueError("There are no rows to predict.")
        for index, waiting in enumerate(queues):
            for queue in filter(None, waiting.values()):
                rows, state = _join(queue)
                is_alone = len(rows) == 1 < size and has_feature_maps(state)
                advance(index, *(_select((rows, state), [0, 0]) if is_alone else (rows, state)))
        rows, answers, numbers = map(np.concatenate, zip(*finished, strict=True))
        order = np.unique(rows, return_index=True)[1]
        return answers[order], numbers[order]


def _select(waiting: tuple[np.ndarray, Arrays], which: Any) -> tuple[np.ndarray, Arrays]:
    return waiting[0][which], {name: value[which] for name, value in waiting[1].items()}


def _join(queue: list[tuple[np.ndarray, Arrays]]) -> tuple[np.ndarray, Arrays]:
    if len(queue) == 1:
        return queue[0]
    rows, states = zip(*queue, strict=True)
    return np.concatenate(rows), {n: np.concatenate([s[n] for s in states]) for n in states[0]}


def _compiled(stage: Stage, variables: list[keras.Variable]) -> CompiledStage:
    compile_for = {"tensorflow": _for_tensorflow, "jax": _for_jax}
    return compile_for.get(keras.backend.backend(), _for_torch)(stage, variables)


def _for_tensorflow(
    stage: Stage, variables: list[keras.Variable], body: Any = None
) -> CompiledStage:
    """Compile the stage, or another `body` that takes the same state."""
    import tensorflow as tf

    function, trace = tf.function(body or stage.__call__, autograph=False), None

    def spec_of(name: str, value: Any) -> Any:
        declared = stage.taken[int(name.removesuffix("_mask"))].shape
        sizes = (
            size if fixed else None for size, fixed in zip(value.shape, declared, strict=False)
        )
        dtype = value.dtype if value.dtype != object else tf.string
        return tf.TensorSpec([None, *list(sizes)[1:]], dtype)

    def run(state: State) -> tuple[list[np.ndarray], Arrays]:
        nonlocal trace
        if trace is None:
            specs = {name: spec_of(name, value) for name, value in state.items()}
            trace = function.get_concrete_function(specs)
        tensors = {name: tf.convert_to_tensor(value) for name, value in state.items()}
        results, carried = trace(tensors)
        return list(map(np.asarray, results)), {n: np.asarray(x) for n, x in carried.items()}

    return run


def _for_jax(stage: Stage, variables: list[keras.Variable]) -> CompiledStage:
    import jax

    @jax.jit
    def function(values: list[Any], state: State) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return stage(state)

    def run(state: State) -> tuple[list[np.ndarray], Arrays]:
        count = len(state["0"])
        padded = np.minimum(np.arange(1 << (count - 1).bit_length()), count - 1)
        if len(padded) > count:
            state = {name: np.asarray(value)[padded] for name, value in state.items()}
        outputs = function([variable.value for variable in variables], state)
        return jax.tree.map(lambda value: np.asarray(value)[:count], outputs)

    return run


def _for_torch(stage: Stage, variables: list[keras.Variable]) -> CompiledStage:
    import torch

    @torch.no_grad()
    def run(state: State) -> tuple[list[np.ndarray], Arrays]:
        outputs = stage({name: keras.ops.convert_to_tensor(x) for name, x in state.items()})
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

    return run
