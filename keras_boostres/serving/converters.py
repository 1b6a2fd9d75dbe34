"""Converts a serving function to an ONNX or LiteRT file, and checks the file in its runtime."""

import contextlib
import dataclasses
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres.graphs.equivalence import Batch, Rows, answer_to, overall_difference
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.serving.references import Reference, count_rows
from keras_boostres.serving.saved_model import write_saved_model

_ONNX_ADVICE = "Export a SavedModel instead."
_CHECKED_ROWS, _CALIBRATION_ROWS = 64, 500
# This bounds the root mean square error, relative to that of the outputs themselves.
_INT8_TOLERANCE = 0.25
_LITERT_ADVICE = "Export a SavedModel, or try ONNX."
_INT8_ADVICE = "Export it without `sample_data`, in float32."


def write_onnx(function: Any, reference: Reference, file: Path) -> None:
    """Write a `tf.function` that has an input signature."""
    import onnxruntime
    import tf2onnx

    outputs = {name for batch in reference.batches for name in batch.expected}
    if clashes := sorted(outputs & {spec.name for spec in function.input_signature}):
        raise ValueError(f"ONNX cannot give an input and an output one name. Rename {clashes}.")
    # tf2onnx logs a traceback for each optimisation that it skips, as it does for some einsums.
    logger = logging.getLogger("tf2onnx.optimizer")
    logger.addFilter(is_shown := lambda record: not record.exc_info)
    try:
        graph, _ = tf2onnx.convert.from_function(
            function, function.input_signature, opset=18, custom_rewriter=[_keep_selections]
        )
    finally:
        logger.removeFilter(is_shown)
    file.write_bytes(graph.SerializeToString())
    try:
        session = onnxruntime.InferenceSession(file.read_bytes(), None, ["CPUExecutionProvider"])
    except Exception as error:  # The errors of onnxruntime share no base class.
        reason = " ".join(str(error).split())[:500]
        raise ValueError(
            f"This model has no ONNX form that loads: {reason} {_ONNX_ADVICE}"
        ) from error

    def run(rows: Rows) -> Rows:
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, rows), strict=True))

    reference.check(run, "The ONNX file", _ONNX_ADVICE)


def _keep_selections(graph: Any, nodes: list[Any]) -> list[Any]:
    """Stop tf2onnx from turning `where` into products, which spread a NaN that is not chosen."""
    import onnx

    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in floats:
            node.set_attr("handles_nan", True)
    return nodes


def write_litert(
    model: keras.Layer, function: Any, reference: Reference, file: Path, sample: Rows | None
) -> None:
    """Write a `tf.function` of `model`. With `sample`, weights and activations are int8."""
    if sample is not None and any(isinstance(each, TreeEnsemble) for each in layers_within(model)):
        raise ValueError(f"int8 would move rows across the trees' thresholds. {_INT8_ADVICE}")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*tf.lite.Interpreter is deprecated")
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        write_saved_model(model, {"serving_default": function}, Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        if sample is not None:
            _write_int8(converter, _tests_for_nan(function), reference, file, sample)
            return
        with _refusing(_LITERT_ADVICE):
            file.write_bytes(converter.convert())
            runner = tf.lite.Interpreter(model_content=file.read_bytes()).get_signature_runner()
        reference.check(lambda rows: runner(**rows), "The LiteRT file", _LITERT_ADVICE)


def _write_int8(
    converter: Any, tests_for_nan: bool, reference: Reference, file: Path, sample: Rows
) -> None:
    """Quantise and write the file. It is checked only within the sample's range, as int8 clips."""
    rows, calibration = _spread(sample, _CHECKED_ROWS), _spread(sample, _CALIBRATION_ROWS)
    batches = [Batch("`sample_data`", rows, reference.answer(rows))]
    holed = _accepted(_with_gaps(rows), reference) if tests_for_nan else None
    if holed:
        batches.append(Batch("`sample_data` with NaN", holed, reference.answer(holed)))

    def representative_rows() -> Iterator[Rows]:
        # The rows with gaps give a range to whatever indicates a missing value.
        for each in filter(None, [calibration, holed]):
            for row in range(count_rows(each)):
                yield {name: values[row : row + 1] for name, values in each.items()}

    with _refusing(_INT8_ADVICE):
        # int8 has no NaN, so the ops that one passes through stay in float32.
        in_float = _tensors_with_nan(converter.convert(), holed) if holed else []
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = representative_rows
        if in_float:
            content = tf.lite.experimental.QuantizationDebugger(
                converter=converter,
                debug_dataset=representative_rows,
                debug_options=tf.lite.experimental.QuantizationDebugOptions(
                    denylisted_nodes=in_float
                ),
            ).get_nondebug_quantized_model()
        else:
            content = converter.convert()
        runner = tf.lite.Interpreter(model_content=content).get_signature_runner()
    quantised = dataclasses.replace(
        reference, batches=batches, tolerance=_INT8_TOLERANCE, compare=overall_difference
    )
    quantised.check(lambda rows: runner(**rows), "The int8 file", _INT8_ADVICE)
    file.write_bytes(content)


@contextlib.contextmanager
def _refusing(advice: str) -> Iterator[None]:
    """Put the converter's pages of diagnostics into one sentence."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # The converter's errors share no base class.
        lacking = sorted(set(re.findall(r"'tf\.(\w+)' op (?:is neither|requires)", str(error))))
        reason = " ".join(str(error).split())[:300]
        if lacking:
            reason, advice = f"it lacks {', '.join(lacking)} as the model uses it.", _LITERT_ADVICE
        raise ValueError(f"LiteRT cannot run this model: {reason} {advice}") from error


def _spread(rows: Rows, count: int) -> Rows:
    """Take rows from all over the sample, which may be sorted."""
    total = count_rows(rows)
    chosen = np.linspace(0, total - 1, min(count, total)).astype(int)
    return {name: values[chosen] for name, values in rows.items()}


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
    interpreter = tf.lite.Interpreter(model_content=content, experimental_preserve_all_tensors=True)
    interpreter.get_signature_runner()(**rows)
    names = []
    for tensor in interpreter.get_tensor_details():
        with contextlib.suppress(ValueError):  # A kernel's scratch tensor cannot be read.
            if (
                tensor["dtype"] == np.float32
                and np.isnan(interpreter.get_tensor(tensor["index"])).any()
            ):
                names.append(tensor["name"])
    return names
