"""Cuts a flat graph into stages, and runs them as one graph, for a direct call or an export."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from keras import ops

from keras_boostres._backend.keras_internals import Call, mask_of, with_mask
from keras_boostres._backend.ops import gather
from keras_boostres._backend.prediction import is_slow_alone
from keras_boostres._typing import Tensor
from keras_boostres.exits.flat_graph import FlatGraph
from keras_boostres.exits.rows import State
from keras_boostres.graphs.folding import fold_norms
from keras_boostres.graphs.replay import ids_of, needed_calls, run_calls, symbolic_tensors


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
    """Stages in the order in which they run. Each ends in an exit, but the last ends the model."""

    stages: list[Stage]

    @classmethod
    def cut(
        cls, graph: FlatGraph, results: Sequence[list[Tensor]], *, follow_training: bool = False
    ) -> Self:
        """Give each stage the nodes that its `results` need and that no earlier stage has run.

        Convolutions are first folded by `fold_norms`, which describes `follow_training`.
        """
        calls = fold_norms(graph.calls_for(results), results, follow_training=follow_training)
        known = symbolic_tensors(graph.inputs)
        segments = []
        for wanted in results:
            segments.append(needed_calls(calls, wanted, ids_of(known)))
            # A tensor without a row for each input, such as a table of positions, cannot be
            # thinned out with the others, so each stage that needs it computes it again.
            known = known + [x for call in segments[-1] for x in call.outputs if _has_rows(x)]

        taken = symbolic_tensors(graph.inputs)
        stages = []
        for index, segment in enumerate(segments):
            later = [[c.arguments for c in each] for each in segments[index + 1 :]]
            needed = ids_of([later, results[index + 1 :]])
            held = [*taken, *(x for call in segment for x in call.outputs if _has_rows(x))]
            carried = list({id(x): x for x in held if id(x) in needed}.values())
            stages.append(Stage(taken, segment, list(results[index]), carried))
            taken = carried
        return cls(stages)

    def run_through(self, state: State) -> list[list[Tensor]]:
        """Return every stage's results, for all rows."""
        results = []
        for stage in self.stages:
            found, state = stage(state)
            results.append(found)
        return results

    def run(
        self,
        state: State,
        threshold: float,
        *,
        shrinks: bool,
        fallback: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Return each row's answer at its first exit whose score is above `threshold`.

        Args:
            state: What the first stage takes.
            threshold: The score above which a row stops.
            shrinks: Whether rows leave the batch as they stop. Otherwise the whole batch goes on
                until all have stopped, which gives the same answers and is quicker for one row.
            fallback: Answers the batch if the last stage has an exit too, and rows pass it.
        """
        (answer, *score), state = self.stages[0](state)
        if not score:
            return answer
        stops = score[0] > threshold

        def later_stages(state: State) -> Tensor:
            if fallback and len(self.stages) == 1:
                return fallback()
            return Cascade(self.stages[1:]).run(
                state, threshold, shrinks=shrinks, fallback=fallback
            )

        def go_on() -> Tensor:
            if not shrinks:
                return ops.where(stops[:, None], answer, later_stages(state))
            order = ops.argsort(ops.cast(stops, "int32"))  # The rows that go on come first.
            count = ops.sum(ops.cast(ops.logical_not(stops), "int32"))
            # A row that has stopped keeps a lone one company, where two are quicker than one.
            left = order[: ops.maximum(count, 2) if is_slow_alone(state) else count]
            later = later_stages({name: gather(x, left) for name, x in state.items()})
            positions = ops.minimum(ops.argsort(order), count - 1)
            return ops.where(stops[:, None], answer, gather(later, positions))

        return ops.cond(ops.all(stops), lambda: answer, go_on)


def _has_rows(symbolic: Tensor) -> bool:
    return symbolic.shape[:1] == (None,)
