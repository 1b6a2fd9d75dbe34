"""How much work a fit may do, and how far it has come."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sized

import keras

# With less time than this, tracing a network would take most of it.
_SECONDS_A_NETWORK = 5
_MANY_ROWS = 50_000  # which take as long again to expand and score


@dataclasses.dataclass(frozen=True)
class Budget:
    """A part of a fit: its deadline, and its stretch of the progress bar."""

    deadline: float = math.inf  # on the clock of `time.monotonic`
    advance: Callable[[float], None] = lambda fraction: None
    cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.cancelled.is_set() else self.deadline - time.monotonic()

    def allows(self, networks: int, rows: Sized) -> bool:
        each = _SECONDS_A_NETWORK * (1 + min(len(rows) / _MANY_ROWS, 1))
        return self.seconds_left > networks * each

    def less(self, seconds: float) -> "Budget":
        return dataclasses.replace(self, deadline=self.deadline - seconds)

    def part(self, of_time_left: float, of_progress: float) -> "Budget":
        deadline = time.monotonic() + of_time_left * self.seconds_left
        return Budget(
            deadline, lambda fraction: self.advance(fraction * of_progress), self.cancelled
        )


class Pacer(keras.callbacks.Callback):
    """Reports a run's progress, and stops it at its deadline.

    Given a `peak_rate`, it also warms the learning rate up and lets it fall along a cosine, over
    the steps or the time, whichever runs out first: a run that is cut short still ends annealed.
    """

    def __init__(self, budget: Budget, steps: int, peak_rate: float | None = None) -> None:
        super().__init__()
        self.budget, self.steps, self.peak_rate = budget, steps, peak_rate
        self._seconds: float | None = None
        self._done, self._earlier_steps, self._step = 0.0, 0, 0

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._earlier_steps = self._step

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self.peak_rate is not None:
            at = min(self._done + 0.5 * self.model.steps_per_execution / self.steps, 0.95)
            fraction = at / 0.1 if at < 0.1 else (1 + math.cos(math.pi * (at - 0.1) / 0.9)) / 2
            self.model.optimizer.learning_rate = self.peak_rate * fraction

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        left = self.budget.seconds_left
        if self._seconds is None:  # the first call compiles, and says nothing of the pace
            self._seconds = left
        self._step = self._earlier_steps + batch + 1
        by_time = 1 - left / self._seconds if 0 < left < math.inf else float(left <= 0)
        done = min(max(self._step / self.steps, by_time), 1)
        self.budget.advance(done - self._done)
        self._done = done
        if left <= 0:
            self.model.stop_training = True
