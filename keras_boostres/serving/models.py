"""Export of Keras models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_boostres._utils.outputs import is_classifier
from keras_boostres._utils.typing import PathLike, Tensor


def export(
    model: keras.Model,
    path: PathLike,
    format: str = "saved_model",
    *,
    class_names: Sequence[Any] | None = None,
) -> Path | str:
    """Write a model for serving: standard ops, named inputs and outputs, and a free batch size.

    Inputs keep their names: "images" or "features" in the zoo. A classifier's output is
    "probabilities", any other single output is "prediction", and several keep their names.

    Args:
        model: A built model.
        path: `saved_models/NAME` takes the next version number; `saved_models/NAME/7` is used as
            given, as is a path that ends in `.onnx`. Nothing is ever overwritten.
        format: "saved_model", or "onnx", which needs the `onnx` extra.
        class_names: Adds the output "label", the name of the likeliest class.

    Returns:
        The path that was written: a Path, or for a URL such as gs://bucket/NAME a string.
    """
    import tensorflow as tf

    from keras_boostres.serving.writers import Signature, class_outputs, write_export

    symbolic = symbolic_inputs(model)
    inputs = [
        tf.TensorSpec((None, *x.shape[1:]), x.dtype, x.name) for x in keras.tree.flatten(symbolic)
    ]

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        outputs = model(keras.tree.pack_sequence_as(symbolic, tensors), training=False)
        if isinstance(outputs, dict):
            return outputs
        if isinstance(outputs, list | tuple):
            return dict(zip(model.output_names, outputs, strict=True))
        if class_names is not None:
            return class_outputs(outputs, class_names)
        return {"probabilities" if is_classifier(model) else "prediction": outputs}

    return write_export(model, {"serving_default": Signature(serve, inputs)}, path, format)


def symbolic_inputs(model: keras.Model) -> Any:
    if isinstance(model, keras.Function):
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
