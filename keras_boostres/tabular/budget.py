"""How much work a fit may do, and how far it has come."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator

import keras
import rich.console
import rich.progress

SECONDS_TO_TRACE = 4  # a network's, which no time limit can cut short
REFIT_TIME = 1.6  # of trees on all the rows, relative to their time on one fold
_MANY_ROWS = 50_000  # take as long to expand and score as a network takes to trace


@dataclasses.dataclass(frozen=True)
class Budget:
    """A part of a fit: its deadline, and its stretch of the progress bar.

    Attributes:
        deadline: On the clock of `time.monotonic`.
        advance: Reports that a further fraction of this part is done.
        cancelled: Ends the time of every part at once, after an error on another thread.
    """

    deadline: float = math.inf
    advance: Callable[[float], None] = lambda fraction: None
    cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.cancelled.is_set() else self.deadline - time.monotonic()

    def has_time_for_networks(self, rows: int, times: int = 1) -> bool:
        """Return whether there is time to set up networks on so many rows, so many times over."""
        return self.seconds_left > times * SECONDS_TO_TRACE * (1 + min(rows / _MANY_ROWS, 1))

    def less(self, seconds: float) -> "Budget":
        """Return this budget with so many seconds set aside."""
        return dataclasses.replace(self, deadline=self.deadline - seconds)

    def part(self, of_time_left: float, of_progress: float) -> "Budget":
        """Return a budget, starting now, with these shares of the time and of the progress bar."""
        deadline = time.monotonic() + of_time_left * self.seconds_left
        return Budget(
            deadline, lambda fraction: self.advance(fraction * of_progress), self.cancelled
        )

    def split(self, count: int) -> Iterator["Budget"]:
        """Yield equal parts, one after another. Each passes on the time that it does not use."""
        return (self.part(1 / (count - index), 1 / count) for index in range(count))


@contextlib.contextmanager
def fit_budget(time_limit: float | None, verbose: int) -> Iterator[Budget]:
    """Yield the budget of a whole fit, and show its progress bar meanwhile."""
    # What is held back is for packing, calibration and importances, which cannot be cut short.
    deadline = math.inf if time_limit is None else time.monotonic() + 0.9 * time_limit - 1.5
    console = rich.console.Console(stderr=True)
    is_watched = verbose == 0 and console.is_terminal
    with rich.progress.Progress(
        console=console, transient=is_watched, disable=not (is_watched or verbose > 0)
    ) as progress:
        bar = progress.add_task("Fitting", total=1)
        yield Budget(deadline, lambda fraction: progress.advance(bar, fraction))
        progress.update(bar, completed=1)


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
