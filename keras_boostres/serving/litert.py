"""Converts a serving function to a LiteRT file, and checks the file in LiteRT's interpreter."""

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_boostres._backend import require
from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._outputs import OutputMeaning
from keras_boostres.graphs.equivalence import (
    Batch,
    Reference,
    Rows,
    Runner,
    answer_to,
    overall_difference,
)
from keras_boostres.graphs.generated_rows import count_rows, spread
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.serving.litert_forms import in_litert_forms
from keras_boostres.serving.saved_model import write_saved_model

_CHECKED_ROWS = 64
_CALIBRATION_ROWS = 500
# This bounds the root mean square error, relative to that of the outputs themselves.
_INT8_TOLERANCE = 0.25
_ADVICE = "Export a SavedModel, or try ONNX."
_INT8_ADVICE = "Export it without `sample_data`, in float32."


def interpreter(content: bytes, **options: Any) -> Any:
    """Return LiteRT's interpreter for the bytes of a file."""
    require("ai_edge_litert", "LiteRT needs ai-edge-litert", "'keras-boostres[litert]'")
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=content, **options)


def runner_of_file(content: bytes) -> Runner:
    """Return a function that sends rows to a file's one signature."""
    signature = interpreter(content).get_signature_runner()
    return lambda rows: signature(**rows)


def float32_file(model: keras.Layer, function: Any, reference: Reference) -> bytes:
    """Convert a `tf.function` of `model`, which has an input signature."""
    with converter_of(model, {"serving_default": function}) as converter:
        content = converter.convert()
        runner = runner_of_file(content)
    reference.check(runner, "The LiteRT file", _ADVICE)
    return content


def int8_file(
    model: keras.Layer,
    function: Any,
    reference: Reference,
    sample: Rows,
    meaning: OutputMeaning | None,
) -> bytes:
    """Convert with weights and activations in int8. It clips, so only `sample` is checked."""
    if any(isinstance(each, TreeEnsemble) for each in layers_within(model)):
        raise ValueError(f"int8 would move rows across the trees' thresholds. {_INT8_ADVICE}")
    rows = spread(sample, _CHECKED_ROWS)
    calibration = spread(sample, _CALIBRATION_ROWS)
    batches = [Batch("`sample_data`", rows, reference.answer(rows))]
    with converter_of(model, {"serving_default": function}) as converter:
        holed = _accepted(_with_gaps(rows), reference) if _tests_for_nan(function) else None
        content = _quantised(converter, calibration, holed)
        runner = runner_of_file(content)
    if holed:
        batches.append(Batch("`sample_data` with NaN", holed, reference.answer(holed)))
    quantised = dataclasses.replace(
        reference, batches=batches, tolerance=_INT8_TOLERANCE, compare=overall_difference
    )
    quantised.check(runner, "The int8 file", _INT8_ADVICE)
    if meaning:
        _warn_of_changed_classes(reference.run, runner, calibration, meaning)
    return content


@contextlib.contextmanager
def converter_of(
    model: keras.Layer, functions: Mapping[str, Any], advice: str = _ADVICE
) -> Iterator[tf.lite.TFLiteConverter]:
    """Yield a converter of `tf.function`s, by name. Its pages of errors become one sentence."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*tf.lite.Interpreter is deprecated")
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        with in_litert_forms(model):
            write_saved_model(model, functions, Path(folder))
        try:
            yield tf.lite.TFLiteConverter.from_saved_model(folder, list(functions))
        except OSError:
            raise
        except Exception as error:  # The converter's errors share no base class.
            lacking = {each.operator.name for each in getattr(error, "errors", [])} - {""}
            reason = " ".join(str(error).split())[:300]
            if lacking:
                reason = f"it lacks {', '.join(sorted(lacking))} as the model uses it."
            raise ValueError(f"LiteRT cannot run this model: {reason} {advice}") from error


def _quantised(converter: tf.lite.TFLiteConverter, calibration: Rows, holed: Rows | None) -> bytes:
    """Convert to int8, which has no NaN, except for the ops that a NaN of `holed` passes."""

    def representative_rows() -> Iterator[Rows]:
        # The rows with gaps give a range to whatever indicates a missing value.
        for each in filter(None, [calibration, holed]):
            yield from _batches_of(each, 1)

    in_float = _tensors_with_nan(converter.convert(), holed) if holed else []
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = representative_rows
    if not in_float:
        return converter.convert()
    options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=in_float)
    debugger = tf.lite.experimental.QuantizationDebugger(
        converter=converter, debug_dataset=representative_rows, debug_options=options
    )
    return debugger.get_nondebug_quantized_model()


def _warn_of_changed_classes(
    source: Runner, result: Runner, sample: Rows, meaning: OutputMeaning
) -> None:
    def classes(run: Runner, rows: Rows) -> np.ndarray:
        outputs = run(rows)
        # A sigmoid, or the only output of a dictionary, may be served under another name.
        values = outputs["probabilities"] if len(outputs) > 1 else next(iter(outputs.values()))
        chosen = values > 0.5 if meaning.activation == "sigmoid" else values.argmax(-1)
        return chosen.reshape(len(chosen), -1)

    changed = sum(
        (classes(source, rows) != classes(result, rows)).any(axis=1).sum()
        for rows in _batches_of(sample, _CHECKED_ROWS)
    )
    if changed:
        warnings.warn(
            f"int8 changed the class of {changed} of {count_rows(sample)} rows of `sample_data` "
            f"({changed / count_rows(sample):.1%}). To bound that share, export "
            "`kb.early_exit(model, data=x, precision='int8')`.",
            stacklevel=7,
        )


def _batches_of(rows: Rows, size: int) -> Iterator[Rows]:
    for start in range(0, count_rows(rows), size):
        yield {name: values[start : start + size] for name, values in rows.items()}


def _with_gaps(rows: Rows) -> Rows:
    """Put NaN in about one cell of each row of floats, so that every column has one."""
    holed = {name: values.copy() for name, values in rows.items()}
    tables = [x.reshape(len(x), -1) for x in holed.values() if x.dtype.kind == "f"]
    columns = [table[:, index] for table in tables for index in range(min(table.shape[1], 4096))]
    for turn in range(max(len(columns), count_rows(rows)) if columns else 0):
        columns[turn % len(columns)][turn % count_rows(rows)] = np.nan
    return holed


def _accepted(rows: Rows, reference: Reference) -> Rows | None:
    """Return the rows for which the source has a number in every output, if there are any."""
    if not (outputs := answer_to(reference.answer, rows)):
        return None
    is_kept = np.ones(count_rows(rows), bool)
    for values in outputs.values():
        if values.dtype.kind == "f" and values.shape[:1] == is_kept.shape:
            is_kept &= np.isfinite(values).reshape(len(values), -1).all(axis=1)
    return {name: values[is_kept] for name, values in rows.items()} if is_kept.any() else None


def _tests_for_nan(function: Any) -> bool:
    """Return whether the graph has an op that a model reads missing values with."""
    graph = function.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return any(
        node.op in ("IsNan", "IsFinite") or (node.op.endswith("Equal") and len({*node.input}) == 1)
        for node in nodes
    )


def _tensors_with_nan(content: bytes, rows: Rows) -> list[str]:
    """Return the names of the tensors that hold NaN when a float32 file runs on the rows."""
    runtime = interpreter(content, experimental_preserve_all_tensors=True)
    runtime.get_signature_runner()(**rows)
    names = []
    for tensor in runtime.get_tensor_details():
        with contextlib.suppress(ValueError):  # A kernel's scratch tensor cannot be read.
            if (
                tensor["dtype"] == np.float32
                and np.isnan(runtime.get_tensor(tensor["index"])).any()
            ):
                names.append(tensor["name"])
    return names
