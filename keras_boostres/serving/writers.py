"""Writes serving functions as a SavedModel, an ONNX file or a LiteRT file, and checks each."""

import contextlib
import dataclasses
import functools
import keyword
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_boostres._backend import require
from keras_boostres._checks import check_choice
from keras_boostres._io import paths
from keras_boostres._io.files import check_unused
from keras_boostres._outputs import OutputMeaning
from keras_boostres._typing import PathLike
from keras_boostres.distribute import is_chief, staged_on_chief
from keras_boostres.graphs.equivalence import Reference
from keras_boostres.graphs.generated_rows import Rows, blank_like
from keras_boostres.graphs.replay import UniqueNames
from keras_boostres.serving.litert import float32_file, int8_file
from keras_boostres.serving.onnx_files import onnx_file
from keras_boostres.serving.saved_model import loaded, write_saved_model, write_warmup_requests

_FORMAT_OF_SUFFIX = {".onnx": "onnx", ".tflite": "litert"}
_PACKAGES = {"onnx": ["onnxruntime", "tf2onnx"], "litert": ["ai_edge_litert"]}
# TensorFlow Serving's REST API cannot write these types.
_WIDER = {"float16": "float32", "bfloat16": "float32", "uint16": "int32"}
_ADVICE = (
    "Look for a layer that computes otherwise in a graph than eagerly, such as one that keeps "
    "state or draws numbers in Python, and write it with `keras.ops`."
)


@dataclasses.dataclass(frozen=True)
class Signature:
    """A serving function with its inputs.

    Attributes:
        function: Takes one tensor for each input, and returns named outputs.
        inputs: The name, shape and type of each input.
    """

    function: Callable[..., dict[str, tf.Tensor]]
    inputs: list[tf.TensorSpec]

    def traced(self) -> Any:
        """Return a `tf.function`. However often saving retraces it, `function` is traced once."""
        return tf.function(lambda *x: self._graph(*x), input_signature=self.inputs, autograph=False)

    @functools.cached_property
    def _graph(self) -> Any:
        function = tf.function(self.function, input_signature=self.inputs, autograph=False)
        return function.get_concrete_function()


def input_keys(names: Sequence[str]) -> list[str]:
    """Return unique lower-case identifiers for columns.

    TensorFlow rejects names such as `a/b` and `class`, and `Age` beside `age`.
    """
    keys, unique = [], UniqueNames()
    for name in names:
        plain = unicodedata.normalize("NFKD", name.casefold()).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "_", plain).strip("_") or "column"
        stem = stem if stem[0].isalpha() and not keyword.iskeyword(stem) else f"column_{stem}"
        keys.append(unique.take(stem))
    return keys


def in_served_dtype(tensor: tf.Tensor) -> tf.Tensor:
    """Cast an output to a type that TensorFlow Serving's REST API can write."""
    wider = _WIDER.get(tensor.dtype.name)
    return tf.cast(tensor, wider) if wider else tensor


def label_table(classes: Sequence[Any]) -> tf.Tensor:
    """Return the classes as a tensor of numbers, or else of text."""
    labels = np.asarray(classes)
    table = tf.constant(labels if labels.dtype.kind in "biuf" else [str(c) for c in classes])
    return in_served_dtype(table)


def class_outputs(probabilities: tf.Tensor, classes: Sequence[Any]) -> dict[str, tf.Tensor]:
    """Return a classifier's outputs: the probabilities, and the label of the likeliest class."""
    if len(classes) != probabilities.shape[-1]:
        raise ValueError(
            f"The model has {probabilities.shape[-1]} outputs. Received {len(classes)} class names."
        )
    table = label_table(classes)
    return {"label": tf.gather(table, tf.argmax(probabilities, -1)), "probabilities": probabilities}


def check_request(path: PathLike, format: str) -> str:
    """Return the format to write, or refuse an export before any work is spent on it."""
    check_choice("format", format, ["saved_model", *_FORMAT_OF_SUFFIX.values()])
    suffix = Path(path).suffix.lower()
    chosen = _FORMAT_OF_SUFFIX.get(suffix, format)
    if format not in ("saved_model", chosen):
        raise ValueError(f"A {suffix} file cannot have format='{format}'. Leave `format` out.")
    if suffix in (".keras", ".h5"):
        raise ValueError(f"`save` writes a {suffix} file. Export to a folder, .onnx or .tflite.")
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"Export needs the TensorFlow backend, and this is {keras.backend.backend()}. Save "
            "the model as .keras, then load and export it with KERAS_BACKEND=tensorflow."
        )
    for module in _PACKAGES.get(chosen, []):
        require(module, f"This format needs {module}", f"'keras-boostres[{chosen}]'")
    if is_chief():
        check_unused(_target(path))
    return chosen


def write_export(
    model: keras.Layer,
    signatures: Mapping[str, tuple[Signature, Reference]],
    path: PathLike,
    format: str,
    *,
    extras: Mapping[str, str] | None = None,
    content: bytes | None = None,
) -> Path | str:
    """Write signatures atomically, and only if each answers as its reference does.

    Args:
        model: Holds the weights and tables that the signatures use.
        signatures: Each signature with its reference, by name. ONNX and LiteRT files have
            "serving_default" alone.
        path: As in `kb.export`.
        format: What `check_request` has returned.
        extras: Texts for the SavedModel's assets.extra/, by file name.
        content: The ONNX or LiteRT file, if the caller has made it.
    """
    if format != "saved_model" and content is None:
        content = converted(model, *signatures["serving_default"], format)
    target = _target(path)
    with staged_on_chief(target, overwrite=False) as scratch:
        file = scratch
        # TensorFlow Serving tries to load every version folder, so each needs a SavedModel.
        if not names_a_file(path):
            _write_checked_saved_model(model, signatures, extras or {}, scratch)
            file = scratch / ("model.onnx" if format == "onnx" else "model.tflite")
        if content is not None:
            file.write_bytes(content)
    return target


def converted(
    model: keras.Layer,
    signature: Signature,
    reference: Reference,
    format: str,
    sample: Rows | None = None,
    meaning: OutputMeaning | None = None,
) -> bytes:
    """Return a checked ONNX or LiteRT file. With `sample`, the latter is in int8."""
    if any(spec.dtype == tf.string for spec in signature.inputs):
        raise ValueError(
            "ONNX and LiteRT cannot take string inputs, because they lack TensorFlow's ops for "
            "text. Export a SavedModel."
        )
    function = tf.function(signature.function, input_signature=signature.inputs, autograph=False)
    if format == "onnx":
        return onnx_file(model, function, reference)
    if sample is None:
        return float32_file(model, function, reference)
    return int8_file(model, function, reference, sample, meaning)


def names_a_file(path: PathLike) -> bool:
    """Return whether the export is one ONNX or LiteRT file, and not a version folder."""
    return Path(path).suffix.lower() in _FORMAT_OF_SUFFIX


def _target(path: PathLike) -> Path | str:
    """Return `path` itself if it names a file or a version, or else the next version inside it."""
    if names_a_file(path) or Path(path).name.isdecimal():
        return paths.join(path)
    versions = [int(name) for name in paths.children(path) if name.isdecimal()]
    return paths.join(path, str(max(versions, default=0) + 1))


def _write_checked_saved_model(
    model: keras.Layer,
    signatures: Mapping[str, tuple[Signature, Reference]],
    extras: Mapping[str, str],
    folder: Path,
) -> None:
    write_saved_model(
        model, {name: each.traced() for name, (each, _) in signatures.items()}, folder
    )
    (folder / "assets.extra").mkdir()
    for name, text in extras.items():
        (folder / "assets.extra" / name).write_text(text, encoding="utf-8")
    requests = {}
    with loaded(folder) as send:
        for name, (_, reference) in signatures.items():
            reference.check(functools.partial(send, name), f"The SavedModel's {name!r}", _ADVICE)
            rows = reference.batches[0].rows
            if not reference.has_real_rows:
                requests[name] = reference.as_request(rows)
            # A request that fails stops the server from loading the model, so it is run first.
            with contextlib.suppress(tf.errors.OpError):
                blank = reference.as_request({key: blank_like(x) for key, x in rows.items()})
                send(name, blank)
                requests[name] = blank
    if requests:
        write_warmup_requests(folder, requests)
