"""What a model's output means."""

import keras

LOGITS = "class_logits"  # names the last layer of a classifier that has no activation


def is_classifier(layer: keras.Layer) -> bool:
    """Whether it gives a probability for each class."""
    if hasattr(layer, "num_classes") and not _is_hub_task(layer):
        return layer.num_classes is not None
    if isinstance(layer, keras.Model):
        return is_classifier(layer.layers[-1])
    is_softmax = getattr(layer, "activation", None) in ("softmax", keras.activations.softmax)
    return is_softmax or isinstance(layer, keras.layers.Softmax) or layer.name == "probabilities"


def gives_logits(layer: keras.Layer) -> bool:
    """Whether it is known to: it is KerasHub's classifier, or ends in a layer named LOGITS."""
    if not isinstance(layer, keras.Model):
        return layer.name == LOGITS
    last = layer.layers[-1] if layer.layers else None
    return last is not None and (_is_linear(last) if _is_hub_task(layer) else gives_logits(last))


def _is_hub_task(layer: keras.Layer) -> bool:
    return all(hasattr(layer, name) for name in ("backbone", "preprocessor", "num_classes"))


def _is_linear(layer: keras.Layer) -> bool:
    return getattr(layer, "activation", "linear") in ("linear", keras.activations.linear)
