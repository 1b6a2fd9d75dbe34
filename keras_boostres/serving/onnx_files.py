"""Converts a serving function to an ONNX file, and checks the file in ONNX Runtime."""

import logging
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.ops import portable_ops
from keras_boostres.graphs.equivalence import Reference, Rows
from keras_boostres.serving.saved_model import without_cudnn

_ADVICE = "Export a SavedModel instead."


def onnx_file(model: keras.Layer, function: Any, reference: Reference) -> bytes:
    """Convert a `tf.function` of `model`, which has an input signature."""
    import onnxruntime
    import tf2onnx

    outputs = {name for batch in reference.batches for name in batch.expected}
    if clashes := sorted(outputs & {spec.name for spec in function.input_signature}):
        raise ValueError(f"ONNX cannot give an input and an output one name. Rename {clashes}.")
    # tf2onnx logs a traceback for each optimisation that it skips, as it does for some einsums.
    logger = logging.getLogger("tf2onnx.optimizer")
    logger.addFilter(is_shown := lambda record: not record.exc_info)
    try:
        with portable_ops(), without_cudnn(model):
            converted, _ = tf2onnx.convert.from_function(
                function, function.input_signature, opset=18, custom_rewriter=[_rewrite]
            )
    finally:
        logger.removeFilter(is_shown)
    _store_captures(converted.graph, function)
    content = converted.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, None, ["CPUExecutionProvider"])
    except Exception as error:  # The errors of onnxruntime share no base class.
        reason = " ".join(str(error).split())[:500]
        raise ValueError(f"This model has no ONNX form that loads: {reason} {_ADVICE}") from error

    def run(rows: Rows) -> Rows:
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, rows), strict=True))

    reference.check(run, "The ONNX file", _ADVICE)
    return content


def _store_captures(graph: Any, function: Any) -> None:
    """Make constants of the tensors that a layer holds, which tf2onnx takes for inputs."""
    import onnx

    captures = function.get_concrete_function().graph.captures
    values = {placeholder.name: value for value, placeholder in captures}
    for each in [each for each in graph.input if each.name in values]:
        graph.initializer.append(onnx.numpy_helper.from_array(values[each.name].numpy(), each.name))
        graph.input.remove(each)


def _rewrite(graph: Any, nodes: list[Any]) -> list[Any]:
    """Change the nodes that tf2onnx would convert wrongly, or not at all."""
    import onnx

    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    for node in list(nodes):
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in floats:
            # It would otherwise become products, which spread a NaN that is not chosen.
            node.set_attr("handles_nan", True)
        elif node.type == "Erfc":  # An exact GELU has this op, which is 1 - erf(x).
            one = graph.make_const(f"{node.name}/one", np.ones((), "float32"))
            erf = graph.make_node("Erf", node.input, skip_conversion=True)
            node.type = "Sub"
            graph.replace_inputs(node, [one.output[0], erf.output[0]])
    return graph.get_nodes()
