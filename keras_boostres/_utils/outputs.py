"""What a model's output means."""

import keras


def is_classifier(layer: keras.Layer) -> bool:
    """Whether it gives a probability for each class."""
    if hasattr(layer, "num_classes"):
        return layer.num_classes is not None
    if isinstance(layer, keras.Model):
        return is_classifier(layer.layers[-1])
    is_softmax = getattr(layer, "activation", None) in ("softmax", keras.activations.softmax)
    return is_softmax or isinstance(layer, keras.layers.Softmax) or layer.name == "probabilities"
