"""Exports a Keras model. TensorFlow is imported only when that is asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_boostres._backend import require_tensorflow
from keras_boostres._outputs import gives_logits, is_classifier
from keras_boostres._typing import PathLike
from keras_boostres.layers.image_input import class_names_of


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
    their names. An image model also gets the signature "serving_encoded", for JPEG or PNG bytes,
    and a model from `kb.from_trees` gets "serving_columns", for raw, named columns.

    A model of float16 or bfloat16 is exported in float32, and batch normalisation is folded into
    its convolution. The export is loaded and compared with the model before it is kept.

    Args:
        model: A built model.
        path: `saved_models/NAME` takes the next version number; `saved_models/NAME/7` is used as
            given, as is a path that ends in `.onnx` or `.tflite`. Nothing is ever overwritten.
        format: "saved_model"; "onnx", which needs the `onnx` extra; or "litert". A version folder
            gets such a file beside its SavedModel.
        class_names: Adds the output "label", the name of the likeliest class. Shipped weights
            bring their own.
        sample_data: For "litert": a few hundred typical inputs, from which it quantises to int8.
            Several inputs are a dictionary by name, or a list in the model's order.

    Returns:
        The path that was written: a Path, or for a URL such as gs://bucket/NAME a string.

    Raises:
        ValueError: If the export does not answer as the model does. Nothing is written then.

    Example:
        ```py
        path = kb.export(model, "saved_models/flowers", class_names=["daisy", "rose"])
        served = tf.saved_model.load(path).signatures["serving_default"]
        ```
    """
    if not isinstance(model, keras.Model):
        raise ValueError(
            "export takes a Keras model. A BoostRes estimator has its own `export` method, and "
            "`kb.from_trees` makes a Keras model of scikit-learn's, LightGBM's or XGBoost's trees. "
            f"Received: {type(model).__name__}."
        )
    if sample_data is not None and format != "litert":
        raise ValueError(f"`sample_data` is for format='litert'. Received: format={format!r}.")
    if class_names is None and (known := _own_class_names(model)):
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
    """Do what `export` does, with a choice of the outputs that ONNX and LiteRT files leave out."""
    require_tensorflow("Exporting")
    from keras_boostres.serving.model_signatures import write_model

    return write_model(model, path, format, class_names, saved_model_only, sample_data)


def _own_class_names(model: keras.Model) -> Sequence[Any] | None:
    """Return the names that travel with a classifier, if there is one for each of its outputs."""
    names = class_names_of(model)
    if names is None or not (is_classifier(model) or gives_logits(model)):
        return None
    return names if getattr(model, "output_shape", [len(names)])[-1] == len(names) else None
