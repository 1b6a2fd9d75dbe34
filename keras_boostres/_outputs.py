"""What a model's output means: which kind of classes it stands for, and in which form.

The meaning is read from what a model declares, and never from a layer's name or from its values.
A model or layer whose `call` cannot be read declares it as the attribute `output_meaning`.
"""

import contextlib
import dataclasses
from typing import Any

import keras
from keras import losses, ops

from keras_boostres._backend.keras_internals import graph_of, has_graph, producer_of
from keras_boostres._checks import check_choice
from keras_boostres._typing import Config, Tensor

_CROSS_ENTROPIES = {
    losses.binary_crossentropy: "sigmoid",
    losses.binary_focal_crossentropy: "sigmoid",
    losses.categorical_crossentropy: "softmax",
    losses.categorical_focal_crossentropy: "softmax",
    losses.sparse_categorical_crossentropy: "softmax",
}
_REGRESSION_LOSSES = (
    losses.huber,
    losses.log_cosh,
    losses.mean_absolute_error,
    losses.mean_absolute_percentage_error,
    losses.mean_squared_error,
    losses.mean_squared_logarithmic_error,
    losses.poisson,
)
# Keras has most of these both as a layer and as a private operation, so they go by class name.
_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "log_softmax"}
_PASSING_ON = ("Activation", "Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze")
_MEANS = ("Average", "GlobalAveragePooling1D", "GlobalAveragePooling2D", "Mean")


@dataclasses.dataclass(frozen=True)
class OutputMeaning:
    """How a classifier's output stands for its classes. It is stored as `dataclasses.asdict`.

    Attributes:
        activation: "softmax" if each row has one class, or "sigmoid" if each unit is a yes or no.
        applied: What the model has itself applied to its logits: "softmax", "sigmoid",
            "log_softmax" or "linear".
    """

    activation: str
    applied: str

    @property
    def is_logits(self) -> bool:
        """Whether the output becomes probabilities only once `activation` is applied to it."""
        return self.applied != self.activation

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return the probability of each unit, from the model's output."""
        return getattr(ops, self.activation)(outputs) if self.is_logits else outputs

    def class_probabilities(self, outputs: Tensor) -> Tensor:
        """Return `probabilities`, with a lone unit as the two classes "no" and "yes"."""
        each = self.probabilities(outputs)
        return ops.concatenate([1 - each, each], axis=-1) if each.shape[-1] == 1 else each


SOFTMAX = OutputMeaning("softmax", "softmax")
SIGMOID = OutputMeaning("sigmoid", "sigmoid")
_BY_APPLIED = {
    "softmax": SOFTMAX,
    "sigmoid": SIGMOID,
    "log_softmax": OutputMeaning("softmax", "log_softmax"),
}


@keras.saving.register_keras_serializable(package="keras_boostres")
class Logits(keras.layers.Identity):
    """Ends a functional model, to declare that its output is a classifier's logits.

    Args:
        logits_for: "softmax" or "sigmoid". It holds unless a compiled loss or a caller says which.
    """

    def __init__(self, logits_for: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice("logits_for", logits_for, ["softmax", "sigmoid"])
        self.logits_for = logits_for
        self.autocast = False

    def get_config(self) -> Config:
        return {**super().get_config(), "logits_for": self.logits_for}


def meaning_of(model: keras.Model, activation: str | None = None) -> OutputMeaning | None:
    """Return what a model's one output means, or None if it is not known to be a classifier's.

    Args:
        model: A built model.
        activation: The caller's word on the kind of classes: "softmax" or "sigmoid".

    Raises:
        ValueError: If `activation` contradicts the model's last activation or its compiled loss.
    """
    check_choice("activation", activation, ["softmax", "sigmoid", None])
    meaning = _declared_by(model) or _read_meaning(model, activation)
    if activation is None or (meaning and meaning.activation == activation):
        return meaning
    found = f"is for a {meaning.activation}" if meaning else "is not one tensor"
    raise ValueError(
        f"By its shape, last activation or compiled loss, the output of {model.name!r} {found}. "
        f"Received: activation={activation!r}."
    )


def required_meaning(model: keras.Model, activation: str | None = None) -> OutputMeaning:
    """Return `meaning_of` a model that must be a classifier."""
    if meaning := meaning_of(model, activation):
        return meaning
    raise ValueError(
        f"{model.name!r} is not known to be a classifier with one output. Only classes are kept, "
        "and not the values of a regression, a ranking score or an embedding. If the output is "
        'logits, pass activation="softmax" for one class a row, or activation="sigmoid" for a yes '
        "or no in each unit. If it is probabilities, compile the model with its cross-entropy."
    )


def logits_for(model: keras.Model) -> str | None:
    """Return the activation that a model's output awaits, if that output is known to be logits."""
    meaning = meaning_of(model)
    return meaning.activation if meaning and meaning.applied == "linear" else None


def is_hub_task(model: keras.Layer) -> bool:
    """Return whether a model is a KerasHub task, without importing KerasHub."""
    return hasattr(model, "backbone") and hasattr(model, "preprocessor")


def _declared_by(layer: keras.Operation) -> OutputMeaning | None:
    """Return a layer's `output_meaning`. Our own layers with `num_classes` give probabilities."""
    is_ours = any(kind.__module__.startswith("keras_boostres.") for kind in type(layer).__mro__)
    has_classes = is_ours and getattr(layer, "num_classes", None)
    return getattr(layer, "output_meaning", SOFTMAX if has_classes else None)


def _read_meaning(model: keras.Model, activation: str | None) -> OutputMeaning | None:
    outputs = keras.tree.flatten(_opened(model))
    if len(outputs) != 1:
        return None
    (output,) = outputs
    is_lone = output is not None and (len(output.shape) == 1 or output.shape[-1] == 1)
    last = None if output is None else _last_activation(output)
    loss, from_logits = _compiled_loss(model)
    is_regression = loss in _REGRESSION_LOSSES and activation is None
    if last == SIGMOID:  # A sigmoid also bounds the output of a regression.
        return None if is_regression else SIGMOID
    if isinstance(last, OutputMeaning) and last.applied != "linear":
        return None if is_lone else last

    by_loss = _CROSS_ENTROPIES.get(loss)
    if is_lone and by_loss == "softmax":  # such a loss is constant, so it says nothing
        by_loss = None
    if by_loss and not from_logits:  # The loss takes probabilities, which a linear layer is not.
        if last is None:
            return _BY_APPLIED[by_loss]
        by_loss = None
    by_config = last.activation if isinstance(last, OutputMeaning) else None
    if is_hub_task(model):
        by_loss = activation or by_loss  # since KerasHub compiles a task that nobody asked it to
        by_config = "softmax" if hasattr(model, "num_classes") and not is_lone else None
    kind = by_loss or activation or (None if is_regression else by_config)
    return OutputMeaning("sigmoid" if is_lone else kind, "linear") if kind else None


def _compiled_loss(model: keras.Model) -> tuple[Any, bool]:
    """Return the function behind a model's one compiled loss, and whether it takes logits."""
    loss, *others = keras.tree.flatten(getattr(model, "loss", None)) or [None]
    if loss is None or others:
        return None, False
    loss = losses.get(loss)
    function = getattr(loss, "fn", loss)
    has_options = isinstance(loss, keras.Loss) and function in _CROSS_ENTROPIES
    return function, has_options and loss.get_config()["from_logits"]


def _last_activation(tensor: Tensor) -> OutputMeaning | str | None:
    """Return the meaning that a symbolic tensor was given, "linear" after a kernel, or None."""
    operation, (args, kwargs), outputs = producer_of(tensor)
    if meaning := _declared_by(operation):
        return meaning
    if kind := getattr(operation, "logits_for", None):
        return OutputMeaning(kind, "linear")
    if isinstance(operation, keras.layers.TimeDistributed):
        operation = operation.layer
    name = type(operation).__name__
    is_stock = type(operation).__module__.startswith(("keras.", "keras_boostres."))
    if isinstance(operation, keras.Model | keras.layers.Lambda) or not is_stock:
        inner = keras.tree.flatten(_opened(operation, (args, kwargs)))
        inner = inner[[id(each) for each in outputs].index(id(tensor)) % len(inner)]
        return None if inner is None else _last_activation(inner)

    function = getattr(operation, "activation", None) or "linear"
    applied = _ACTIVATIONS.get(name) or getattr(function, "__name__", function)
    applied = str(applied).removesuffix("_v2")  # as in the name of `tf.nn.softmax`
    if applied != "linear":
        is_across_units = getattr(operation, "axis", -1) in (-1, len(tensor.shape) - 1)
        return _BY_APPLIED.get(applied) if is_across_units else None
    if name not in _PASSING_ON + _MEANS:
        return "linear" if hasattr(operation, "activation") else None
    sources = [x for x in keras.tree.flatten((args, kwargs)) if isinstance(x, keras.KerasTensor)]
    sources = sources if name == "Average" else sources[:1]  # any others are masks
    steps = {_last_activation(source) for source in sources}
    if len(steps) > 1 or (steps == {SOFTMAX} and sources[0].shape[-1] != tensor.shape[-1]):
        return None
    return steps.pop()


def _opened(layer: keras.Layer, arguments: Any = None) -> Any:
    """Return the symbolic outputs of the steps inside a layer or model, or None if they are hidden.

    They are hidden by a `call` that uses the backend's own operations.
    """
    if has_graph(layer):
        return graph_of(layer).output
    with contextlib.suppress(Exception):
        if arguments is None and graph_of(layer):
            arguments = [graph_of(layer).input], {}
        elif arguments is None:
            shape = layer.get_build_config()["input_shape"]
            arguments = [keras.Input(shape[1:])], {}
        return layer.call(*arguments[0], **arguments[1])
    return None
