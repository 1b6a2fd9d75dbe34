"""Copies a model, finds its blocks and its padding, and checks each against the model's answers."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import graph_of, has_graph, layers_within
from keras_boostres._outputs import OutputMeaning
from keras_boostres.exits.blocks import READ_OUTS, Blocks, find_blocks
from keras_boostres.exits.cascade import Cascade
from keras_boostres.exits.classes import logits_of
from keras_boostres.exits.layouts import READINGS, block_by_block, count_read_outs
from keras_boostres.exits.padding import Padding, find_paddings
from keras_boostres.exits.rows import Arrays, Batches, as_state, selected
from keras_boostres.graphs import equivalence
from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.generated_rows import spread
from keras_boostres.graphs.replay import (
    has_text_preprocessor,
    new_inputs,
    symbolic_tensors,
    with_preprocessing,
)
from keras_boostres.layers.image_input import share_class_names

_CHECKED_ROWS = 3


def snapshot(
    source: keras.Model, blocks: Sequence[keras.Layer | str] | None, data: Batches, in_float32: bool
) -> tuple[keras.Model, list[keras.Layer] | None]:
    """Return a functional copy, which later training cannot change, and the copy's `blocks`."""
    named = None if blocks is None else [_layer_of(source, block) for block in blocks]
    whole = source if has_text_preprocessor(source) else with_preprocessing(source)
    both: Any = (whole, named)
    model, named = copied(both, in_float32=in_float32)
    if not has_graph(model):  # It has a `call` of its own.
        inputs = new_inputs(model) if graph_of(model) else data.symbolic_inputs()
        model = keras.Model(inputs, model(inputs), name=model.name)
    share_class_names(source, model)
    return model, named


def _layer_of(model: keras.Model, block: keras.Layer | str) -> keras.Layer:
    found = [layer for layer in layers_within(model) if block is layer or block == layer.name]
    if len(found) != 1:
        raise ValueError(
            f"Each of `blocks` must be one layer of {model.name!r}, or its name. "
            f"Received: {block!r}, which matches {len(found)}."
        )
    return found[0]


def checked_blocks(
    model: keras.Model, named: list[keras.Layer] | None, meaning: OutputMeaning, rows: Arrays
) -> Blocks:
    """Return the blocks after which a row can stop, once their stages answer as the model."""
    rows = spread(rows, _CHECKED_ROWS)
    try:
        blocks = find_blocks(model, named, after_attention=True)
        _check_stages(model, cascade := block_by_block(model, blocks, meaning), rows)
    except equivalence.ConversionError:  # A transformer block computes otherwise when it is opened.
        blocks = find_blocks(model, named, after_attention=False)
        _check_stages(model, cascade := block_by_block(model, blocks, meaning), rows)

    # No row can stop where a tensor is handed on that does not have one row for each input.
    state = keras.tree.map_structure(keras.ops.convert_to_tensor, selected(rows, [0, 0]))
    is_usable = []
    for stage in cascade.stages[:-1]:
        results, state = stage(state)
        is_usable.append(all(len(x) == 2 for x in [*results, *state.values()]))
    ends = [
        end for end, usable in zip(blocks.ends, [*is_usable[READINGS], True], strict=True) if usable
    ]
    return dataclasses.replace(blocks, ends=tuple(ends))


def ignored_paddings(
    model: keras.Model, meaning: OutputMeaning, rows: Arrays
) -> tuple[Padding, ...]:
    """Return the paddings that the model ignores, in float32, whose rounding hides no effect."""
    exact = equivalence.in_float32(model)
    inputs = new_inputs(exact)

    def run(batch: Arrays) -> np.ndarray:
        tensors = [keras.ops.convert_to_tensor(each) for each in batch.values()]
        outputs = exact(keras.tree.pack_sequence_as(inputs, tensors), training=False)
        return logits_of(keras.ops.convert_to_numpy(keras.tree.flatten(outputs)[0]), meaning)

    with warnings.catch_warnings(action="ignore"):  # Keras warns of attention over one token.
        return find_paddings(run, symbolic_tensors(inputs), rows)


def check_read_outs(model: keras.Model, meaning: OutputMeaning) -> None:
    """Raise an error unless the model has a shared head whose read-outs can serve as exits."""
    count_read_outs(model)
    if meaning.activation == "sigmoid" and model.outputs[0].shape[1] > 1:
        raise ValueError("`confidence` needs one class a row, and this model has several labels.")
    _check_stages(model, block_by_block(model, READ_OUTS, meaning), None)


def _check_stages(model: keras.Model, cascade: Cascade, rows: Arrays | None) -> None:
    """Raise an error unless the last stage gives the model's own answers."""
    inputs = new_inputs(model)

    def whole(x: Any, training: bool) -> Any:
        return keras.tree.flatten(model(x, training=training))[0]

    def last_stage(x: Any, training: bool) -> Any:
        return cascade.run_through(as_state(x, inputs, keras.ops.convert_to_tensor))[-1][0]

    specs = symbolic_tensors(inputs)
    sample = rows and {x.name: each for x, each in zip(specs, rows.values(), strict=True)}
    source = equivalence.runner_of(whole, inputs)
    reference = equivalence.Reference(source, tolerance=equivalence.tolerance_for(model))
    reference.with_batches(specs, sample).check(
        equivalence.runner_of(last_stage, inputs),
        "The model, cut into stages,",
        "Name other layers in `blocks`, or make the blocks layers of a functional model.",
    )
