"""Measures an early-exit model on some rows, and shows its exits, guarantee and speed."""

import base64
import dataclasses
import html
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import pandas as pd

from keras_boostres._display import is_in_notebook
from keras_boostres.exits.calibration import (
    CONFIDENCE_LEVEL,
    Guarantee,
    classes_of,
    count_mistakes,
    exits_taken,
    mistakes_of,
)
from keras_boostres.exits.fitting import Costs
from keras_boostres.exits.rows import Batches, collect_outputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from keras_boostres.exits.models import EarlyExitModel

_TIMED_BATCHES, _TIMED_ROUNDS = 8, 3


@dataclasses.dataclass(repr=False)
class Report:
    """The result of `report`, which prints as text and renders in a notebook.

    Attributes:
        exits: A table with a line for each exit, which counts the rows that stop there and those of
            them that change class. Its last line is the end of the whole model.
        guarantee: What calibration showed, if the threshold came from it.
        model_seconds: The model's measured time for a row.
        seconds: The measured time for a row with early exit.
        batch_size: The size of the timed batches.
        curve: The disagreement and the speed-up at other thresholds. Those speed-ups are estimated
            from each stage's time, and scaled to agree with the measured one.
    """

    exits: pd.DataFrame
    guarantee: Guarantee | None
    model_seconds: float
    seconds: float
    batch_size: int
    curve: pd.DataFrame

    @property
    def disagreement(self) -> float:
        """The share of the rows that get another class than the model gives."""
        return self.exits["changed"].sum() / self.exits["rows"].sum()

    @property
    def speedup(self) -> float:
        """The model's time over the time with early exit."""
        return self.model_seconds / self.seconds

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw speed against disagreement, on `ax` or on a new pyplot figure."""
        from matplotlib import pyplot

        ax = ax or pyplot.subplots()[1]
        percent = 100 * self.curve["disagreement"]
        ax.plot(percent, self.curve["speedup"], label="other thresholds, estimated")
        ax.plot(100 * self.disagreement, self.speedup, "o", label="this model, measured")
        if self.guarantee and not self.guarantee.uses_labels:
            ax.axvline(100 * self.guarantee.limit, color="grey", linestyle=":", label="the limit")
        ax.set(xlabel="% of rows with another class", ylabel="times as fast as the model")
        ax.legend()
        return ax

    def __repr__(self) -> str:
        return "\n".join([self._table().to_string(), "", *self._sentences()])

    def _repr_html_(self) -> str:
        from matplotlib.figure import Figure

        figure, picture = Figure((5.5, 3.5), layout="constrained"), io.BytesIO()
        self.plot(figure.subplots())
        figure.savefig(picture, format="png")
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        text = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in self._sentences())
        return (
            f'{self._table().to_html()}{text}<img alt="Speed against disagreement" src="{source}">'
        )

    def _table(self) -> pd.DataFrame:
        shares = (self.exits["rows"] / self.exits["rows"].sum()).map("{:.1%}".format)
        table = self.exits.assign(share=shares)[["rows", "share", "changed"]]
        return table.rename_axis(index=None, columns="block")

    def _sentences(self) -> Iterator[str]:
        if len(self.exits) == 1:
            yield "No exit saves more time than it costs, so no row stops early."
        yield f"Disagreement: {self.disagreement:.2%} of these {self.exits['rows'].sum():,} rows."
        if guarantee := self.guarantee:
            mistake = "lose a right answer" if guarantee.uses_labels else "change class"
            yield (
                f"Guarantee: with {CONFIDENCE_LEVEL:.0%} confidence, at most {guarantee.limit:.2%} "
                f"{mistake} ({guarantee.mistakes} of {guarantee.rows:,} calibration rows did, "
                f"a bound of {guarantee.bound:.2%})."
            )
        else:
            yield "Guarantee: none, since the threshold was not calibrated."
        yield (
            f"Time: {1000 * self.seconds:.3g} ms a row against {1000 * self.model_seconds:.3g}, "
            f"{self.speedup:.2f} times as fast, in batches of {self.batch_size}."
        )


def report_on(fast: "EarlyExitModel", batches: Batches, verbose: int) -> Report:
    """Run the rows through every stage, time a sample of the batches, and print the result."""
    cascade, scheduler = fast.cascade(), fast.scheduler()
    rng, timed = np.random.default_rng(0), list[tuple[float, Any]]()

    def sampled() -> Iterator[tuple[Any, None]]:
        """Yield every batch, and keep a random few in `timed`."""
        for inputs, _ in batches.with_progress("Comparing with the model", verbose):
            timed[:] = sorted([*timed, (rng.random(), inputs)], key=lambda pair: pair[0])
            del timed[_TIMED_BATCHES:]
            yield inputs, None

    seen = collect_outputs(scheduler, sampled(), min_kept=sys.maxsize)
    answers, scores = seen.exits()
    classes, final = (classes_of(each, fast.activation) for each in (answers, seen.outputs))
    differs = mistakes_of(classes, final, None)
    taken, stages = exits_taken(scores, fast.threshold), len(cascade.numbers)
    changed = np.column_stack([differs, np.zeros(len(seen))])[np.arange(len(seen)), taken]
    exits = pd.DataFrame(
        {"rows": np.bincount(taken, None, stages), "changed": np.bincount(taken, changed, stages)},
        pd.Index(cascade.numbers, name="block"),
        dtype=int,
    )

    sample = [inputs for _, inputs in timed]
    sizes = [len(cascade.start(inputs)["0"]) for inputs in sample]
    model_seconds, seconds = _median_seconds(
        lambda: [keras.Model.predict_on_batch(fast.model, inputs) for inputs in sample],
        lambda: scheduler.predict(sample, fast.threshold),
    ) / sum(sizes)

    curve = _curve(seen.seconds, scores, differs, fast.threshold, model_seconds / seconds)
    curve = curve[curve["disagreement"] <= max(0.05, 2 * changed.mean())]

    guarantee = Guarantee(**fast.guarantee) if fast.guarantee else None
    report = Report(exits, guarantee, model_seconds, seconds, max(sizes), curve)
    if verbose and not is_in_notebook():
        print(report)
    return report


def _curve(
    seconds: np.ndarray, scores: np.ndarray, differs: np.ndarray, threshold: float, speedup: float
) -> pd.DataFrame:
    """Estimate other thresholds' speed-ups from the one measured at `threshold`."""
    costs, every = Costs(seconds, np.zeros(len(seconds) - 1)), list(range(len(seconds) - 1))
    scale = costs.mean_time(scores, threshold, every) * speedup
    thresholds = np.unique(np.r_[scores.ravel(), threshold])[::-1]
    thresholds = thresholds[:: max(1, len(thresholds) // 300)]
    disagreements = [count_mistakes(scores, differs, t) / len(scores) for t in thresholds]
    speedups = [scale / costs.mean_time(scores, t, every) for t in thresholds]
    return pd.DataFrame({"disagreement": disagreements, "speedup": speedups})


def _median_seconds(*functions: Callable[[], Any]) -> np.ndarray:
    """Time the functions in turn, so that each meets the same machine. The first round compiles."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(_TIMED_ROUNDS + 1):
        for function, seconds in zip(functions, samples, strict=True):
            start = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - start)
    return np.array([statistics.median(seconds[1:]) for seconds in samples])
