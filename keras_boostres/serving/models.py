"""Export of Keras models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_boostres._utils.outputs import gives_logits, is_classifier
from keras_boostres._utils.typing import PathLike, Tensor
from keras_boostres.graphs.early_exit import EarlyExit
from keras_boostres.graphs.preprocessing import with_preprocessing
from keras_boostres.models import GrowNet
from keras_boostres.models.stem import StemLayout
from keras_boostres.serving.precision import in_float32


def export(
    model: keras.Model,
    path: PathLike,
    format: str = "saved_model",
    *,
    class_names: Sequence[Any] | None = None,
    sample_data: Any = None,
) -> Path | str:
    """Write a model for serving: standard ops, named inputs and outputs, and a free batch size.

    Inputs keep their names: "images" or "features" in the zoo. A classifier's output is
    "probabilities", beside any "logits"; any other single output is "prediction", and several keep
    their names. An image model also gets the signature "serving_encoded", for JPEG or PNG bytes. A
    model of float16 or bfloat16 is exported in float32.

    Args:
        model: A built model.
        path: `saved_models/NAME` takes the next version number; `saved_models/NAME/7` is used as
            given, as is a path that ends in `.onnx` or `.tflite`. Nothing is ever overwritten.
        format: "saved_model"; "onnx", which needs the `onnx` extra; or "litert". A version folder
            gets such a file beside its SavedModel.
        class_names: Adds the output "label", the name of the likeliest class. Shipped weights
            bring their own.
        sample_data: For "litert": a few hundred typical inputs, from which it quantises to int8.

    Returns:
        The path that was written: a Path, or for a URL such as gs://bucket/NAME a string.
    """
    known = getattr(model, "class_names", None)
    if class_names is None and known is not None and is_classifier(model):
        return export_model(model, path, format, known, ["label"], sample_data)
    return export_model(model, path, format, class_names, (), sample_data)


def export_model(
    model: keras.Model,
    path: PathLike,
    format: str,
    class_names: Sequence[Any] | None,
    saved_model_only: Sequence[str],
    sample_data: Any = None,
) -> Path | str:
    import tensorflow as tf

    from keras_boostres.serving.encoded import encoded_signature, takes_images
    from keras_boostres.serving.writers import Signature, class_outputs, write_export

    def widened(dtype: Any) -> tf.DType:
        return tf.float32 if dtype in ("float16", "bfloat16") else tf.as_dtype(dtype)

    model = with_preprocessing(model)
    symbolic, model = symbolic_inputs(model), in_float32(model)
    inputs = [
        tf.TensorSpec((None, *x.shape[1:]), widened(x.dtype), x.name)
        for x in keras.tree.flatten(symbolic)
    ]

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        outputs = model(keras.tree.pack_sequence_as(symbolic, tensors), training=False)
        outputs = keras.tree.map_structure(lambda y: tf.cast(y, widened(y.dtype)), outputs)
        if isinstance(outputs, dict):
            return outputs
        if isinstance(outputs, list | tuple):
            return dict(zip(model.output_names, outputs, strict=True))
        named = {"probabilities" if is_classifier(model) else "prediction": outputs}
        if gives_logits(model) and outputs.shape[-1] > 1:
            named = {"logits": outputs, "probabilities": tf.nn.softmax(outputs)}
        if class_names is None:
            return named
        named.pop("prediction", None)
        return named | class_outputs(named.get("probabilities", outputs), class_names)

    signatures = {"serving_default": Signature(serve, inputs, saved_model_only)}
    if takes_images(inputs):
        signatures["serving_encoded"] = encoded_signature(
            signatures["serving_default"], class_names
        )
    return write_export(model, signatures, path, format, sample_data=sample_data)


def symbolic_inputs(model: keras.Model) -> Any:
    if isinstance(model, GrowNet) and model.stem is not None:
        return StemLayout(model.stem, model.num_features, model.members).inputs
    if isinstance(model, keras.Function | EarlyExit):
        return model.input
    config = model.get_build_config() if isinstance(model, keras.Model) else None
    if not config or "input_shape" not in config:
        raise ValueError(
            "export takes a functional model, or a built one with a single input. "
            f"Received: {type(model).__name__}."
        )
    if isinstance(model, keras.Sequential):
        return model.inputs[0]
    return keras.Input(config["input_shape"][1:], name="features")
