"""Made-up rows that are saved with a model, and show on loading whether it still computes alike.

A file holds a layer's weights but not its code, which an upgrade or an edit may have changed.
"""

import dataclasses
import io
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import without_tf32
from keras_boostres._typing import Tensor
from keras_boostres.exits.blocks import Blocks, can_be_pooled, summaries_of
from keras_boostres.exits.classes import logits_of
from keras_boostres.exits.flat_graph import FlatGraph
from keras_boostres.exits.record import Plan, Record
from keras_boostres.exits.rows import Arrays
from keras_boostres.graphs import equivalence
from keras_boostres.graphs.generated_rows import vocabularies_of
from keras_boostres.graphs.replay import run_calls, symbolic_tensors

# These allow for another backend's rounding, relative to the largest number of a row.
_TOLERANCE = 0.01
_HALF_PRECISION_TOLERANCE = 0.1


def make_probe(model: keras.Model, record: Record) -> bytes:
    """Return an .npz file of the rows, their logits and each exit's summary of them."""
    graph, _, summaries = record.blocks.with_summaries(model)
    inputs = symbolic_tensors(graph.inputs)

    def run(rows: Arrays) -> Arrays:
        probe = {f"input_{i}": rows[x.name] for i, x in enumerate(inputs)}
        output, *found = _values_of([graph.output, *summaries], graph, probe)
        named = {f"summary_{i}": summary for i, summary in enumerate(found)}
        return probe | named | {"logits": logits_of(output, record.meaning)}

    batches = equivalence.accepted_batches(run, inputs, None, vocabularies_of(model, inputs))
    # The second batch has a padded row among its others.
    file = io.BytesIO()
    for batch in list(itertools.islice(batches, 2))[-1:]:
        arrays: Any = {
            n: x.astype(str) if x.dtype == object else x for n, x in batch.expected.items()
        }
        np.savez_compressed(file, **arrays)
    return file.getvalue()


def checked_by_probe(content: bytes, model: keras.Model, record: Record) -> Record:
    """Return the record with its exits where they now are, or with none if the model changed."""
    probe = dict(np.load(io.BytesIO(content)))
    blocks = record.blocks
    graph, tensors = blocks.graph_of(model)
    is_half = equivalence.is_half_precision(model)
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE

    def is_same(name: str, values: np.ndarray) -> bool:
        return not equivalence.first_difference({name: probe[name]}, {name: values}, tolerance)

    # Code that was only rearranged may have moved an exit, so every tensor is the second choice.
    for addresses in (blocks.ends[:-1], tensors):
        usable = {
            id(tensors[a]): a for a in addresses if a in tensors and can_be_pooled(tensors[a])
        }
        summaries = summaries_of([tensors[address] for address in usable.values()], graph)
        output, *values = _values_of([graph.output, *summaries], graph, probe)
        found = dict(zip(usable.values(), values, strict=True))
        ends = []
        for index, stored in enumerate(blocks.ends[:-1]):
            choices = [address for address in (stored, *found) if address in found]
            ends += [each for each in choices if is_same(f"summary_{index}", found[each])][:1]
        if len(ends) == len(blocks.ends[:-1]) and is_same(
            "logits", logits_of(output, record.meaning)
        ):
            return dataclasses.replace(
                record, blocks=Blocks(blocks.opened, (*ends, *blocks.ends[-1:]))
            )
    warnings.warn(
        f"The layers of {model.name!r} no longer compute what they did when it was saved, so "
        "every row now runs the whole model. Pass it to `kb.early_exit` again.",
        stacklevel=2,
    )
    whole = Blocks(opened=(), ends=blocks.ends[-1:])
    return Record(record.meaning, whole, Plan(), record.batch_size)


@without_tf32()
def _values_of(tensors: Sequence[Tensor], graph: FlatGraph, probe: Arrays) -> list[Any]:
    known = [
        (x, ops.convert_to_tensor(probe[f"input_{i}"], x.dtype))
        for i, x in enumerate(symbolic_tensors(graph.inputs))
    ]
    values = run_calls(graph.calls_for(tensors), known, tensors)
    return [ops.convert_to_numpy(ops.cast(x, "float32")) for x in values]
