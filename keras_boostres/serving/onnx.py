"""Writes a serving function as an ONNX file, and checks it in onnxruntime."""

from pathlib import Path
from typing import Any

from keras_boostres._conversion.equivalence import Rows
from keras_boostres.serving.references import Reference

_ADVICE = "Export a SavedModel instead."


def write_onnx(function: Any, reference: Reference, file: Path) -> None:
    """Write a `tf.function` that has an input signature."""
    import onnxruntime
    import tf2onnx

    outputs = {name for batch in reference.batches for name in batch.expected}
    if clashes := sorted(outputs & {spec.name for spec in function.input_signature}):
        raise ValueError(f"ONNX cannot give an input and an output one name. Rename {clashes}.")
    graph, _ = tf2onnx.convert.from_function(
        function, function.input_signature, opset=18, custom_rewriter=[_keep_selections]
    )
    file.write_bytes(graph.SerializeToString())
    try:
        session = onnxruntime.InferenceSession(file.read_bytes(), None, ["CPUExecutionProvider"])
    except Exception as error:  # The errors of onnxruntime share no base class.
        reason = " ".join(str(error).split())[:500]
        raise ValueError(f"This model has no ONNX form that loads: {reason} {_ADVICE}") from error

    def run(rows: Rows) -> Rows:
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, rows), strict=True))

    reference.check(run, "The ONNX file", _ADVICE)


def _keep_selections(graph: Any, nodes: list[Any]) -> list[Any]:
    """Stop tf2onnx from turning `where` into products, which spread a NaN that is not chosen."""
    import onnx

    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in floats:
            node.set_attr("handles_nan", True)
    return nodes
