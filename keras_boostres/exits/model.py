"""The model that `kb.early_exit` returns."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.keras_internals import (
    after_loading,
    layers_within,
    loss_and_metrics,
    take_inputs_as_given,
)
from keras_boostres._io.archives import for_this_keras
from keras_boostres._outputs import OutputMeaning
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.exits.blocks import READ_OUTS
from keras_boostres.exits.layers import Exit
from keras_boostres.exits.layouts import count_read_outs, ending_in
from keras_boostres.exits.litert_file import checked_file
from keras_boostres.exits.probe import checked_by_probe, make_probe
from keras_boostres.exits.record import Record
from keras_boostres.exits.report import Report, report_on
from keras_boostres.exits.rows import Batches, as_state, preprocessed
from keras_boostres.exits.runners import Runners
from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.equivalence import in_float32
from keras_boostres.graphs.replay import new_inputs
from keras_boostres.layers.image_input import class_names_of
from keras_boostres.stages import as_staged


@keras.saving.register_keras_serializable(package="keras_boostres")
class EarlyExit(keras.Model):
    """A classifier whose rows each stop at the first exit that is sure enough of their class.

    Args:
        model: A functional classifier. If a shared head's read-outs are the exits, it may still be
            trained. Otherwise it is a copy, whose weights must not change.
        record: What was found and chosen when the exits were made.
        exits: A fitted exit for each block but the last, or none for a shared head. Those that the
            plan leaves out serve `kb.truncate` alone.
        int8_exits: The same for the int8 model, whose last block has one too.
    """

    def __init__(
        self,
        model: keras.Model,
        record: Record,
        exits: Sequence[Exit] = (),
        int8_exits: Sequence[Exit] = (),
        **kwargs: Any,
    ) -> None:
        # Its layers keep their own dtypes. Under another policy Keras would round folded kernels.
        super().__init__(**kwargs | {"dtype": "float32"})
        self.supports_jit = keras.backend.backend() == "jax"  # Elsewhere the batch shrinks.
        self.autocast = False
        take_inputs_as_given(self)  # Each input has a dtype of its own.
        self.exits = list(exits)
        self.int8_exits = list(int8_exits)
        self.model = model
        self.record = record
        self._int8_stages = b""
        self._probe = b""
        self._runners: Runners | None = None
        self._when_loaded = after_loading(self._check_guarantee)
        self.built = True

    def seal(self, int8_stages: bytes = b"") -> None:
        """Tie the guarantee to the weights and the computation as they are now."""
        self.record = dataclasses.replace(self.record, checksum=_checksum(self))
        self._probe = make_probe(self.model, self.record)
        self._int8_stages = int8_stages
        self.runners()

    def _check_guarantee(self) -> None:
        """Give up what new weights or new code have made untrue, and lay the stages out anew."""
        record = self.record
        checksum = _checksum(self)
        if record.checksum is None and record.plan.guarantee:  # Release 0.2.0 kept no checksum.
            record = dataclasses.replace(record, checksum=checksum)
        has_same_weights = record.checksum == checksum
        if record.runs_in_int8 and not (has_same_weights and self._int8_stages):
            record = dataclasses.replace(record, int8_plan=None)
        if has_same_weights and self._probe:
            record = checked_by_probe(self._probe, self.model, record)
        self.record = record
        self._runners = None
        self.runners()

    def runners(self) -> Runners:
        """Return the stages. Keras would read a property too soon, before it loads weights."""
        shares_weights = self.record.blocks == READ_OUTS
        self._runners = self._runners or Runners(
            self.model, self.record, self.exits, self._int8_stages, follow_training=shares_weights
        )
        return self._runners

    @property
    def guarantee(self) -> dict[str, Any] | None:
        """What calibration showed for `predict`, or None if the weights have changed since."""
        found = self.record.plan_in_use.guarantee
        if found is None or self.record.checksum != _checksum(self):
            return None
        return dataclasses.asdict(found)

    @property
    def output_meaning(self) -> OutputMeaning:
        return self.record.meaning

    @property
    def class_names(self) -> tuple[Any, ...] | None:
        """The name of each output, if the whole model has any."""
        return class_names_of(self.model)

    @property
    def input(self) -> Any:
        return new_inputs(self.model)

    @property
    def input_shape(self) -> Shape:
        return keras.tree.map_structure(lambda x: x.shape, self.input)

    def call(self, inputs: Any) -> Tensor:
        runners = self.runners()
        return runners.in_graph(as_state(inputs, runners.inputs, ops.convert_to_tensor))

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        (output,) = self.model.outputs
        return keras.KerasTensor((None, output.shape[1]), output.dtype)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> np.ndarray:
        """Predict as any Keras model does. Rows that go on are pooled into full batches."""
        batches = Batches(x, self.model, batch_size)
        hooks = keras.callbacks.CallbackList(
            callbacks,
            add_progbar=verbose != 0,
            model=self,
            verbose=verbose,
            epochs=1,
            steps=steps or batches.count,
        )

        def with_callbacks() -> Iterator[Any]:
            for step, (inputs, _, _) in enumerate(itertools.islice(batches, steps)):
                hooks.on_predict_batch_begin(step)
                yield inputs
                hooks.on_predict_batch_end(step)

        hooks.on_predict_begin()
        answers = self.runners().predict(with_callbacks(), batches.size)
        hooks.on_predict_end()
        return answers

    def predict_on_batch(self, x: Any) -> np.ndarray:
        inputs = preprocessed(x, self.model)
        return self.runners().predict([inputs], len(keras.tree.flatten(inputs)[0]))

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Evaluate as any Keras model does, but on the answers of `predict` and not of `call`."""
        judge = _Judge(self.model)
        if self.compiled:
            judge.compile(**loss_and_metrics(self), jit_compile=False)
        batches = Batches(x, self.model, batch_size, y, sample_weight)
        answered = (
            keras.utils.pack_x_y_sample_weight(
                self.runners().predict([x], batches.size), y, weights
            )
            for x, y, weights in batches
        )
        steps = steps or batches.count
        return judge.evaluate(answered, None, None, verbose, None, steps, *args, **kwargs)

    def exit_stages(self, x: Any, batch_size: int | None = None) -> np.ndarray:
        """Return the block, counted from 1, at which each row stops.

        A row that int8 leaves in doubt, and that runs again in float32, gets one past the last.

        Args:
            x: Rows, in any form that `predict` takes.
            batch_size: The number of rows in a batch, for arrays. Defaults to 32.
        """
        batches = Batches(x, self.model, batch_size)
        taken = self.runners().stages_taken((inputs for inputs, _, _ in batches), batches.size)
        return np.array(self.record.stopping_blocks(self.count_stages()))[taken]

    def report(self, x: Any, *, batch_size: int | None = None, verbose: int = 1) -> Report:
        """Show where rows stop, what becomes of each class, the guarantee, and the measured times.

        It prints them, except in a notebook, which renders the result with a plot of speed against
        disagreement. Elsewhere `plot()` on the result draws that.

        Args:
            x: Rows that the exits were not made from, in any form that `predict` takes.
            batch_size: The number of rows in a batch, for arrays. Defaults to the size that the
                exits were made for.
            verbose: 0 prints nothing.
        """
        batches = Batches.maybe_labelled(x, self.model, batch_size or self.record.batch_size)
        is_guaranteed = self.guarantee is not None
        return report_on(self.runners(), batches, self.count_stages(), is_guaranteed, verbose)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "An early-exit model does not train. Train the model, then call `kb.early_exit` again."
        )

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        self._check_guarantee()

    # `kb.truncate` and `kb.staged_predict` call the next four.

    def count_stages(self) -> int:
        return len(self.record.blocks.ends) or count_read_outs(self.model)

    def stage_rates(self) -> Rates:
        return as_staged(self.model).stage_rates()

    def truncated(self, stages: int) -> keras.Layer:
        if self.record.blocks == READ_OUTS:
            return as_staged(self.model).truncated(stages)
        if stages == self.count_stages():
            return copied(self.model)
        return ending_in(self.exits[stages - 1], stages - 1, self.model, self.record.blocks)

    def without_exits(self) -> keras.Model:
        return self.model

    # `kb.export` calls the next two.

    def for_saved_model(self) -> "EarlyExit":
        """Return a twin with the float32 exits alone, whose convolutions hold constants."""
        model = in_float32(self.model)
        record = dataclasses.replace(self.record, int8_plan=None)
        twin = EarlyExit(model, record, self.exits, name=self.name)
        twin._runners = Runners(model, record, self.exits)
        return twin

    def to_litert(self, outputs: Callable[[Tensor], dict[str, Tensor]]) -> bytes:
        """Return one file that trims, stops and falls back as `predict` does."""
        if self.record.runs_in_int8:
            return checked_file(self.runners(), self.int8_exits, outputs)
        return checked_file(self.for_saved_model().runners(), (), outputs)

    # Keras calls the rest as it saves and loads.

    def get_config(self) -> Config:
        parts = {"model": self.model, "exits": self.exits, "int8_exits": self.int8_exits}
        parts["record"] = dataclasses.asdict(self.record)
        return keras.Layer.get_config(self) | keras.saving.serialize_keras_object(parts)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        config = keras.saving.deserialize_keras_object(for_this_keras(config), custom_objects)
        stored = config.pop("record", None)
        record = Record.from_config(stored) if stored else Record.from_release_0_2(config)
        return cls(record=record, **config)

    def compile_from_config(self, config: Config) -> None:
        # The source's own loss may be unknown here, and only `evaluate` would miss it.
        with contextlib.suppress(TypeError, ValueError):
            super().compile_from_config(config)

    def save_assets(self, folder: str) -> None:
        Path(folder, "probe.npz").write_bytes(self._probe)
        Path(folder, "int8_stages.tflite").write_bytes(self._int8_stages)

    def load_assets(self, folder: str | None) -> None:
        if folder and Path(folder, "probe.npz").exists():  # Release 0.2.0 has neither file.
            self._probe = Path(folder, "probe.npz").read_bytes()
            self._int8_stages = Path(folder, "int8_stages.tflite").read_bytes()


@keras.saving.register_keras_serializable(package="keras_boostres")
class FittedEarlyExit(EarlyExit):
    """The name under which release 0.2.0 saved a model with fitted exits."""


class _Judge(keras.Model):
    """Scores the answers that it is given. It holds the model for the sake of its regularisers."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(dtype="float32", name="judge")
        self.model = model
        self.built = True

    def call(self, answers: Tensor) -> Tensor:
        return answers


def _checksum(model: keras.Model) -> int:
    """Return a checksum of the weights as they are saved, which merges LoRA's into their kernel."""
    adapted = [layer for layer in layers_within(model) if getattr(layer, "lora_enabled", False)]
    merged = {id(weight) for layer in adapted for weight in layer.weights}
    values = [weight for weight in model.weights if id(weight) not in merged]
    for layer in adapted:
        layer.save_own_variables(store := dict[str, Tensor]())
        values += store.values()
    checksum = 1
    for value in values:
        checksum = zlib.crc32(ops.convert_to_numpy(value).tobytes(), checksum)
    return checksum
