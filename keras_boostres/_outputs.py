"""Tells whether a model's output is probabilities, logits or something else."""

from typing import Any

import keras

# This is the name of the last layer of a classifier that has no activation.
LOGITS = "class_logits"


def is_classifier(layer: keras.Layer) -> bool:
    """Return whether a layer or model gives a probability for each class."""
    if hasattr(layer, "num_classes") and not _is_hub_task(layer):
        return layer.num_classes is not None
    if isinstance(layer, keras.Model):
        return is_classifier(layer.layers[-1])
    is_softmax = getattr(layer, "activation", None) in ("softmax", keras.activations.softmax)
    return is_softmax or isinstance(layer, keras.layers.Softmax) or layer.name == "probabilities"


def gives_logits(layer: keras.Layer) -> bool:
    """Return whether a model is a KerasHub classifier with no activation, or ends in `LOGITS`."""
    if not isinstance(layer, keras.Model):
        return layer.name == LOGITS
    if _is_hub_task(layer):
        return _is_linear(layer) and _is_linear(_last_step(layer))
    return bool(layer.layers) and gives_logits(layer.layers[-1])


def _is_hub_task(layer: keras.Layer) -> bool:
    return all(hasattr(layer, name) for name in ("backbone", "preprocessor", "num_classes"))


def _last_step(step: Any) -> Any:
    """Return the last layer or op that changes values, inside whatever models hold it."""
    if not isinstance(step, keras.Model):
        return step
    steps = map(_last_step, reversed(getattr(step, "operations", step.layers)))
    return next((each for each in steps if not _passes_values_on(each)), None)


def _passes_values_on(step: Any) -> bool:
    is_identity = isinstance(step, keras.layers.Activation) and _is_linear(step)
    kinds = ("Identity", "Dropout", "Cast", "Flatten", "Reshape", "Squeeze")
    return step is None or is_identity or type(step).__name__ in kinds


def _is_linear(step: Any) -> bool:
    if type(step).__name__ in ("Softmax", "Sigmoid"):  # Keras has each as a layer and as an op.
        return False
    return getattr(step, "activation", None) in (None, "linear", keras.activations.linear)
