"""Puts the two ways to run an early-exit model behind one object, which compiles each on demand."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres._typing import Tensor
from keras_boostres.exits.layers import Exit
from keras_boostres.exits.layouts import with_exits
from keras_boostres.exits.litert import load_stages
from keras_boostres.exits.padding import trimmed
from keras_boostres.exits.record import Record
from keras_boostres.exits.rows import Arrays, State, as_state, in_windows
from keras_boostres.exits.scheduler import RowScheduler, Scheduler, compiled
from keras_boostres.graphs.replay import symbolic_inputs


@dataclasses.dataclass
class Runners:
    """Runs a model with its exits. It holds constants, so a change of weights needs a new one.

    Attributes:
        int8_stages: The file from `convert_stages`, if the record's plan in use is for int8.
        follow_training: Whether convolutions read the model's current weights after all.
    """

    model: keras.Model
    record: Record
    exits: Sequence[Exit]
    int8_stages: bytes = b""
    follow_training: bool = False

    def __post_init__(self) -> None:
        record = self.record
        self.inputs = symbolic_inputs(self.model)
        self.variables = [*self.model.variables, *(v for e in self.exits for v in e.variables)]
        self.cascade = with_exits(
            self.model,
            record.blocks,
            self.exits,
            record.plan.kept,
            record.meaning,
            follow_training=self.follow_training,
        )

    def in_graph(self, state: State, batch_size: int | None = None) -> Tensor:
        """Answer a batch in float32 with the backend's operations, as a SavedModel does."""
        if keras.backend.backend() == "jax":  # It fixes all shapes within a trace.
            return self.cascade.run(state, self.record.plan.threshold, shrinks=False)
        shrinks = (batch_size or self.record.batch_size) > 1
        state = trimmed(state, self.record.paddings)
        return self.cascade.run(state, self.record.plan.threshold, shrinks=shrinks)

    def compiled_graph(self, batch_size: int) -> Scheduler:
        """Return `in_graph` as a scheduler of one stage. This needs TensorFlow."""

        def body(state: State) -> tuple[list[Tensor], State]:
            return [self.in_graph(state, batch_size)], {}

        return Scheduler([compiled(self.cascade.stages[0], self.variables, body)], paddings=())

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        """The stages that `predict` runs."""
        paddings = self.record.paddings
        if not self.record.runs_in_int8:
            return Scheduler.of(self.cascade, self.variables, paddings)
        whole = with_exits(self.model, self.record.blocks, (), (), self.record.meaning)
        fallback = Scheduler.of(whole, self.variables, paddings)
        return RowScheduler(load_stages(self.int8_stages), paddings, fallback)

    @functools.cached_property
    def _for_single_rows(self) -> Scheduler:
        """Single rows have nothing to pool, and one graph spares them a call for each stage."""
        is_graph = keras.backend.backend() == "tensorflow" and not self.record.runs_in_int8
        return self.compiled_graph(1) if is_graph else self.scheduler

    def windows(self, batches: Iterable[Any], size: int) -> Iterable[Arrays]:
        """Return the model's inputs, which come in batches of `size`, as a scheduler takes them."""
        return in_windows((as_state(x, self.inputs) for x in batches), size)

    def predict(self, batches: Iterable[Any], size: int) -> np.ndarray:
        """Return each row's answer."""
        scheduler = self._for_single_rows if size == 1 else self.scheduler
        threshold = self.record.plan_in_use.threshold
        found = [scheduler.run(rows, threshold, size)[0] for rows in self.windows(batches, size)]
        return np.concatenate(found)

    def stages_taken(self, batches: Iterable[Any], size: int) -> np.ndarray:
        """Return the position of the stage that answers each row."""
        threshold = self.record.plan_in_use.threshold
        found = [
            self.scheduler.run(rows, threshold, size)[1] for rows in self.windows(batches, size)
        ]
        return np.concatenate(found)
