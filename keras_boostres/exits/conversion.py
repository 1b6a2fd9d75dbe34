"""`kb.early_exit`, which turns a trained classifier and unlabelled rows into a faster one."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import loss_and_metrics
from keras_boostres._checks import check_choice, check_integer, check_number
from keras_boostres._outputs import OutputMeaning, required_meaning
from keras_boostres.exits import litert, preparation
from keras_boostres.exits.blocks import READ_OUTS
from keras_boostres.exits.calibration import Limit
from keras_boostres.exits.layouts import block_by_block, count_read_outs, with_exits
from keras_boostres.exits.model import EarlyExit
from keras_boostres.exits.planning import MIN_SPEEDUP, Planner
from keras_boostres.exits.quantisation import require_int8
from keras_boostres.exits.record import Plan, Record
from keras_boostres.exits.rows import DEFAULT_BATCH_SIZE
from keras_boostres.exits.sampling import UserRows
from keras_boostres.exits.scheduler import RowScheduler, Scheduler
from keras_boostres.graphs.replay import new_inputs

DEFAULT_CONFIDENCE = 0.95


def early_exit(
    model: keras.Model,
    confidence: float | None = None,
    *,
    data: Any = None,
    max_disagreement: float | None = None,
    validation_data: Any = None,
    max_accuracy_loss: float | None = None,
    blocks: Sequence[keras.Layer | str] | None = None,
    precision: str = "float32",
    activation: str | None = None,
    batch_size: int | None = None,
    verbose: int = 1,
) -> keras.Model:
    """Make a trained classifier faster, by stopping each row at the first block that suffices.

    One pass over `data` fits a small exit after each block to the model's own answers. Other rows
    then set one threshold, so that with 95% confidence at most `max_disagreement` of rows like them
    get another class than the model gives. Padding that the model ignores is cut, and whatever
    costs more time than it saves is dropped. A row that does not stop gets the model's own answer,
    and no answer depends on the rest of its batch.

    Copies of a row count once. Augmented or jittered copies are no new rows either, but they cannot
    be told from new ones, so leave them out.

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
        precision: With "int8", rows run through int8 blocks, and those still in doubt at the end
            run again in float32. It needs `data`, and the extra `litert`.
        activation: "softmax" or "sigmoid", for logits whose kind the model does not declare.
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
    check_choice("precision", precision, ["float32", "int8"])
    check_integer("batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    has_limit = max_disagreement is not None or max_accuracy_loss is not None
    has_rows = data is not None or validation_data is not None
    if confidence is not None and (has_limit or has_rows):
        raise ValueError("Pass `confidence`, or rows and a limit to choose it by, but not both.")
    needs_data = blocks is not None or precision == "int8" or (has_limit and not has_rows)
    if needs_data and data is None:
        raise ValueError("`blocks`, int8 and the limits need `data`: some unlabelled rows.")
    if precision == "int8":
        require_int8()
    meaning = required_meaning(model, activation)
    source = model.model if isinstance(model, EarlyExit) else model

    if has_rows:
        limit = Limit.from_arguments(max_disagreement, max_accuracy_loss, data is not None)
        if limit.uses_labels and validation_data is None:
            raise ValueError("`max_accuracy_loss` needs labelled rows in `validation_data`.")
        rows = UserRows(source, data, validation_data, batch_size, limit, verbose)
        if data is None:
            fast = _with_calibrated_read_outs(source, meaning, rows)
        else:
            fast = _with_fitted_exits(source, meaning, blocks, precision, rows)
    else:
        fast = _with_confidence(source, meaning, confidence, batch_size or DEFAULT_BATCH_SIZE)
    if model.compiled:  # Keras cannot load a model that was compiled without an optimiser.
        fast.compile("sgd", **loss_and_metrics(model))
    return fast


def _with_confidence(
    model: keras.Model, meaning: OutputMeaning, confidence: float | None, batch_size: int
) -> EarlyExit:
    confidence = DEFAULT_CONFIDENCE if confidence is None else confidence
    check_number("confidence", confidence, 0, 1, ends="[]")
    preparation.check_read_outs(model, meaning)
    plan = Plan(tuple(range(count_read_outs(model) - 1)), confidence)
    fast = EarlyExit(model, Record(meaning, READ_OUTS, plan, batch_size))
    fast.runners()
    return fast


def _with_calibrated_read_outs(
    model: keras.Model, meaning: OutputMeaning, rows: UserRows
) -> EarlyExit:
    preparation.check_read_outs(model, meaning)
    paddings = preparation.ignored_paddings(
        model, meaning, rows.first.first_rows(new_inputs(model))
    )
    scheduler = Scheduler.of(block_by_block(model, READ_OUTS, meaning), model.variables, paddings)
    planner = Planner(rows, new_inputs(model), meaning, {"float32": scheduler})
    plan = planner.plan_read_outs()
    fast = EarlyExit(model, Record(meaning, READ_OUTS, plan, rows.first.size, paddings))
    fast.seal()
    return fast


def _with_fitted_exits(
    source: keras.Model,
    meaning: OutputMeaning,
    named: Sequence[keras.Layer | str] | None,
    precision: str,
    rows: UserRows,
) -> EarlyExit:
    model, layers = preparation.snapshot(source, named, rows.first, in_float32=precision == "int8")
    first_rows = rows.first.first_rows(new_inputs(model))
    blocks = preparation.checked_blocks(model, layers, meaning, first_rows)
    if len(blocks.ends) < 2 and precision == "float32":  # int8 has its fallback all the same.
        raise ValueError(
            f"Early exit needs two blocks or more, and {model.name!r} seems to be one. It looks "
            "for residual additions, and for custom layers or nested models that repeat. Name the "
            "layers after which a row may stop, as in `blocks=['block1', 'block2']`, or pass "
            "precision='int8'."
        )
    paddings = preparation.ignored_paddings(model, meaning, first_rows)
    cascade = block_by_block(model, blocks, meaning)
    schedulers = {"float32": Scheduler.of(cascade, model.variables, paddings)}
    if precision == "int8":
        content = litert.convert_stages([model], cascade, first_rows)
        schedulers["int8"] = RowScheduler(litert.load_stages(content), paddings)

    planner = Planner(rows, new_inputs(model), meaning, schedulers)
    float32 = planner.plan_fitted_exits("float32")
    record = Record(meaning, blocks, float32.plan, rows.first.size, paddings)
    int8_exits = []
    int8_stages = b""
    if precision == "int8":
        int8 = planner.plan_fitted_exits("int8")
        pays = MIN_SPEEDUP * int8.seconds < float32.seconds
        record = dataclasses.replace(record, int8_plan=int8.plan if pays else Plan())
        if pays:  # The blocks between two exits now become one stage.
            int8_exits = int8.layers
            cascade = with_exits(model, blocks, int8_exits, int8.plan.kept, meaning)
            int8_stages = litert.convert_stages([model, *int8_exits], cascade, first_rows)

    if not record.plan_in_use.kept:
        warnings.warn(
            f"No exit of {source.name!r} saves enough time at {rows.limit.argument}="
            f"{rows.limit.share}, so no row stops early. More rows or a larger limit may help.",
            stacklevel=3,
        )
    fast = EarlyExit(model, record, float32.layers, int8_exits, name=f"{source.name}_early_exit")
    fast.seal(int8_stages)
    return fast
