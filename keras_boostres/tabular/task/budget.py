"""Shares a fit's time limit and its progress bar among its parts."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator

import keras
import rich.console
import rich.progress

SECONDS_TO_TRACE = 4  # to trace a network's training step, which no time limit can cut short
REFIT_TIME = 1.6  # the time that trees take on all the rows, divided by their time on one fold
_MANY_ROWS = 50_000  # so many rows take as long to expand and score as a network takes to trace
_WARM_UP = 0.1  # the share of a run in which the learning rate rises


@dataclasses.dataclass(frozen=True)
class Budget:
    """A part of a fit: its deadline, and its stretch of the progress bar.

    Attributes:
        deadline: When this part should end, on the clock of `time.monotonic`.
        advance: A function that reports that a further fraction of this part is done.
        cancelled: An event that ends the time of every part at once.
    """

    deadline: float = math.inf
    advance: Callable[[float], None] = lambda fraction: None
    cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def seconds_left(self) -> float:
        """The time until the deadline, which is infinite without a time limit."""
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
    def cancelled_on_error(self) -> Iterator[None]:
        """After an error or Ctrl-C, let the work on any other thread stop at its next step."""
        try:
            yield
        except BaseException:
            self.cancelled.set()
            raise


@contextlib.contextmanager
def fit_budget(time_limit: float | None, verbose: int) -> Iterator[Budget]:
    """Yield the budget of a whole fit, and show its progress bar meanwhile."""
    # Some time is held back for the calibration and the importances, which cannot be cut short.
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
        self._seconds: float | None = None  # that were left after the first step
        self._done = 0.0  # the fraction of the run that is over
        self._step = self._earlier_steps = 0  # in all epochs, and in those before this one

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._earlier_steps = self._step

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self.peak_rate is not None:
            # The rate holds for all the steps of one call, so it is that of their middle.
            middle = min(self._done + 0.5 * self.model.steps_per_execution / self.steps, 0.95)
            self.model.optimizer.learning_rate = self.peak_rate * _one_cycle(middle)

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


def _one_cycle(done: float) -> float:
    """Return the learning rate, as a share of its peak, once this fraction of a run is over."""
    if done < _WARM_UP:
        return done / _WARM_UP
    return (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
