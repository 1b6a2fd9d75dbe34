"""Writes serving functions as a SavedModel, an ONNX file or a LiteRT file."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_boostres._utils import paths
from keras_boostres._utils.checks import check_choice
from keras_boostres._utils.files import check_unused
from keras_boostres._utils.typing import PathLike
from keras_boostres.distribute import is_chief, staged_on_chief
from keras_boostres.serving.litert import as_litert
from keras_boostres.serving.versions import version_folder
from keras_boostres.serving.warmup import write_warmup_request

_SUFFIXES = {"onnx": ".onnx", "litert": ".tflite"}


@dataclasses.dataclass(frozen=True)
class Signature:
    """A function from one tensor an input to named outputs."""

    function: Callable[..., dict[str, tf.Tensor]]
    inputs: list[tf.TensorSpec]
    saved_model_only: Sequence[str] = ()  # outputs that other formats leave out

    def portable(self) -> "Signature":
        def outputs(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            named = self.function(*inputs)
            return {name: named[name] for name in named if name not in self.saved_model_only}

        return Signature(outputs, self.inputs)

    def traced(self) -> Any:
        return tf.function(self.function, input_signature=self.inputs, autograph=False)


def label_table(classes: Sequence[Any]) -> tf.Tensor:
    labels = np.asarray(classes)
    return tf.constant(labels if labels.dtype.kind in "biuf" else [str(c) for c in classes])


def class_outputs(probabilities: tf.Tensor, classes: Sequence[Any]) -> dict[str, tf.Tensor]:
    if len(classes) != probabilities.shape[-1]:
        raise ValueError(
            f"The model has {probabilities.shape[-1]} outputs. Received {len(classes)} class names."
        )
    table = label_table(classes)
    return {"label": tf.gather(table, tf.argmax(probabilities, -1)), "probabilities": probabilities}


def write_export(
    model: keras.Model,
    signatures: dict[str, Signature],
    path: PathLike,
    format: str,
    extras: dict[str, str] | None = None,
    sample_data: Any = None,
) -> Path | str:
    """Write `signatures`, which use `model`, atomically. `extras` are texts for assets.extra/."""
    check_choice("format", format, ["saved_model", *_SUFFIXES])
    if sample_data is not None and format != "litert":
        raise ValueError(f"`sample_data` is for format='litert'. Received: format={format!r}.")
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"Export needs the TensorFlow backend, and this is {keras.backend.backend()}. Save "
            "the model as .keras, then load and export it with KERAS_BACKEND=tensorflow."
        )
    is_file = Path(path).suffix == _SUFFIXES.get(format)
    target = paths.join(path) if is_file else version_folder(path)
    if is_chief():
        check_unused(target)
    with staged_on_chief(target, overwrite=False) as scratch:
        portable, content = signatures["serving_default"].portable(), None
        if format == "onnx":
            content = _as_onnx(portable)
        elif format == "litert":
            write = functools.partial(_write_saved_model, model, {"serving_default": portable}, {})
            content = as_litert(write, portable.traced(), portable.inputs, sample_data)
        if not is_file:  # TensorFlow Serving tries to load every version folder
            _write_saved_model(model, signatures, extras or {}, scratch)
        if content:
            (scratch if is_file else scratch / f"model{_SUFFIXES[format]}").write_bytes(content)
    return target


def _write_saved_model(
    model: keras.Model, signatures: dict[str, Signature], extras: dict[str, str], folder: Path
) -> None:
    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, signature in signatures.items():
        function = signature.traced()
        function.get_concrete_function()
        archive.add_endpoint(name, function)
    archive.write_out(str(folder), verbose=False)
    write_warmup_request(folder, signatures["serving_default"].inputs)
    for name, text in extras.items():
        (folder / "assets.extra" / name).write_text(text, encoding="utf-8")


def _as_onnx(signature: Signature) -> bytes:
    if any(spec.dtype == tf.string for spec in signature.inputs):
        raise ValueError(
            "ONNX export cannot take string inputs: tf2onnx turns their lookups into a file that "
            "does not load. Export a SavedModel, or a model of already encoded inputs."
        )
    import onnxruntime
    import tf2onnx

    graph, _ = tf2onnx.convert.from_function(signature.traced(), signature.inputs, opset=18)
    content = graph.SerializeToString()
    try:
        onnxruntime.InferenceSession(content)
    except Exception as error:  # onnxruntime's errors share no base class
        reason = re.sub(r"\s+", " ", str(error))
        raise ValueError(f"This model has no ONNX form that loads: {reason}") from error
    return content
