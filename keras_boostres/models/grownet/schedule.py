"""GrowNet's growth schedule: the passes that make a round, and the size of the steps in a pass."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_boostres._typing import Tensor
from keras_boostres.data.passes import Passes
from keras_boostres.models.growing_model import Logs

if TYPE_CHECKING:
    from keras_boostres.models.grownet.model import GrowNet


class GrowthSchedule:
    """Runs the rounds of one compiled GrowNet.

    Attributes:
        current_pass: "stage" or "corrective" while a pass runs, and None outside `fit`.
    """

    def __init__(self) -> None:
        self.current_pass: str | None = None
        self._traced_steps: dict[str, Any] = {}  # Keras's `train_function` for each kind of pass
        self._fresh_optimizer_state: list[np.ndarray] | None = None

    def train_round(
        self, model: "GrowNet", passes: Passes, callback: keras.callbacks.Callback
    ) -> Logs:
        """Add a learner and train it, if there is room for one. Then correct, if that is due."""
        number, stages = int(model.rounds.numpy()), model.count_stages()
        grows = model.grows and stages < model.num_stages
        corrects = model.correct_every and (not grows or (number + 1) % model.correct_every == 0)
        if not (grows or corrects):
            raise ValueError(
                "All stages are grown, and correct_every=None leaves nothing to train."
            )
        model.stages.assign(stages + grows)
        logs: Logs = {}
        if grows:
            logs |= self._train_pass(model, "stage", passes, 2 * number, callback)
        if corrects:
            logs |= self._train_pass(model, "corrective", passes, 2 * number + 1, callback)
        return logs

    def _train_pass(
        self,
        model: "GrowNet",
        kind: str,
        passes: Passes,
        number: int,
        callback: keras.callbacks.Callback,
    ) -> Logs:
        if passes.length:
            model.pass_length.assign(passes.length)
        self._restart_optimizer(model)
        with self._taking_steps_of(model, kind):
            logs = model.train_pass(model, passes.batches(number), callback)
        if not model.stop_training:  # a stream of unknown length has now shown it
            model.pass_length.assign(int(model.optimizer.iterations.numpy()))
        return logs

    @contextlib.contextmanager
    def _taking_steps_of(self, model: "GrowNet", kind: str) -> Iterator[None]:
        """Let Keras run this kind of step. It traces `train_step` once, so each kind is kept."""
        outside_fit = model.train_function
        self.current_pass, model.train_function = kind, self._traced_steps.get(kind)
        # JAX finds its traces by the function, and would reuse the other kind's for the method.
        model.train_step = functools.partial(model.train_step)  # type: ignore[method-assign]
        try:
            yield
        finally:
            del model.train_step
            self._traced_steps[kind] = model.train_function
            self.current_pass, model.train_function = None, outside_fit

    def _restart_optimizer(self, model: "GrowNet") -> None:
        """Put the optimizer back before its first step, but keep its learning rate.

        With the moments of earlier passes, a new learner's first steps would be far too large.
        """
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        if self._fresh_optimizer_state is None:
            fresh = model.fresh_optimizer()
            fresh.build(model.trainable_variables)
            self._fresh_optimizer_state = [variable.numpy() for variable in fresh.variables]
        pairs = zip(model.optimizer.variables, self._fresh_optimizer_state, strict=True)
        for variable, value in pairs:
            if variable.name != "learning_rate":
                variable.assign(value)


def annealing_factor(step: Tensor, pass_length: Tensor, learners: Tensor) -> Tensor:
    """Return the factor on the optimizer's step.

    It rises over the first tenth of a pass and falls to 0 over the rest, if the pass's length is
    known. It is also divided by the square root of the number of learners, whose steps add up.
    """
    step, length = ops.cast(step, "float32"), ops.cast(pass_length, "float32")
    rise = ops.ceil(0.1 * length)
    factor = ops.minimum((step + 1) / rise, (length - step) / (length - rise + 1))
    return ops.where(step < length, factor, 1.0) * ops.rsqrt(ops.cast(learners, "float32"))
