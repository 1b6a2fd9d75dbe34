"""A shared-head model that stops each row at its first confident stage."""

import types
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._utils.backend import branch
from keras_boostres._utils.checks import check_number
from keras_boostres._utils.eager import in_chunks
from keras_boostres._utils.typing import Shape, Tensor
from keras_boostres.graphs.segments import Segments
from keras_boostres.models.configured_model import ConfiguredModel

DEFAULT_CONFIDENCE = 0.95


def early_exit(
    model: keras.Model,
    confidence: float | None = None,
    *,
    validation_data: tuple[Any, Any] | None = None,
    max_accuracy_loss: float = 0.005,
) -> keras.Model:
    """A model in which each row stops at its first confident stage. It shares `model`'s weights.

    Later blocks run only on the rows that are left, and no row's answer depends on its batch. It
    predicts, evaluates, saves and exports; train `model` itself. Its `confidence` is the threshold,
    and `exit_stages(x)` gives each row's stage.

    Args:
        model: A classifier with a shared head: from the zoo, or `boostify(shared_head=True)`.
        confidence: The probability of its likeliest class at which a row stops. Defaults to 0.95.
        validation_data: Held-out inputs and class numbers, on which to choose `confidence`.
        max_accuracy_loss: The accuracy that may be lost on them: 0.005 is half a point.

    Example:
        >>> quick = kb.early_exit(kb.zoo.resnet_dt_shared(4, 2, num_trees=3), confidence=0.4)
        >>> quick.exit_stages(np.ones((2, 4))).tolist()
        [1, 1]
    """
    if validation_data is None:
        return EarlyExit(model, DEFAULT_CONFIDENCE if confidence is None else confidence)
    if confidence is not None:
        raise ValueError("Pass `confidence`, or `validation_data` to choose it on, but not both.")
    check_number("max_accuracy_loss", max_accuracy_loss, 0, 1, ends="[)")
    x, y = np.asarray(validation_data[0]), np.ravel(validation_data[1])
    if len(x) != len(y):
        raise ValueError(f"There are {len(x)} rows and {len(y)} class numbers.")
    probabilities = in_chunks(EarlyExit(model, 1.0).stage_probabilities, x)
    return EarlyExit(model, _lowest_confidence(probabilities, y, max_accuracy_loss))


@keras.saving.register_keras_serializable(package="keras_boostres")
class EarlyExit(ConfiguredModel):
    """See `kb.early_exit`."""

    config_names = ("model", "confidence")

    def __init__(self, model: keras.Model, confidence: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_number("confidence", confidence, 0, 1, ends="[]")
        self.model, self.confidence = model, confidence
        # Hidden from Keras's tracking, which has these layers in `model` already.
        self._hidden = types.SimpleNamespace(segments=Segments(model))
        self.supports_jit = False  # the batch shrinks as it goes
        self.autocast = False
        self.build(self.input_shape)

    @property
    def input(self) -> Tensor:
        return self._hidden.segments.inputs

    @property
    def input_shape(self) -> Shape:
        return keras.tree.map_structure(lambda x: x.shape, self.input)

    def build(self, input_shape: Shape) -> None:
        """`model` arrives built."""

    def call(self, inputs: Tensor) -> Tensor:
        return self._from_stage(0, self._hidden.segments.start(inputs))[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (None, self._hidden.segments.units)

    def exit_stages(self, x: Any) -> np.ndarray:
        """The stage, from 1, at which each row stops."""
        start = self._hidden.segments.start
        return in_chunks(lambda rows: self._from_stage(0, start(rows))[1], np.asarray(x))

    def stage_probabilities(self, inputs: Tensor) -> Tensor:
        """`(rows, stages, classes)`, without stopping."""
        segments = self._hidden.segments
        values, stages = segments.start(inputs), []
        for stage in range(len(segments)):
            logits, values = segments.run(stage, values)
            stages.append(_probabilities(logits))
        return ops.stack(stages, axis=1)

    def _from_stage(self, stage: int, values: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        segments = self._hidden.segments
        logits, values = segments.run(stage, values)
        here = (
            segments.read_out.link(logits),
            ops.cast(ops.zeros_like(logits[:, 0]), "int32") + stage + 1,
        )
        if stage == len(segments) - 1:
            return here
        # A threshold of 1 is never passed, however a probability rounds.
        is_sure = ops.max(_probabilities(logits), axis=1) > self.confidence
        left = ops.cast(ops.nonzero(ops.logical_not(is_sure))[0], "int32")

        def go_on() -> tuple[Tensor, ...]:
            later = self._from_stage(stage + 1, segments.rows_of(values, left))
            return tuple(map(ops.scatter_update, here, [left[:, None]] * 2, later))

        return branch(ops.all(is_sure), lambda: here, go_on)


def _probabilities(logits: Tensor) -> Tensor:
    return ops.softmax(ops.pad(logits, [(0, 0), (1, 0)]) if logits.shape[-1] == 1 else logits)


def _lowest_confidence(probabilities: np.ndarray, y: np.ndarray, allowed_loss: float) -> float:
    """Going down from 1, the last threshold before too much is lost: a lucky lower one is noise."""
    confidences, is_right = probabilities.max(axis=2), probabilities.argmax(axis=2) == y[:, None]
    confidences[:, -1], chosen = np.inf, 1.0
    for threshold in np.arange(199, 0, -1) / 200:
        exits = np.argmax(confidences > threshold, axis=1)
        if is_right[:, -1].mean() - is_right[np.arange(len(y)), exits].mean() > allowed_loss:
            break
        chosen = float(threshold)
    return chosen
