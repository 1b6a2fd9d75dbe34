"""Cuts a flat graph into stages, and runs each only on the rows that have not yet stopped.

`Cascade.run` does that inside one graph, for a direct call or an export. `Scheduler` compiles the
stages apart, for `predict`, which lets it keep the later stages' batches full.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend import tf
from keras_boostres._backend.keras_internals import Call, mask_of, with_mask
from keras_boostres._backend.ops import gather
from keras_boostres._typing import Tensor
from keras_boostres.graphs.folding import fold_norms
from keras_boostres.graphs.replay import (
    ids_of,
    needed_calls,
    ordered_inputs,
    run_calls,
    symbolic_tensors,
)

# What a stage hands to the next: each tensor by its position, and its Keras mask if it has one.
State = dict[str, Tensor]
Arrays = dict[str, np.ndarray]
CompiledStage = Callable[[State], tuple[list[np.ndarray], Arrays]]


@dataclasses.dataclass
class Stage:
    """The nodes that compute some results, given what earlier stages have computed.

    Attributes:
        taken: The symbolic tensors of the state that it starts from.
        calls: The nodes that it runs.
        results: The symbolic tensors that it returns. For an exit, they are its answer and score.
        carried: The symbolic tensors that later stages need.
    """

    taken: list[Tensor]
    calls: list[Call]
    results: list[Tensor]
    carried: list[Tensor]

    def __call__(self, state: State) -> tuple[list[Tensor], State]:
        known = [
            (symbolic, with_mask(state[f"{i}"], state.get(f"{i}_mask")))
            for i, symbolic in enumerate(self.taken)
        ]
        results, carried = run_calls(self.calls, known, (self.results, self.carried))
        masks = {f"{i}_mask": mask_of(x) for i, x in enumerate(carried) if mask_of(x) is not None}
        return results, {f"{i}": x for i, x in enumerate(carried)} | masks


@dataclasses.dataclass
class Cascade:
    """A sequence of stages, which each end in an exit but for the last, which ends the model.

    Attributes:
        inputs: The model's symbolic inputs.
        stages: The stages, in the order in which they run.
        numbers: The block, counted from 1, at which each stage ends.
    """

    inputs: Any
    stages: list[Stage]
    numbers: list[int]

    @classmethod
    def cut(
        cls,
        inputs: Any,
        calls: Sequence[Call],
        results: Sequence[list[Tensor]],
        numbers: Sequence[int],
        *,
        follow_training: bool = False,
    ) -> Self:
        """Give each stage the nodes that its `results` need and that no earlier stage has run.

        Convolutions are first folded by `fold_norms`, which describes `follow_training`.
        """
        calls = fold_norms(calls, results, follow_training=follow_training)
        known, segments = symbolic_tensors(inputs), []
        for wanted in results:
            segments.append(needed_calls(calls, wanted, ids_of(known)))
            # A tensor without a row for each input, such as a table of positions, cannot be
            # thinned out with the others, so each stage that needs it computes it again.
            known = known + [x for call in segments[-1] for x in call.outputs if _has_rows(x)]

        stages, taken = [], symbolic_tensors(inputs)
        for index, segment in enumerate(segments):
            later = [[c.arguments for c in each] for each in segments[index + 1 :]]
            needed = ids_of([later, results[index + 1 :]])
            held = [*taken, *(x for call in segment for x in call.outputs if _has_rows(x))]
            carried = list({id(x): x for x in held if id(x) in needed}.values())
            stages.append(Stage(taken, segment, list(results[index]), carried))
            taken = carried
        return cls(inputs, stages, list(numbers))

    def start(self, inputs: Any) -> State:
        """Return the first stage's state, with the dtypes and ranks that the model's graph has."""
        pairs = zip(ordered_inputs(inputs, self.inputs), symbolic_tensors(self.inputs), strict=True)
        return {f"{i}": _as_input(value, symbolic) for i, (value, symbolic) in enumerate(pairs)}

    def run_through(self, inputs: Any) -> list[list[Tensor]]:
        """Return every stage's results, for all rows."""
        state, results = self.start(inputs), []
        for stage in self.stages:
            found, state = stage(state)
            results.append(found)
        return results

    def run(self, inputs: Any, threshold: float) -> Tensor:
        """Return each row's answer at its first exit whose score is above `threshold`."""
        if keras.backend.backend() != "jax":
            return self.run_from(0, self.start(inputs), threshold)
        # JAX fixes the shapes within a trace, so only `Scheduler` can leave rows out.
        *exits, (answers,) = self.run_through(inputs)
        for answer, score in reversed(exits):
            answers = ops.where(score[:, None] > threshold, answer, answers)
        return answers

    def run_from(self, index: int, state: State, threshold: float) -> Tensor:
        """Run the stages from `index` on, each on the rows that have not stopped."""
        (answer, *score), state = self.stages[index](state)
        if not score:
            return answer
        stops, count = score[0] > threshold, ops.shape(answer)[0]

        def run_remaining_rows() -> Tensor:
            left = ops.cast(ops.nonzero(ops.logical_not(stops))[0], "int32")
            if _has_feature_maps(state):
                copies = ops.where(ops.equal(ops.size(left), 1), ops.minimum(count, 2), 1)
                left = ops.tile(left, [copies])
            rows = {name: gather(value, left) for name, value in state.items()}
            later = self.run_from(index + 1, rows, threshold)
            return ops.scatter_update(ops.copy(answer), left[:, None], later)

        return ops.cond(ops.all(stops), lambda: answer, run_remaining_rows)


def _has_feature_maps(state: State) -> bool:
    """Return whether the state holds images, of which a lone one is run as a batch of two.

    Under oneDNN, a batch of one is very slow in any convolution whose kernel is still a variable.
    `graphs/folding.py` has the reason.
    """
    return any(len(value.shape) >= 4 for value in state.values())


def _as_input(value: Any, symbolic: Tensor) -> Tensor:
    value = ops.convert_to_tensor(value, symbolic.dtype)
    if len(value.shape) == len(symbolic.shape) - 1 and symbolic.shape[-1] == 1:
        value = ops.expand_dims(value, -1)
    sizes = zip(value.shape[1:], symbolic.shape[1:], strict=False)
    if len(value.shape) != len(symbolic.shape) or any(a and b and a != b for a, b in sizes):
        raise ValueError(
            f"The input {symbolic.name!r} must have the shape {symbolic.shape}. "
            f"Received: {tuple(value.shape)}."
        )
    return value


def _has_rows(symbolic: Tensor) -> bool:
    return symbolic.shape[:1] == (None,)


class Scheduler:
    """Runs compiled stages. Rows that pass an exit wait until they fill a batch for the next.

    Each stage is compiled once on TensorFlow. On JAX it is compiled for each size of batch, so the
    last rows are padded to a power of two.

    Args:
        cascade: The stages to run.
        variables: All the variables that the stages may read.
    """

    def __init__(self, cascade: Cascade, variables: Sequence[keras.Variable]) -> None:
        self.cascade = cascade
        self.stages = [_compiled(stage, list(variables)) for stage in cascade.stages]
        self._whole: dict[float, CompiledStage] = {}  # all stages as one, by threshold

    def predict(self, batches: Iterable[Any], threshold: float) -> np.ndarray:
        """Return each row's answer. Batches of one row need no queues, so they take one graph."""
        batches = iter(batches)
        first = list(itertools.islice(batches, 1))
        batches, stage = itertools.chain(first, batches), self.cascade.stages[0]
        is_single = bool(first) and len(self.cascade.start(first[0])["0"]) == 1
        if not is_single or keras.backend.backend() != "tensorflow":
            return self.run(batches, threshold)[0]
        if threshold not in self._whole:
            self._whole[threshold] = _for_tensorflow(
                stage, lambda state: ([self.cascade.run_from(0, state, threshold)], {})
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
                queue[:] = [_select(joined, slice(size, None))] if len(joined[0]) > size else []
                advance(index + 1, *_select(joined, slice(size)))

        for batch in batches:
            state = self.cascade.start(batch)
            count = len(state["0"])
            size = max(size, count)
            advance(0, np.arange(total, total + count), state)
            total += count
        if not total:
            raise ValueError("There are no rows to predict.")
        for index, waiting in enumerate(queues):  # the rows that never filled a batch
            for queue in filter(None, waiting.values()):
                rows, state = _join(queue)
                is_alone = len(rows) == 1 < size and _has_feature_maps(state)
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
    if keras.backend.backend() == "tensorflow":
        return _for_tensorflow(stage)
    return _for_jax(stage, variables) if keras.backend.backend() == "jax" else _for_torch(stage)


def _for_tensorflow(stage: Stage, body: Any = None) -> CompiledStage:
    """Compile the stage, or another `body` that takes the same state."""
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


def _for_torch(stage: Stage) -> CompiledStage:
    import torch

    @torch.no_grad()
    def run(state: State) -> tuple[list[np.ndarray], Arrays]:
        outputs = stage({name: keras.ops.convert_to_tensor(x) for name, x in state.items()})
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

    return run
