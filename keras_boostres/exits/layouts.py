"""Lays a model out with its exits: to run, to measure each block, or to stop at a fixed depth."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_boostres._backend.keras_internals import graph_of
from keras_boostres._outputs import Logits, OutputMeaning
from keras_boostres._typing import Tensor
from keras_boostres.exits.blocks import READ_OUTS, Blocks, read_outs
from keras_boostres.exits.cascade import Cascade
from keras_boostres.exits.flat_graph import FlatGraph
from keras_boostres.exits.layers import Exit, FirstInput
from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.replay import calls_between, ids_of
from keras_boostres.layers.image_input import share_class_names

# The stages of `block_by_block` alternate between these two kinds.
BLOCKS = slice(0, None, 2)
READINGS = slice(1, None, 2)


def count_read_outs(model: keras.Model) -> int:
    """Return the number of a shared head's read-outs, or raise an error if there is none."""
    if not graph_of(model) or not (found := read_outs(READ_OUTS.graph_of(model)[0])):
        raise ValueError(
            "Pass `data`, some unlabelled rows to make exits from. Without it, early_exit takes a "
            "model with a shared head, such as kb.zoo.resnet20_shared() or "
            f"kb.boostify(model, shared_head=True). Received: {model!r}."
        )
    return len(found)


def with_exits(
    model: keras.Model,
    blocks: Blocks,
    exits: Sequence[Exit],
    kept: Sequence[int],
    meaning: OutputMeaning,
    *,
    follow_training: bool = False,
) -> Cascade:
    """Return a stage for each of the `kept` exits, and one for the rest of the model.

    In int8 the stages end at the last kept exit. Rows that pass it run the whole float32 model.
    """
    graph, _, readings = _readings(model, blocks, meaning)
    readings.append([graph.output])
    results = []
    for index in kept:
        answer, score = exits[index](*readings[index]) if exits else readings[index]
        results.append([ops.cast(answer, graph.output.dtype), score])
    if not exits or not exits[-1].is_last:
        results.append([graph.output])
    return Cascade.cut(graph, results, follow_training=follow_training)


def block_by_block(model: keras.Model, blocks: Blocks, meaning: OutputMeaning) -> Cascade:
    """Return stages that alternate between a block and its reading, so that each is timed alone."""
    graph, outputs, readings = _readings(model, blocks, meaning)
    pairs = zip(outputs, readings, strict=True)
    results = [each for output, reading in pairs for each in ([output], reading)]
    cascade = Cascade.cut(graph, [*results, [graph.output]])
    for stage in cascade.stages[BLOCKS][:-1]:
        stage.results = []  # A block's whole output is too large to keep.
    return cascade


def _readings(
    model: keras.Model, blocks: Blocks, meaning: OutputMeaning
) -> tuple[FlatGraph, list[Tensor], list[list[Tensor]]]:
    """Return the graph, each early block's output, and what is read from that output.

    A fitted exit reads a summary. A shared head gives an answer, whose score is its confidence.
    """
    graph, outputs, summaries = blocks.with_summaries(model)
    if blocks != READ_OUTS:
        return graph, outputs, [[summary] for summary in summaries]
    early = read_outs(graph)[:-1]
    readings = [[y, ops.max(meaning.class_probabilities(y), axis=1)] for _, y in early]
    return graph, [features for features, _ in early], readings


def ending_in(exit: Exit, index: int, model: keras.Model, blocks: Blocks) -> keras.Model:
    """Return an ordinary functional model that ends in the exit at this position."""
    model = copied(model)  # Its layers may be renamed.
    graph, _, summaries = blocks.with_summaries(model)
    features = summaries[index]
    features = copied(exit.similarities)(features) if exit.similarities else features
    read = ids_of([call.arguments for call in calls_between(graph.inputs, features)])
    if unread := [x for x in keras.tree.flatten(graph.inputs) if id(x) not in read]:
        features = FirstInput()([features, *unread])
    head = keras.layers.Dense(exit.units, exit.meaning.applied, dtype="float32", name="exit")
    output = head(features)
    head.set_weights([exit.kernel, exit.bias])
    if exit.meaning.applied == "linear":
        output = Logits(exit.meaning.activation)(output)
    shorter = graph.model_up_to(output, model.name)
    share_class_names(model, shorter)
    return shorter
