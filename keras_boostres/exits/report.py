"""Measures an early-exit model on some rows, and shows its exits, classes, guarantee and speed."""

import base64
import dataclasses
import html
import io
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._display import is_in_notebook
from keras_boostres.exits.calibration import (
    CONFIDENCE_LEVEL,
    Guarantee,
    exits_taken,
    totals_by_threshold,
)
from keras_boostres.exits.classes import as_choices, logits_of
from keras_boostres.exits.record import Record
from keras_boostres.exits.rows import Arrays, Batches, as_state
from keras_boostres.exits.runners import Runners
from keras_boostres.exits.sampling import to_read
from keras_boostres.layers.image_input import class_names_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMED_ROWS = 256
_MOST_TIMED_BATCHES = 64
_TIMED_ROUNDS = 3
_CLASSES_SHOWN = 12


class Tally(NamedTuple):
    """A number of rows, and how many of them get another class than the model gives."""

    rows: int
    changed: int


@dataclasses.dataclass(repr=False)
class Report:
    """The result of `report`, which prints as text and renders in a notebook.

    Attributes:
        exits: The rows that stop after each block, and in "float32" those that int8 leaves over.
        classes: The rows to which the model gives each class.
        moves: The most that any probability of each row differs from the model's.
        guarantee: What calibration showed, if that still holds.
        model_seconds: The model's measured time for a row.
        seconds: The measured time for a row in `predict`.
        notes: Sentences on what runs, and on what was dropped.
        curve: The disagreements and the speed-ups at other thresholds. Those speed-ups are
            estimated from each stage's time, and scaled to agree with the measured one.
    """

    exits: dict[str, Tally]
    classes: dict[str, Tally]
    moves: np.ndarray
    guarantee: Guarantee | None
    model_seconds: float
    seconds: float
    notes: list[str]
    curve: tuple[np.ndarray, np.ndarray]

    @property
    def disagreement(self) -> float:
        """The share of the rows that get another class than the model gives."""
        return sum(tally.changed for tally in self.exits.values()) / len(self.moves)

    @property
    def speedup(self) -> float:
        """The model's time over the time with early exit."""
        return self.model_seconds / self.seconds

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw speed against disagreement, on `ax` or on a new pyplot figure."""
        from matplotlib import pyplot

        ax = ax or pyplot.subplots()[1]
        disagreements, speedups = self.curve
        shown = disagreements <= max(0.05, 2 * self.disagreement)
        ax.plot(100 * disagreements[shown], speedups[shown], label="other thresholds, estimated")
        ax.plot(100 * self.disagreement, self.speedup, "o", label="this model, measured")
        if self.guarantee and not self.guarantee.uses_labels:
            ax.axvline(100 * self.guarantee.limit, color="grey", linestyle=":", label="the limit")
        ax.set(xlabel="% of rows with another class", ylabel="times as fast as the model")
        ax.legend()
        return ax

    def __repr__(self) -> str:
        def share_lost(name: str) -> tuple[float, int]:
            rows, changed = self.classes[name]
            return changed / max(rows, 1), rows

        worst = sorted(self.classes, key=share_lost, reverse=True)[:_CLASSES_SHOWN]
        classes = {name: tally for name, tally in self.classes.items() if name in worst}
        lines = [*self._table("block", self.exits), "", *self._table("class", classes)]
        if others := len(self.classes) - len(classes):
            lines.append(f"The other {others:,} classes lose no larger share.")
        return "\n".join([*lines, "", *self._sentences(), *self.notes])

    def _repr_html_(self) -> str:
        from matplotlib.figure import Figure

        figure = Figure((5.5, 3.5), layout="constrained")
        self.plot(figure.subplots())
        figure.savefig(picture := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        text = html.escape(repr(self))
        return f'<pre>{text}</pre><img alt="Speed against disagreement" src="{source}">'

    def _table(self, title: str, tallies: dict[str, Tally]) -> Iterator[str]:
        width = max(map(len, [title, *tallies]))
        yield f"{title:<{width}}    rows   share  changed"
        for name, (rows, changed) in tallies.items():
            yield f"{name:<{width}} {rows:7,} {rows / len(self.moves):7.1%} {changed:8,}"

    def _sentences(self) -> Iterator[str]:
        yield f"Disagreement: {self.disagreement:.2%} of these {len(self.moves):,} rows."
        yield (
            f"Probabilities move by {np.median(self.moves):.3f} at the median, "
            f"{self.moves.mean():.3f} in the mean and {self.moves.max():.3f} at most."
        )
        if guarantee := self.guarantee:
            mistake = "lose a right answer" if guarantee.uses_labels else "change class"
            yield (
                f"Guarantee: with {CONFIDENCE_LEVEL:.0%} confidence, at most {guarantee.limit:.2%} "
                f"{mistake} ({guarantee.mistakes} of {guarantee.rows:,} calibration rows did, "
                f"a bound of {guarantee.bound:.2%})."
            )
        else:
            yield "Guarantee: none, since no threshold was calibrated for the model as it is now."
        yield (
            f"Time: {1000 * self.seconds:.3g} ms a row against the model's "
            f"{1000 * self.model_seconds:.3g}, {self.speedup:.2f} times as fast."
        )


class _Comparison(NamedTuple):
    """How the stages' answers compare with the model's, for some rows.

    Attributes:
        scores: Of shape `(rows, exits)`.
        differs: Whether each stage gives another class than the model, as `(rows, exits + 1)`.
        moves: As in `Report`.
        classes: How many rows each class has, and how many it loses, as `(1, 2, classes)`.
    """

    scores: np.ndarray
    differs: np.ndarray
    moves: np.ndarray
    classes: np.ndarray


def report_on(
    runners: Runners, batches: Batches, blocks: int, is_guaranteed: bool, verbose: int
) -> Report:
    """Run the rows through every stage, time a sample of the batches, and print the result."""
    record = runners.record
    plan = record.plan_in_use
    rng = np.random.default_rng(0)
    timed = dict[float, Any]()

    def sampled() -> Iterator[Any]:
        """Yield every batch, and keep a random few in `timed`."""
        for inputs, _, _ in to_read(batches, "Comparing with the model", verbose):
            timed[rng.random()] = inputs
            if len(timed) > np.clip(_TIMED_ROWS // batches.size, 1, _MOST_TIMED_BATCHES):
                del timed[max(timed)]
            yield inputs

    parts = [
        _compare(runners, rows, batches.size) for rows in runners.windows(sampled(), batches.size)
    ]
    seen = _Comparison(*map(np.concatenate, zip(*parts, strict=True)))
    taken = exits_taken(seen.scores, plan.threshold)
    names = ["float32" if block > blocks else block for block in record.stopping_blocks(blocks)]
    exits = {
        f"{name}": Tally(int(np.sum(taken == i)), int(seen.differs[taken == i, i].sum()))
        for i, name in enumerate(names)
    }
    counts = seen.classes.sum(axis=0).T.tolist()
    known = class_names_of(runners.model) or ()
    class_names = known if len(known) == len(counts) else range(len(counts))
    classes = {f"{name}": Tally(*each) for name, each in zip(class_names, counts, strict=True)}

    model_seconds, seconds, *in_graph = _seconds(runners, list(timed.values()), batches.size)
    notes = list(_notes(record, blocks, batches.size, [model_seconds / each for each in in_graph]))
    some_rows = as_state(batches.first_inputs, runners.inputs)
    times = np.cumsum(runners.scheduler.seconds(some_rows, batches.size))
    curve = _curve(seen, times * seconds / times[taken].mean(), model_seconds)
    guarantee = plan.guarantee if is_guaranteed else None
    report = Report(exits, classes, seen.moves, guarantee, model_seconds, seconds, notes, curve)
    if verbose and not is_in_notebook():
        print(report)
    return report


def _compare(runners: Runners, rows: Arrays, size: int) -> _Comparison:
    meaning = runners.record.meaning
    results = runners.scheduler.run_through(rows, size)
    # The model itself, on the rows as they came, is what every stage is held to.
    inputs = keras.tree.pack_sequence_as(runners.inputs, list(rows.values()))
    own = in_chunks(lambda x: _model_answers(runners.model, x), inputs, size)
    answers = np.stack([*(answer for answer, *_ in results), own], axis=1, dtype="float32")
    scores = np.column_stack([answers[:, 0, :0], *(score for _, score in results[:-1])])
    taken = np.arange(len(scores)), exits_taken(scores, runners.record.plan_in_use.threshold)

    choices = [as_choices(logits_of(each, meaning), meaning) for each in answers.swapaxes(0, 1)]
    classes = np.stack([each.argmax(axis=2) for each in choices], axis=1)
    is_changed = classes != classes[:, -1:]
    # With several sigmoids, a unit's class is its "yes". Otherwise each class has a column.
    is_given = classes[:, -1] == (1 if classes.shape[2] > 1 else np.arange(choices[0].shape[2]))
    counts = [is_given.sum(axis=0), (is_given & is_changed[taken]).sum(axis=0)]
    ours, own = (meaning.probabilities(each) for each in (answers[taken], answers[:, -1]))
    moves = keras.ops.convert_to_numpy(keras.ops.max(keras.ops.abs(ours - own), axis=1))
    return _Comparison(scores, is_changed[:, :-1].any(axis=2), moves, np.array([counts]))


def _model_answers(model: keras.Model, inputs: Any) -> np.ndarray:
    """Predict a batch without the tokenizer that a KerasHub task would apply a second time."""
    return keras.tree.flatten(keras.Model.predict_on_batch(model, inputs))[0]


def _seconds(runners: Runners, batches: Sequence[Any], size: int) -> np.ndarray:
    """Return a row's time in the model, in `predict` and, on TensorFlow, in a SavedModel."""
    functions: list[Callable[[], Any]] = [
        lambda: [_model_answers(runners.model, inputs) for inputs in batches],
        lambda: runners.predict(batches, size),
    ]
    states = [as_state(inputs, runners.inputs) for inputs in batches]
    if keras.backend.backend() == "tensorflow":
        exported = dataclasses.replace(runners, follow_training=False)
        (graph,) = exported.compiled_graph(runners.record.batch_size).stages
        functions.append(lambda: list(map(graph, states)))

    # They take turns, so that each meets the same machine. The first round also compiles.
    seconds = np.zeros((_TIMED_ROUNDS, len(functions)))
    for turn, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        functions[index]()
        seconds[turn, index] = time.perf_counter() - start
    return seconds.min(axis=0) / sum(len(state["0"]) for state in states)


def _notes(record: Record, blocks: int, size: int, in_graph: Sequence[float]) -> Iterator[str]:
    """Say what was timed, and what was dropped. `in_graph` holds any SavedModel's speed-up."""
    precision = "int8" if record.runs_in_int8 else "float32"
    yield f"That is `predict` in batches of {size}, which runs in {precision}."
    if record.runs_in_int8:
        yield "A .tflite file runs the same kernels one row at a time, as `batch_size=1` does."
    for speedup in in_graph:
        yield f"A SavedModel, with the float32 exits, is {speedup:.2f} times as fast as the model."
    if record.paddings:
        yield "Padding is cut before the model runs."
    if record.int8_plan and not record.runs_in_int8:
        yield "int8 was dropped: with its doubtful rows run again, it saves too little time here."
    dropped = [index + 1 for index in range(blocks - 1) if index not in record.plan_in_use.kept]
    if not record.plan_in_use.kept:
        yield "No exit saves enough time, so no row stops early."
    elif dropped:
        yield f"The exits after blocks {dropped} were dropped, since they cost more than they save."


def _curve(
    seen: _Comparison, times: np.ndarray, model_seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return other thresholds' disagreements and speed-ups, from the time to reach each stage."""
    scores = seen.scores
    thresholds = np.quantile(np.r_[scores[np.isfinite(scores)], 0], np.linspace(1, 0, 300))
    changed = totals_by_threshold(scores, seen.differs[:, :-1], thresholds)
    savings = np.broadcast_to(times[-1] - times[:-1], scores.shape)
    saved = totals_by_threshold(scores, savings, thresholds)
    return changed / len(scores), model_seconds / (times[-1] - saved / len(scores))
