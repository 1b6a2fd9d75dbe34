"""The signatures that a Keras model exports, each with the reference that it is checked against."""

import functools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_boostres._outputs import gives_logits, is_classifier
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.graphs.equivalence import Rows, Runner
from keras_boostres.graphs.folding import with_norms_folded
from keras_boostres.graphs.generated_rows import vocabularies_of
from keras_boostres.graphs.replay import symbolic_inputs, with_preprocessing
from keras_boostres.layers.image_input import image_record
from keras_boostres.serving.encoded import encoded_reference, encoded_signature, takes_images
from keras_boostres.serving.references import Reference, in_float32
from keras_boostres.serving.writers import (
    Signature,
    check_request,
    class_outputs,
    in_served_dtype,
    label_table,
    names_a_file,
    write_export,
)
from keras_boostres.trees.importing import ImportedTrees, ensemble_of
from keras_boostres.trees.serving_columns import TreeColumns


def write_model(
    model: keras.Model,
    path: PathLike,
    format: str,
    class_names: Sequence[Any] | None,
    saved_model_only: Sequence[str],
    sample_data: Any,
) -> Path | str:
    """Export a model as `kb.export` describes."""
    check_request(path, format)
    columns = None
    if isinstance(model, ImportedTrees) and not names_a_file(path, format):
        columns = TreeColumns.if_possible(ensemble_of(model), class_names)
    crop, original = image_record(model).crop, with_preprocessing(model)
    interface = _Interface(original, class_names)
    sample = None if sample_data is None else interface.named_sample(sample_data)
    widened = in_float32(original)
    reference = Reference(interface.runner(widened), interface.labels).with_batches(
        interface.checked_inputs, vocabularies=vocabularies_of(original, interface.inputs)
    )
    if widened is not original:
        reference.check_widened_from(interface.runner(original))

    served = with_norms_folded(widened)
    serve = functools.partial(interface.outputs, served)
    default = Signature(serve, interface.inputs, saved_model_only)
    signatures = {"serving_default": (default, reference)}
    if takes_images(default.inputs) and not names_a_file(path, format):
        signatures["serving_encoded"] = (
            encoded_signature(Signature(default.traced(), default.inputs), class_names, crop=crop),
            encoded_reference(reference, class_names, crop),
        )
    extras = {}
    if columns:
        signatures["serving_columns"], extras["columns.json"] = (
            columns.signature(),
            columns.schema(),
        )
    return write_export(served, signatures, path, format, extras=extras, sample=sample)


class _Interface:
    """The names and types under which a model's inputs and outputs are served."""

    def __init__(self, model: keras.Model, class_names: Sequence[Any] | None) -> None:
        self.model, self.class_names, self.symbolic = model, class_names, symbolic_inputs(model)
        # The check fills a batch whose size the model fixes. The export leaves that size free.
        self.checked_inputs = [
            tf.TensorSpec(x.shape, "float32" if "float16" in x.dtype else x.dtype, x.name)
            for x in keras.tree.flatten(self.symbolic)
        ]
        self.inputs = [
            tf.TensorSpec([None, *spec.shape[1:]], spec.dtype, spec.name)
            for spec in self.checked_inputs
        ]
        is_single = not keras.tree.is_nested(getattr(model, "output", None))
        self.labels = {}
        if class_names is not None and is_single:
            self.labels["label"] = label_table(class_names).numpy()

    def outputs(self, layer: keras.Layer, *tensors: Tensor) -> dict[str, Tensor]:
        """Call the model, or a layer that stands for it, and name every output."""
        outputs = layer(keras.tree.pack_sequence_as(self.symbolic, tensors), training=False)
        if keras.tree.is_nested(outputs):
            return {name: in_served_dtype(y) for name, y in self._by_name(outputs).items()}
        outputs = in_served_dtype(outputs)
        named = {"probabilities" if is_classifier(self.model) else "prediction": outputs}
        if gives_logits(self.model) and outputs.shape[-1] > 1:
            named = {"logits": outputs, "probabilities": tf.nn.softmax(outputs)}
        if self.class_names is None:
            return named
        named.pop("prediction", None)
        return named | class_outputs(named.get("probabilities", outputs), self.class_names)

    def runner(self, model: keras.Model) -> Runner:
        """Call a model eagerly. The runner keeps the state that calls change, such as seeds."""
        state = keras.StatelessScope()

        def run(rows: Rows) -> Rows:
            tensors = [tf.constant(rows[spec.name], spec.dtype) for spec in self.inputs]
            with state:
                return {name: np.asarray(y) for name, y in self.outputs(model, *tensors).items()}

        return run

    def named_sample(self, sample: Any) -> Rows:
        """Match `sample_data` to the inputs: a dictionary by name, and a list by position."""
        names = [spec.name for spec in self.inputs]
        if not isinstance(sample, Mapping):
            arrays = [sample] if len(names) == 1 else keras.tree.flatten(sample)
        elif len(sample) == len(names) == 1:
            arrays = list(sample.values())
        elif isinstance(self.symbolic, Mapping) and sample.keys() >= self.symbolic.keys():
            paths = (path for path, _ in keras.tree.flatten_with_path(self.symbolic))
            arrays = [functools.reduce(operator.getitem, path, sample) for path in paths]
        else:
            arrays = [sample[name] for name in names if name in sample]
        if len(arrays) != len(names):
            received = list(sample) if isinstance(sample, Mapping) else f"{len(arrays)} arrays"
            raise ValueError(f"`sample_data` must have the inputs {names}. Received: {received}.")

        rows = {}
        for spec, values in zip(self.inputs, arrays, strict=True):
            rows[spec.name] = np.asarray(values, spec.dtype.as_numpy_dtype)
            shape, count = rows[spec.name].shape, len(rows[names[0]])
            if not (spec.shape.is_compatible_with(shape) and shape[0] == count > 0):
                raise ValueError(
                    f"`sample_data` for {spec.name!r} must have the shape {spec.shape}, with as "
                    f"many rows as any other input. Received: {shape}."
                )
        return rows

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
