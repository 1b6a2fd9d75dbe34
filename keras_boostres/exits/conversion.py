"""`kb.early_exit`, which turns a trained classifier and unlabelled rows into a faster one."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import graph_of, layers_within
from keras_boostres._outputs import is_classifier
from keras_boostres.exits.blocks import Address, find_blocks, with_summaries
from keras_boostres.exits.calibration import CONFIDENCES, Limit, classes_of
from keras_boostres.exits.cascade import Cascade, Scheduler
from keras_boostres.exits.fitting import MIN_FITTING_ROWS, fit_exits
from keras_boostres.exits.models import EarlyExit, FittedEarlyExit
from keras_boostres.exits.rows import Batches, StageOutputs, collect_outputs
from keras_boostres.graphs import equivalence
from keras_boostres.graphs.copies import Copier
from keras_boostres.graphs.replay import (
    has_graph,
    has_text_preprocessor,
    new_inputs,
    with_preprocessing,
)
from keras_boostres.layers.image_input import share_class_names

DEFAULT_CONFIDENCE = 0.95
CALIBRATION_SHARE = 0.4  # of `data`, when there is no `validation_data`
_REGRESSION_LOSSES = ("mse", "mae", "mape", "mean", "huber", "log_cosh", "poisson")


def early_exit(
    model: keras.Model,
    confidence: float | None = None,
    *,
    data: Any = None,
    max_disagreement: float | None = None,
    validation_data: Any = None,
    max_accuracy_loss: float | None = None,
    blocks: Sequence[keras.Layer | str] | None = None,
    batch_size: int | None = None,
    verbose: int = 1,
) -> keras.Model:
    """Make a trained classifier faster, by stopping each row at the first block that suffices.

    One pass over `data` fits a small exit after each block to the model's own answers. Other rows
    then set one threshold, so that with 95% confidence at most `max_disagreement` of rows like them
    get another class than the model gives. Exits that cost more time than they save are dropped. A
    row that does not stop gets the model's own answer, and no answer depends on the rest of its
    batch.

    Args:
        model: A classifier with one output: a softmax, sigmoids or logits. It is left unchanged.
        confidence: This is for a model with a shared head, whose read-outs serve as exits when
            there is no `data`. A row stops at the first read-out that gives a class a higher
            probability than this. Defaults to 0.95, unless `validation_data` is there to choose it.
        data: Unlabelled rows: arrays, a dict or list of them, or a dataset of batches. A limit of
            1% needs 399 rows, and a few thousand give more speed.
        max_disagreement: The share of rows that may change class. Defaults to 0.01 with `data`.
        validation_data: Rows to set the threshold on, in place of a part of `data`. With
            `max_accuracy_loss` they need labels, as `(x, y)` or in a dataset.
        max_accuracy_loss: The share of rows that may lose a right answer, as a limit in place of
            `max_disagreement`. Without `data` it defaults to 0.005, which is half a point.
        blocks: The layers, or their names, after which a row may stop. By default these are the
            residual additions and the layers of a kind that repeats.
        batch_size: The number of rows in a batch, for arrays. Exits are timed at this size.
            Defaults to 32.
        verbose: 0 hides the progress bar.

    Returns:
        A Keras model that predicts, evaluates, saves and exports. Its `exit_stages(x)` gives the
        block at which each row stops, its `report(x)` measures the gain, and `kb.truncate` cuts it
        to a fixed depth.

    Example:
        ```py
        fast = kb.early_exit(model, data=unlabelled_rows, max_disagreement=0.01)
        probabilities = fast.predict(new_rows)
        fast.report(new_rows)
        ```

    Reference: Jazbec and others, "Fast yet Safe: Early-Exiting with Risk Control", 2024.
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"early_exit takes a Keras model. Received: {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"early_exit takes a trained model, and {model.name!r} is not yet built.")
    has_limit = max_disagreement is not None or max_accuracy_loss is not None
    if confidence is not None and (has_limit or data is not None or validation_data is not None):
        raise ValueError("Pass `confidence`, or rows and a limit to choose it by, but not both.")
    if data is None and (blocks is not None or (has_limit and validation_data is None)):
        raise ValueError("`blocks` and the limits need `data`: some unlabelled rows.")
    if data is None and validation_data is None:
        return _with_shared_head(model, DEFAULT_CONFIDENCE if confidence is None else confidence)

    limit = Limit.from_arguments(max_disagreement, max_accuracy_loss, has_data=data is not None)
    held_out = None
    if validation_data is not None:
        held_out = Batches.from_data(validation_data, model, batch_size)
        limit.check_rows("validation_data", held_out.rows)
        if data is None:
            return _with_calibrated_confidence(model, held_out, limit, verbose)
    elif limit.uses_labels:
        raise ValueError("`max_accuracy_loss` needs labelled rows in `validation_data`.")
    rows = Batches.from_data(data, model, batch_size)
    return _with_fitted_exits(model, blocks, rows, held_out, limit, verbose)


def _with_shared_head(model: keras.Model, confidence: float) -> EarlyExit:
    fast = EarlyExit(model, confidence)
    _check_against(model, fast.cascade())
    return fast


def _with_calibrated_confidence(
    model: keras.Model, held_out: Batches, limit: Limit, verbose: int
) -> EarlyExit:
    fast = _with_shared_head(model, 1.0)
    batches = held_out.with_progress("Calibrating", verbose)
    seen = collect_outputs(fast.scheduler(), batches, limit.rows_needed)
    limit.check_rows("validation_data", len(seen))
    answers, scores = seen.exits()
    classes, final = (classes_of(each, fast.activation) for each in (answers, seen.outputs))
    fast.confidence, guarantee = limit.calibrate(scores, classes, final, seen.labels, CONFIDENCES)
    fast.guarantee = vars(guarantee)
    return fast


def _with_fitted_exits(
    source: keras.Model,
    blocks: Sequence[keras.Layer | str] | None,
    data: Batches,
    held_out: Batches | None,
    limit: Limit,
    verbose: int,
) -> FittedEarlyExit:
    _check_is_classifier(source)
    _check_fitting_rows(data.rows, limit, held_out is None)
    model, named = _snapshot(source, blocks, data)
    try:
        opened, ends, scheduler = _block_stages(model, named, data, after_attention=True)
    except equivalence.ConversionError:  # a transformer block computes otherwise when it is opened
        opened, ends, scheduler = _block_stages(model, named, data, after_attention=False)

    fitting, calibration = _fitting_and_calibration_rows(scheduler, data, held_out, limit, verbose)
    exits, kept, threshold, guarantee = fit_exits(fitting, calibration, limit)
    if not kept:
        warnings.warn(
            f"No exit of {source.name!r} saves more time than it costs at {limit.argument}="
            f"{limit.share}, so no row stops early. More rows or a larger limit may help.",
            stacklevel=3,
        )
    name = f"{source.name}_early_exit"
    fast = FittedEarlyExit(model, opened, ends, exits, kept, threshold, vars(guarantee), name=name)
    fast.prepare()
    return fast


def _fitting_and_calibration_rows(
    scheduler: Scheduler, data: Batches, held_out: Batches | None, limit: Limit, verbose: int
) -> tuple[StageOutputs, StageOutputs]:
    """Run the rows through every block. Without `held_out`, a part of `data` calibrates."""
    min_kept = 3 * limit.rows_needed  # so that sampling never leaves too few to calibrate on
    batches = data.with_progress("Reading each block's output", verbose)
    seen = collect_outputs(scheduler, batches, min_kept)
    _check_fitting_rows(len(seen), limit, held_out is None)
    if held_out is None:
        share = min(round(CALIBRATION_SHARE * len(seen)), len(seen) - MIN_FITTING_ROWS)
        split = max(share, limit.rows_needed)
        return seen[split:], seen[:split]
    batches = held_out.with_progress("Reading the calibration rows", verbose)
    calibration = collect_outputs(scheduler, batches, min_kept)
    limit.check_rows("validation_data", len(calibration))
    return seen, calibration


def _block_stages(
    model: keras.Model, blocks: list[keras.Layer] | None, data: Batches, after_attention: bool
) -> tuple[list[str], list[Address], Scheduler]:
    """Return what `find_blocks` does, and stages that have been checked against the model.

    The stages alternate between a block and its summary, so that each is timed alone.
    """
    opened, ends = find_blocks(model, blocks, after_attention=after_attention)
    graph, outputs, summaries = with_summaries(model, opened, ends)
    results = [[x] for pair in zip(outputs, summaries, strict=True) for x in pair]
    results.append([graph.output])
    cascade = Cascade.cut(graph.inputs, graph.calls_for(results), results, range(len(results)))
    for stage in cascade.stages[:-1:2]:
        stage.results = []  # a block's whole output is too large to keep
    _check_against(model, cascade, data.first_rows())
    return opened, ends, Scheduler(cascade, model.variables)


def _snapshot(
    source: keras.Model, blocks: Sequence[keras.Layer | str] | None, data: Batches
) -> tuple[keras.Model, list[keras.Layer] | None]:
    """Return a functional copy, which later training cannot change, and the copy's `blocks`."""
    copier = Copier()
    model = copier(source if has_text_preprocessor(source) else with_preprocessing(source))
    if not has_graph(model):  # it has a `call` of its own
        inputs = new_inputs(model) if graph_of(model) else data.symbolic_inputs()
        model = keras.Model(inputs, model(inputs), name=model.name)
    share_class_names(source, model)
    if blocks is None:
        return model, None
    layers, named = layers_within(source), []
    for block in blocks:
        found = [layer for layer in layers if block is layer or block == layer.name]
        if len(found) != 1:
            raise ValueError(
                f"Each of `blocks` must be one layer of {source.name!r}, or its name. "
                f"Received: {block!r}, which matches {len(found)}."
            )
        named.append(copier(found[0]))
    return model, named


def _check_fitting_rows(rows: int | None, limit: Limit, also_calibrates: bool) -> None:
    if also_calibrates:
        limit.check_rows("data", rows, MIN_FITTING_ROWS)
    elif rows is not None and rows < MIN_FITTING_ROWS:
        raise ValueError(
            f"`data` needs at least {MIN_FITTING_ROWS} rows to fit exits on. It has {rows}."
        )


def _check_is_classifier(model: keras.Model) -> None:
    """Refuse a regressor. Its output looks like a logit, so only its loss can tell."""
    loss = getattr(model, "loss", None)
    name = getattr(loss, "name", getattr(loss, "__name__", str(loss))).lower()
    is_sigmoid = getattr(model.layers[-1], "activation", None) is keras.activations.sigmoid
    if name.startswith(_REGRESSION_LOSSES) and not (is_classifier(model) or is_sigmoid):
        raise ValueError(
            f"early_exit takes a classifier, and {model.name!r} has the regression loss {name!r}."
        )


def _check_against(model: keras.Model, cascade: Cascade, sample: Any = None) -> None:
    """Raise an error unless the last stage gives the model's own answers."""
    inputs = keras.tree.flatten(cascade.inputs)
    if sample is not None:
        rows = map(keras.ops.convert_to_numpy, cascade.start(sample).values())
        sample = {x.name: values for x, values in zip(inputs, rows, strict=True)}

    def whole(x: Any, training: bool) -> Any:
        return keras.tree.flatten(model(x, training=training))[0]

    def last_stage(x: Any, training: bool) -> Any:
        return cascade.run_through(x)[-1][0]

    equivalence.check_equivalent(
        equivalence.runner_of(whole, cascade.inputs),
        equivalence.runner_of(last_stage, cascade.inputs),
        inputs,
        subject="The model, cut into stages,",
        advice="Name other layers in `blocks`, or make the blocks layers of a functional model.",
        tolerance=equivalence.tolerance_for(model),
        sample=sample,
    )
