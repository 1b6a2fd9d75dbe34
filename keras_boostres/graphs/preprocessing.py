"""KerasHub's tasks keep their preprocessing outside their graph, where only `predict` runs it."""

import keras

from keras_boostres._outputs import LOGITS, gives_logits
from keras_boostres.graphs.replay import new_inputs


def has_text_preprocessor(model: keras.Model) -> bool:
    """Whether it is a KerasHub task whose preprocessor, such as a tokenizer, fits in no graph."""
    preprocessor = getattr(model, "preprocessor", None)
    is_task = isinstance(preprocessor, keras.Layer) and hasattr(model, "backbone")
    has_tokenizer = getattr(preprocessor, "tokenizer", None) is not None
    return is_task and (has_tokenizer or not hasattr(preprocessor, "image_converter"))


def with_preprocessing(model: keras.Model) -> keras.Model:
    """A functional model that takes what `model.predict` takes. It shares the model's layers."""
    preprocessor = getattr(model, "preprocessor", None)
    if not isinstance(preprocessor, keras.Layer) or not hasattr(model, "backbone"):
        preprocessor = None
    if preprocessor is None and not (gives_logits(model) and hasattr(model, "backbone")):
        return model
    if has_text_preprocessor(model):
        raise ValueError(
            f"{type(preprocessor).__name__} cannot become part of a graph. Set "
            "`model.preprocessor = None`, and preprocess the inputs yourself."
        )
    graph = keras.Model(model.input, model.output, name=f"{model.name}_graph")
    converter = preprocessor and preprocessor.image_converter
    if converter:
        inputs = keras.Input((None, None, model.input_shape[-1]), name="images")
        outputs = graph(converter(inputs))
    else:
        outputs = graph(inputs := new_inputs(model))
    if gives_logits(model):
        outputs = keras.layers.Identity(name=LOGITS)(outputs)
    return keras.Model(inputs, outputs, name=model.name)
