"""Exports a Keras model. TensorFlow is imported only when that is asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_boostres._backend import require_tensorflow
from keras_boostres._typing import PathLike
from keras_boostres.adapters import Estimator


def export(
    model: Any,
    path: PathLike,
    format: str = "saved_model",
    *,
    class_names: Sequence[Any] | None = None,
    activation: str | None = None,
    sample_data: Any = None,
) -> Path | str:
    """Write a model for serving: standard ops, named inputs and outputs, and a free batch size.

    Inputs keep their names: "images" or "features" in the zoo. A classifier's output is
    "probabilities", beside any "logits"; any other single output is "prediction", as is a sigmoid
    without `class_names` or `activation`, and several keep their names. An image model also gets
    the signature "serving_encoded", for JPEG, PNG or WebP bytes, and a model from `kb.from_trees`
    gets "serving_columns", for raw, named columns.

    A model of float16 or bfloat16 is exported in float32, and batch normalisation is folded into
    its convolution. The export is loaded and compared with the model before it is kept.

    Args:
        model: A built Keras model, or a fitted estimator.
        path: A path that ends in `.onnx` or `.tflite` gets that kind of file. Any other gets a
            SavedModel: `saved_models/NAME` takes the next version number, and
            `saved_models/NAME/7` is used as given. Nothing is ever overwritten.
        format: "onnx" or "litert" puts such a file beside a SavedModel, in its version folder.
        class_names: Adds the output "label", the name of the likeliest class. A single sigmoid
            unit takes two names, for "no" and "yes". Shipped weights bring their own.
        activation: "softmax" or "sigmoid", which declares a linear output to be logits. A zoo
            model, a KerasHub classifier and one compiled with `from_logits=True` need none.
        sample_data: Typical inputs, to check the export on in place of made-up ones. From a few
            hundred, a LiteRT file is quantised to int8, with a warning of how many change their
            class. Several inputs are a dictionary by name, or a list in the model's order.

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
    if isinstance(model, keras.Model):
        require_tensorflow("Exporting")
        from keras_boostres.serving.model_signatures import write_model

        return write_model(model, path, format, class_names, activation, sample_data)
    if not isinstance(model, Estimator):
        raise ValueError(
            "export takes a Keras model or a BoostRes estimator. `kb.from_trees` makes a Keras "
            "model of scikit-learn's, LightGBM's or XGBoost's trees. "
            f"Received: {type(model).__name__}."
        )
    if any(option is not None for option in (class_names, activation, sample_data)):
        raise ValueError("`class_names`, `activation` and `sample_data` are for Keras models.")
    return model.export(path, format)
