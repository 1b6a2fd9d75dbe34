"""The signatures that a Keras model exports, each with the reference that it is checked against.

A model may take part in its own export, by having any of these methods:

- `more_signatures(class_names)` returns further signatures for its SavedModel, and texts for
  assets.extra/, both as `write_export` takes them. Imported trees add their raw columns so.
- `for_saved_model()` returns the model that the SavedModel is written from and checked against.
- `to_litert(outputs)` returns the bytes of its LiteRT file. `outputs` names a batch of the model's
  outputs as a SavedModel's are named. Such a model branches on each row, so it has no ONNX form.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_boostres._outputs import SIGMOID, OutputMeaning, meaning_of, required_meaning
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.graphs.equivalence import Reference, Runner, in_float32, runner_of
from keras_boostres.graphs.folding import with_norms_folded
from keras_boostres.graphs.generated_rows import named_rows, vocabularies_of
from keras_boostres.graphs.replay import symbolic_inputs, with_preprocessing
from keras_boostres.layers.image_input import class_names_of, image_record
from keras_boostres.serving.encoded import encoded_reference, encoded_signature, takes_images
from keras_boostres.serving.writers import (
    Signature,
    check_request,
    class_outputs,
    converted,
    in_served_dtype,
    label_table,
    names_a_file,
    write_export,
)


def write_model(
    model: keras.Model,
    path: PathLike,
    format: str,
    given_names: Sequence[Any] | None,
    activation: str | None,
    sample_data: Any,
) -> Path | str:
    """Export as `kb.export` does. A model's own class names stay out of ONNX and LiteRT files."""
    format = check_request(path, format)
    class_names = _own_class_names(model, activation) if given_names is None else given_names
    meaning = _served_meaning(model, class_names, activation)
    content = None
    if format != "saved_model":
        content = _file_of(model, format, meaning, given_names, sample_data)
    if names_a_file(path):
        return write_export(model, {}, path, format, content=content)

    signatures, extras = {}, {}
    if hasattr(model, "more_signatures"):
        signatures, extras = model.more_signatures(class_names)
    source = model.for_saved_model() if hasattr(model, "for_saved_model") else model
    served, default, reference = _Interface(source, meaning, class_names).signature(sample_data)
    signatures["serving_default"] = default, reference
    crop = image_record(model).crop
    if takes_images(default.inputs) and (
        encoded := encoded_reference(reference, class_names, crop)
    ):
        traced = Signature(default.traced(), default.inputs)
        signatures["serving_encoded"] = encoded_signature(traced, class_names, crop=crop), encoded
    return write_export(served, signatures, path, format, extras=extras, content=content)


def _file_of(
    model: keras.Model,
    format: str,
    meaning: OutputMeaning | None,
    class_names: Sequence[Any] | None,
    sample_data: Any,
) -> bytes:
    """Return the model's ONNX or LiteRT file."""
    if not hasattr(model, "to_litert"):
        interface = _Interface(model, meaning, class_names)
        sample = None if sample_data is None else named_rows(sample_data, interface.symbolic)
        classes = meaning or meaning_of(model)
        return converted(*interface.signature(sample_data), format, sample, classes)
    if format == "onnx":
        raise ValueError(
            "A model with early exits has no ONNX form. Export a SavedModel or a .tflite file."
        )
    if sample_data is not None:
        raise ValueError(
            "`sample_data` cannot quantise a model with early exits, whose guarantee would end. "
            "Make it with `kb.early_exit(model, data=x, precision='int8')`."
        )
    return model.to_litert(functools.partial(_named_output, meaning, class_names))


def _named_output(
    meaning: OutputMeaning | None, class_names: Sequence[Any] | None, output: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Return what is served for a model's one output, by name."""
    output = in_served_dtype(output)
    if meaning is None:
        return {"prediction": output}
    named = {"logits": output} if meaning.is_logits else {}
    if class_names is None:
        return named | {"probabilities": meaning.probabilities(output)}
    if output.shape.rank == 1:
        output = output[:, None]
    return named | class_outputs(meaning.class_probabilities(output), class_names)


def _own_class_names(model: keras.Model, activation: str | None) -> Sequence[Any] | None:
    """Return the names that travel with a classifier, if there is one for each of its outputs."""
    names = class_names_of(model)
    if names is None or meaning_of(model, activation) in (None, SIGMOID):
        return None
    return names if getattr(model, "output_shape", [len(names)])[-1] == len(names) else None


def _served_meaning(
    model: keras.Model, class_names: Sequence[Any] | None, activation: str | None
) -> OutputMeaning | None:
    """Return the meaning of the model's output, or None if it is to be served as it is."""
    if class_names is not None or activation or hasattr(model, "to_litert"):
        return required_meaning(model, activation)
    meaning = None if keras.tree.is_nested(getattr(model, "output", None)) else meaning_of(model)
    return None if meaning == SIGMOID else meaning  # A sigmoid may bound any number.


class _Interface:
    """The names and types under which a model's inputs and outputs are served."""

    def __init__(
        self, model: keras.Model, meaning: OutputMeaning | None, class_names: Sequence[Any] | None
    ) -> None:
        self.model = with_preprocessing(model)
        self.meaning = meaning
        self.class_names = class_names
        self.symbolic = symbolic_inputs(self.model)

    def signature(self, sample_data: Any) -> tuple[keras.Layer, Signature, Reference]:
        """Return the layer that is served, its "serving_default", and the reference for that."""
        # The check fills a batch whose size the model fixes. The export leaves that size free.
        checked = [
            tf.TensorSpec(x.shape, "float32" if "float16" in x.dtype else x.dtype, x.name)
            for x in keras.tree.flatten(self.symbolic)
        ]
        inputs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype, x.name) for x in checked]
        labels = (
            {} if self.class_names is None else {"label": label_table(self.class_names).numpy()}
        )
        sample = None if sample_data is None else named_rows(sample_data, self.symbolic)
        widened = in_float32(self.model)
        reference = Reference(self.runner(widened, inputs), labels, has_real_rows=bool(sample))
        reference = reference.with_batches(checked, sample, vocabularies_of(self.model, inputs))
        if widened is not self.model:
            reference.check_widened_from(self.runner(self.model, inputs))
        served = with_norms_folded(widened)
        return served, Signature(functools.partial(self.outputs, served), inputs), reference

    def outputs(self, layer: keras.Layer, *tensors: Tensor) -> dict[str, Tensor]:
        """Call the model, or a layer that stands for it, and name every output."""
        outputs = layer(keras.tree.pack_sequence_as(self.symbolic, tensors), training=False)
        if keras.tree.is_nested(outputs) and self.meaning is None:
            return {name: in_served_dtype(y) for name, y in self._by_name(outputs).items()}
        return _named_output(self.meaning, self.class_names, *keras.tree.flatten(outputs))

    def runner(self, model: keras.Model, inputs: list[tf.TensorSpec]) -> Runner:
        """Call a model eagerly, and name its outputs as they are served."""
        return runner_of(lambda tensors, training: self.outputs(model, *tensors), inputs)

    def _by_name(self, outputs: Any) -> dict[str, Tensor]:
        """Use a dictionary's keys, or else the last layers' names, numbered if they repeat."""
        found = [(path, y) for path, y in keras.tree.flatten_with_path(outputs) if y is not None]
        layer_names = getattr(self.model, "output_names", None) or []
        named: dict[str, Tensor] = {}
        for index, (path, tensor) in enumerate(found):
            if isinstance(outputs, Mapping) or any(isinstance(key, str) for key in path):
                stem = "_".join(map(str, path))
            else:
                stem = layer_names[index] if len(layer_names) == len(found) else f"output_{index}"
            name, count = stem, 1
            while name in named or (count > 1 and name in layer_names):
                count += 1
                name = f"{stem}_{count}"
            named[name] = tensor
        return named
