"""Keeps the exits that save time on this processor, and calibrates their threshold."""

import dataclasses
import timeit
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from keras_boostres._outputs import OutputMeaning
from keras_boostres.exits import fitting
from keras_boostres.exits.calibration import (
    CONFIDENCES,
    LOG_ODDS,
    ExitLogits,
    Guarantee,
    Outcomes,
    exits_taken,
    lowest_threshold,
    mistakes_allowed,
    rare_class_outcomes,
)
from keras_boostres.exits.classes import as_choices, checked_labels, logits_of
from keras_boostres.exits.layers import Exit
from keras_boostres.exits.layouts import BLOCKS, READINGS
from keras_boostres.exits.record import Plan
from keras_boostres.exits.rows import Arrays
from keras_boostres.exits.sampling import Sample, UserRows
from keras_boostres.exits.scheduler import RowScheduler, Scheduler

# A smaller gain than this may be an error of timing, or be lost in an export.
MIN_SPEEDUP = 1.05


@dataclasses.dataclass(frozen=True)
class Costs:
    """The seconds that a row takes in each block, and in the exit after each block but the last.

    Attributes:
        batch_size: The number of rows that the stages take at once.
    """

    blocks: np.ndarray
    exits: np.ndarray
    batch_size: int

    def with_fallback(self, seconds: float) -> Self:
        """Return the costs in int8, whose last block has an exit and is followed by a fallback."""
        blocks = np.r_[self.blocks, seconds]
        return dataclasses.replace(self, blocks=blocks, exits=np.r_[self.exits, 0])

    def mean_time(self, scores: np.ndarray, threshold: float, kept: list[int]) -> float:
        """Return a row's mean time with only the `kept` exits, from `(rows, exits)` scores."""
        depth = np.cumsum(self.blocks)
        times = np.r_[depth[kept], depth[-1]] + np.cumsum(np.r_[self.exits[kept], 0])
        return float(times[exits_taken(scores[:, kept], threshold)].mean())

    def paying_exits(self, scores: np.ndarray, threshold: float) -> list[int]:
        """Drop exits one at a time, for as long as one costs more than it saves."""
        kept = list(range(len(self.exits)))
        while kept:
            fewer = ([each for each in kept if each != dropped] for dropped in kept)
            best = min(fewer, key=lambda exits: self.mean_time(scores, threshold, exits))
            if self.mean_time(scores, threshold, best) >= self.mean_time(scores, threshold, kept):
                break
            kept = best
        return kept


def measured_costs(scheduler: Scheduler, rows: Arrays, size: int) -> Costs:
    """Time stages that alternate between a block and what is read from it.

    In the final model, blocks with no exit between them run as one stage. The quickest reading
    shows what starting a stage costs, so that is taken off each block.
    """
    seconds = scheduler.seconds(rows, size)
    blocks = seconds[BLOCKS]
    exits = seconds[READINGS]
    blocks = np.maximum(blocks - min(exits, default=0), blocks / 2)
    return Costs(blocks, exits, 1 if isinstance(scheduler, RowScheduler) else size)


class FittedExits(NamedTuple):
    """An exit for each block, the plan that uses them, and a row's expected time under it."""

    layers: list[Exit]
    plan: Plan
    seconds: float


class Planner:
    """Runs the user's rows through every block, and makes a plan for each precision.

    Everything but the threshold is chosen on the fitting rows, or the bound would not hold.

    Args:
        rows: The rows and the limit.
        inputs: The model's symbolic inputs.
        meaning: What the model's output means.
        schedulers: The stages of `block_by_block`, by their precision.
    """

    def __init__(
        self, rows: UserRows, inputs: Any, meaning: OutputMeaning, schedulers: dict[str, Scheduler]
    ) -> None:
        size = rows.first.size
        timed = rows.first.first_rows(inputs)

        def readings(batch: Arrays) -> dict[str, list[list[np.ndarray]]]:
            """Return what is read from each early block, and then the model's output."""
            results = {name: each.run_through(batch, size) for name, each in schedulers.items()}
            if not np.isfinite(results["float32"][-1][0]).all():
                raise ValueError("The model gives NaN or infinity for some rows. Leave them out.")
            return {name: [*each[READINGS], each[-1]] for name, each in results.items()}

        self.meaning = meaning
        self.limit = rows.limit
        paddings = schedulers["float32"].paddings
        self.fitting, self.calibration = rows.samples(readings, inputs, paddings)
        self.costs = {name: measured_costs(each, timed, size) for name, each in schedulers.items()}
        self.whole_seconds = float(self.costs["float32"].blocks.sum())
        self.labels = None
        if self.limit.uses_labels:
            choices = as_choices(self._targets(self.calibration), self.meaning)
            self.labels = checked_labels(self.calibration.labels, choices)

    def plan_read_outs(self) -> Plan:
        """Return the plan for a shared head, whose score is the probability of its class."""

        def confidence(logits: np.ndarray) -> np.ndarray:
            return special.softmax(as_choices(logits, self.meaning), axis=2).max(axis=(1, 2))

        def logits_in(rows: Sample) -> list[ExitLogits]:
            answers = rows.results["float32"][:-1]
            return [
                ExitLogits(logits_of(answer, self.meaning), confidence) for answer, _ in answers
            ]

        costs = self.costs["float32"]
        kept = list(range(len(costs.exits)))
        if len(self.fitting):
            kept, _ = self._paying_exits(logits_in(self.fitting), costs, CONFIDENCES)
        return self._calibrated(logits_in(self.calibration), kept, costs, CONFIDENCES)

    def plan_fitted_exits(self, precision: str) -> FittedExits:
        """Fit an exit to each block, keep those that save time, and calibrate their threshold."""
        targets = self._targets(self.fitting)
        *summaries, (outputs,) = self.fitting.results[precision]
        fitted = [fitting.fit_exit(summary, targets, self.meaning) for (summary,) in summaries]
        costs = self.costs[precision]
        products = [_product_seconds(exit, costs.batch_size) for exit, _ in fitted]
        costs = dataclasses.replace(costs, exits=costs.exits + products)
        savings = costs.blocks.sum() - np.cumsum(costs.blocks)[:-1]
        if precision == "int8":
            fitted.append(fitting.fit_last_exit(outputs, targets, self.meaning))
            savings = np.r_[savings, self.whole_seconds]
            costs = costs.with_fallback(self.whole_seconds)
        # A score is the log-odds of agreement plus the log of the time that stopping saves. Rows
        # then risk a mistake where it buys the most, and one threshold still serves all exits.
        exits = [exit for exit, _ in fitted]
        for exit, saved in zip(exits, savings, strict=True):
            exit.offset.assign(np.log(saved / savings[0]))

        held_out = [fitting.with_score(exit, logits) for exit, logits in fitted]
        kept, seconds = self._paying_exits(held_out, costs, LOG_ODDS)
        inputs = zip(exits, self.calibration.results[precision], strict=False)
        new = [fitting.with_score(exit, fitting.logits_at(exit, x)) for exit, (x,) in inputs]
        plan = self._calibrated(new, kept, costs, LOG_ODDS)

        scores = Outcomes.of(held_out, targets, self.meaning).scores
        taken = exits_taken(scores[:, kept], plan.threshold)
        for position, index in enumerate(kept):
            stops = taken == position
            fitting.fit_temperature(exits[index], held_out[index].logits[stops], targets[stops])
        return FittedExits(exits, plan, seconds if plan.kept else self.whole_seconds)

    def _targets(self, rows: Sample) -> np.ndarray:
        return logits_of(rows.results["float32"][-1][0], self.meaning)

    def _paying_exits(
        self, exits: list[ExitLogits], costs: Costs, grid: np.ndarray
    ) -> tuple[list[int], float]:
        """Return the exits that pay on the fitting rows, and a row's mean time with them."""
        final = self._targets(self.fitting)
        rows = Outcomes.of(exits, final, self.meaning)
        rare = rare_class_outcomes(exits, final, self.meaning)
        allowed = mistakes_allowed(len(self.calibration), self.limit.share) + 1
        allowed_here = allowed * len(self.fitting) / len(self.calibration)
        threshold, _ = lowest_threshold(rows, rare, list(range(len(exits))), grid, allowed_here)
        kept = costs.paying_exits(rows.scores, threshold)
        return kept, costs.mean_time(rows.scores, threshold, kept)

    def _calibrated(
        self, exits: list[ExitLogits], kept: list[int], costs: Costs, grid: np.ndarray
    ) -> Plan:
        """Return the plan for the `kept` exits, or one with none if they do not beat the model."""
        final = self._targets(self.calibration)
        rows = Outcomes.of(exits, final, self.meaning, self.labels)
        rare = rare_class_outcomes(exits, final, self.meaning)
        allowed = mistakes_allowed(len(final), self.limit.share)
        threshold, mistakes = lowest_threshold(rows, rare, kept, grid, allowed)
        if MIN_SPEEDUP * costs.mean_time(rows.scores, threshold, kept) > self.whole_seconds:
            kept = []
            mistakes = 0
        guarantee = Guarantee(self.limit.share, len(final), mistakes, self.limit.uses_labels)
        return Plan(tuple(kept), threshold, guarantee)


def _product_seconds(exit: Exit, batch_size: int) -> float:
    """Return a row's time in an exit's matrix product, which matters with many classes."""
    kernel = exit.kernel.numpy()
    features = np.ones((batch_size, len(kernel)), "float32")
    return min(timeit.repeat(lambda: features @ kernel, number=1)) / batch_size
