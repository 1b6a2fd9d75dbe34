"""Writes an early-exit model as one LiteRT file, which needs nothing but the interpreter."""

from collections.abc import Callable, Sequence

import numpy as np

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.exits import litert, quantisation
from keras_boostres.exits.layers import Exit
from keras_boostres.exits.layouts import with_exits
from keras_boostres.exits.padding import trimmed
from keras_boostres.exits.rows import Arrays, State
from keras_boostres.exits.runners import Runners
from keras_boostres.graphs.equivalence import Reference
from keras_boostres.graphs.generated_rows import count_rows, vocabularies_of
from keras_boostres.graphs.replay import symbolic_tensors


def checked_file(
    runners: Runners,
    int8_exits: Sequence[Exit],
    outputs: Callable[[Tensor], dict[str, Tensor]],
) -> bytes:
    """Return the file, once it has been seen to answer as `runners` do.

    Args:
        runners: The model with its float32 exits.
        int8_exits: The int8 exits, or none for a file in float32.
        outputs: Names the outputs that are served for a batch of answers.
    """
    from keras_boostres.serving.litert import runner_of_file

    inputs = symbolic_tensors(runners.inputs)
    answer = _row_by_row(runners, int8_exits) if int8_exits else runners.in_graph

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        return outputs(answer({f"{index}": x for index, x in enumerate(tensors)}))

    specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, x.name) for x in inputs]
    function = tf.function(serve, input_signature=specs, autograph=False)
    content = litert.converted(
        [runners.model, *(int8_exits or runners.exits)], {"serving_default": function}
    )
    content = quantisation.quantised(content) if int8_exits else content

    def predicted(rows: Arrays) -> Arrays:
        answers = runners.predict([[rows[x.name] for x in inputs]], count_rows(rows))
        return {"probabilities": np.asarray(outputs(tf.constant(answers))["probabilities"])}

    reference = Reference(predicted)
    reference = reference.with_batches(specs, vocabularies=vocabularies_of(runners.model, inputs))
    reference.check(runner_of_file(content), "The LiteRT file", "Export a SavedModel.")
    return content


def _row_by_row(runners: Runners, exits: Sequence[Exit]) -> Callable[[State], Tensor]:
    """Return a graph function that takes each row through int8 and, if it must, float32."""
    model, record = runners.model, runners.record
    plan = record.plan_in_use
    whole = with_exits(model, record.blocks, (), (), record.meaning)
    cascade = quantisation.for_int8(
        with_exits(model, record.blocks, exits, plan.kept, record.meaning)
    )

    def answer_row(row: State) -> Tensor:
        def fallback() -> Tensor:
            return quantisation.unquantised(whole.run_through, row)[-1][0]

        return cascade.run(row, plan.threshold, shrinks=False, fallback=fallback)

    def answer_batch(batch: State) -> Tensor:
        def add_row(index: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
            # LiteRT gathers a row at once, where it would slice it cell by cell.
            row = trimmed({n: tf.gather(x, [index]) for n, x in batch.items()}, record.paddings)
            # This slice cuts nothing. It tells LiteRT that the loop's shapes change as it runs.
            answer = answer_row(row)[: index + 1]
            return index + 1, tf.concat([answers, answer], axis=0)

        return tf.while_loop(
            lambda index, _: index < tf.shape(batch["0"])[0],
            add_row,
            (tf.constant(0), tf.zeros((0, exits[-1].units))),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, exits[-1].units])),
        )[1]

    return answer_batch
