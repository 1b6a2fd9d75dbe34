"""A flat graph cut into stages, so that each runs only on the rows that have not yet stopped."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_boostres._backend.keras_internals import Call, mask_of, with_mask
from keras_boostres._backend.ops import gather
from keras_boostres._typing import Tensor
from keras_boostres.graphs.replay import ids_of, in_order, needed_calls, run_calls
from keras_boostres.graphs.residuals import symbolic_tensors

# What a stage hands to the next: each tensor by its position, and its Keras mask if it has one.
State = dict[str, Tensor]


@dataclasses.dataclass
class Stage:
    """The nodes that compute some results, given what earlier stages have computed.

    Attributes:
        taken: The symbolic tensors of the state that it starts from.
        calls: Its nodes.
        results: What it computes. An exit's are its answer and its score.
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
    """Stages in order. Each but the last ends in an exit, and the last in the model's output.

    Attributes:
        inputs: The model's symbolic inputs.
        stages: The stages.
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
    ) -> Self:
        """Give each stage the nodes that its `results` need and that no earlier stage has run."""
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

    @property
    def variables(self) -> list[keras.Variable]:
        """Those of its layers, which include folded convolutions that no model holds."""
        layers = (call.operation for stage in self.stages for call in stage.calls)
        found = (v for layer in layers for v in getattr(layer, "variables", []))
        return list({id(variable): variable for variable in found}.values())

    def start(self, inputs: Any) -> State:
        """Return the first stage's state, with the dtypes and ranks that the model's graph has."""
        pairs = zip(in_order(inputs, self.inputs), symbolic_tensors(self.inputs), strict=True)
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

        def go_on() -> Tensor:
            left = ops.cast(ops.nonzero(ops.logical_not(stops))[0], "int32")
            if has_feature_maps(state):
                left = ops.tile(
                    left, [ops.where(ops.equal(ops.size(left), 1), ops.minimum(count, 2), 1)]
                )
            rows = {name: gather(value, left) for name, value in state.items()}
            later = self.run_from(index + 1, rows, threshold)
            return ops.scatter_update(ops.copy(answer), left[:, None], later)

        return ops.cond(ops.all(stops), lambda: answer, go_on)


def has_feature_maps(state: State) -> bool:
    """Whether a row that is left alone in its batch should run twice over.

    Under oneDNN, TensorFlow 2.22 takes hundreds of times as long to convolve one image as two.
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
