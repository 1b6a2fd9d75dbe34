"""`kb.early_exit`: from a trained classifier and unlabelled rows to a faster classifier."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres._backend.keras_internals import graph_of, layers_within
from keras_boostres._checks import check_number
from keras_boostres._conversion import equivalence
from keras_boostres._conversion.copies import Copier
from keras_boostres._outputs import is_classifier
from keras_boostres.exits import calibration as guarantee
from keras_boostres.exits.blocks import Address, find_blocks
from keras_boostres.exits.calibration import (
    Guarantee,
    activation_of,
    classes_of,
    logits_of,
    mistakes_of,
)
from keras_boostres.exits.cascade import Cascade, Scheduler
from keras_boostres.exits.fitting import Costs, FittedExit
from keras_boostres.exits.layers import Exit
from keras_boostres.exits.models import EarlyExit, FittedEarlyExit, summarised
from keras_boostres.exits.survey import Batches, Survey, survey
from keras_boostres.graphs.folding import fold_norms
from keras_boostres.graphs.replay import (
    has_graph,
    has_text_preprocessor,
    new_inputs,
    with_preprocessing,
)

DEFAULT_CONFIDENCE, DEFAULT_DISAGREEMENT, DEFAULT_ACCURACY_LOSS = 0.95, 0.01, 0.005
FEWEST_FITTING_ROWS = 100
CALIBRATION_SHARE = 0.4
# Both lists of thresholds fall from one that no row passes, and are fixed before any row is seen.
LOG_ODDS = np.r_[1e30, np.geomspace(100, 16, 20), np.linspace(15, -5, 1001)]
CONFIDENCES = np.r_[1, 1 - np.geomspace(1e-6, 0.005, 60)[:-1], np.arange(199, 0, -1) / 200]
_REGRESSION_LOSSES = ("mse", "mae", "mape", "mean", "huber", "log_cosh", "poisson")


def early_exit(
    model: keras.Model,
    confidence: float | None = None,
    *,
    data: Any = None,
    max_disagreement: float | None = None,
    validation_data: Any = None,
    max_accuracy_loss: float | None = None,
    blocks: Sequence[keras.Layer | str] | None = None,
    batch_size: int | None = None,
    verbose: int = 1,
) -> keras.Model:
    """Make a trained classifier faster, by stopping each row at the first block that suffices.

    One pass over `data` fits a small exit after each block to the model's own answers. Other rows
    then set one threshold, so that with 95% confidence at most `max_disagreement` of rows like them
    get another class than the model gives. Exits that cost more time than they save are dropped. A
    row that does not stop gets the model's own answer, and no answer depends on the rest of its
    batch. The threshold follows Jazbec and others, "Fast yet Safe" (2024).

    The result predicts, evaluates, saves and exports. Its `exit_stages(x)` gives the block at which
    each row stops, `report(x)` measures it, and `kb.truncate` cuts it to a fixed depth.

    Args:
        model: A classifier with one output: a softmax, sigmoids or logits. It is left unchanged.
        confidence: Without `data`, the model must have a shared head, whose read-outs are the
            exits and whose weights the result shares. A row stops where a class is likelier than
            this. Defaults to 0.95, unless `validation_data` is there to choose it on.
        data: Unlabelled rows: arrays, a dict or list of them, or a dataset of batches. A limit of
            1% needs 399 rows, and a few thousand give more speed.
        max_disagreement: The share of rows that may change class. Defaults to 0.01 with `data`.
        validation_data: Rows to set the threshold on, in place of a part of `data`. With
            `max_accuracy_loss` they need labels, as `(x, y)` or in a dataset.
        max_accuracy_loss: In place of `max_disagreement`, the share of rows that may lose a right
            answer: 0.005 is half a point. That is the default without `data`.
        blocks: The layers, or their names, after which a row may stop. By default these are the
            residual additions and the layers of a kind that repeats.
        batch_size: Rows a batch, for arrays. Exits are timed at this size, 32 by default.
        verbose: 0 hides the progress bar.

    Example:
        >>> x = np.random.normal(size=(1000, 4))
        >>> fast = kb.early_exit(kb.zoo.resnet_dt(4, 2, num_trees=3), data=x, verbose=0)
        >>> fast.predict(x, verbose=0).shape
        (1000, 2)
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"early_exit takes a Keras model. Received: {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"early_exit takes a trained model, and {model.name!r} is not yet built.")
    has_limit = max_disagreement is not None or max_accuracy_loss is not None
    if confidence is not None and (has_limit or data is not None or validation_data is not None):
        raise ValueError("Pass `confidence`, or rows and a limit to choose it by, but not both.")
    if data is None and (blocks is not None or (has_limit and validation_data is None)):
        raise ValueError("`blocks` and the limits need `data`: some unlabelled rows.")
    if data is None and validation_data is None:
        fast = EarlyExit(model, DEFAULT_CONFIDENCE if confidence is None else confidence)
        _check_against(model, fast.cascade)
        return fast

    limit = _Limit.of(max_disagreement, max_accuracy_loss, has_data=data is not None)
    if limit.uses_labels and validation_data is None:
        raise ValueError("`max_accuracy_loss` needs labelled rows in `validation_data`.")
    held_out = None if validation_data is None else _batches(validation_data, model, batch_size)
    if held_out is not None:
        limit.check_rows("validation_data", held_out.rows)
    if data is None:
        assert held_out is not None
        return _with_calibrated_confidence(model, held_out, limit, verbose)
    rows = _batches(data, model, batch_size)
    return _with_fitted_exits(model, blocks, rows, held_out, limit, verbose)


@dataclasses.dataclass(frozen=True)
class _Limit:
    """The share of mistakes that is allowed, and whether labels say what a mistake is."""

    share: float
    uses_labels: bool

    @classmethod
    def of(cls, disagreement: float | None, loss: float | None, has_data: bool) -> "_Limit":
        if disagreement is not None and loss is not None:
            raise ValueError("Pass `max_disagreement` or `max_accuracy_loss`, but not both.")
        if loss is not None or (disagreement is None and not has_data):
            limit = cls(DEFAULT_ACCURACY_LOSS if loss is None else loss, True)
        else:
            limit = cls(DEFAULT_DISAGREEMENT if disagreement is None else disagreement, False)
        check_number(limit.argument, limit.share, 0, 1)
        return limit

    @property
    def argument(self) -> str:
        return "max_accuracy_loss" if self.uses_labels else "max_disagreement"

    @property
    def rows_needed(self) -> int:
        return guarantee.rows_needed(self.share)

    def check_rows(self, name: str, rows: int | None, to_fit: int = 0) -> None:
        if rows is not None and rows < self.rows_needed + to_fit:
            parts = f": {self.rows_needed:,} to calibrate on and {to_fit} to fit exits on"
            raise ValueError(
                f"To guarantee {self.argument}={self.share}, `{name}` needs at least "
                f"{self.rows_needed + to_fit:,} rows{parts if to_fit else ''}. It has {rows:,}. "
                "Pass more rows, or a larger limit."
            )

    def calibrate(
        self, scores: np.ndarray, classes: np.ndarray, final: np.ndarray, labels: Any, grid: Any
    ) -> tuple[float, dict[str, Any]]:
        """Return the lowest threshold in `grid` that keeps the limit, and its guarantee."""
        if self.uses_labels and labels is None:
            raise ValueError(
                "`max_accuracy_loss` needs labels in `validation_data`. Without labels, pass "
                "`max_disagreement`."
            )
        is_mistake = mistakes_of(classes, final, labels if self.uses_labels else None)
        allowed = guarantee.mistakes_allowed(len(scores), self.share)
        threshold = guarantee.lowest_threshold(scores, is_mistake, grid, allowed)
        mistakes = guarantee.count_mistakes(scores, is_mistake, threshold)
        return threshold, vars(Guarantee(self.share, len(scores), mistakes, self.uses_labels))


def _with_calibrated_confidence(
    model: keras.Model, held_out: Batches, limit: _Limit, verbose: int
) -> EarlyExit:
    fast = EarlyExit(model, 1.0)
    _check_against(model, fast.cascade)
    seen = survey(fast.scheduler, held_out.with_progress("Calibrating", verbose), limit.rows_needed)
    limit.check_rows("validation_data", len(seen))
    answers, scores = seen.exits()
    classes, final = (classes_of(each, fast.activation) for each in (answers, seen.outputs))
    fast.confidence, fast.guarantee = limit.calibrate(
        scores, classes, final, seen.labels, CONFIDENCES
    )
    return fast


def _with_fitted_exits(
    source: keras.Model,
    blocks: Sequence[keras.Layer | str] | None,
    data: Batches,
    held_out: Batches | None,
    limit: _Limit,
    verbose: int,
) -> FittedEarlyExit:
    _check_is_classifier(source)
    _check_fitting_rows(data.rows, limit, held_out is None)
    model, named = _snapshot(source, blocks, data)
    try:
        opened, ends, scheduler = _laid_out(model, named, data, enter=True)
    except equivalence.ConversionError:  # a block computes something else when it is laid open
        opened, ends, scheduler = _laid_out(model, named, data, enter=False)

    most = 3 * limit.rows_needed
    seen = survey(scheduler, data.with_progress("Reading each block's output", verbose), most)
    _check_fitting_rows(len(seen), limit, held_out is None)
    if held_out is None:
        share = min(round(CALIBRATION_SHARE * len(seen)), len(seen) - FEWEST_FITTING_ROWS)
        split = max(share, limit.rows_needed)
        fitting, calibration = seen[split:], seen[:split]
    else:
        batches = held_out.with_progress("Reading the calibration rows", verbose)
        fitting, calibration = seen, survey(scheduler, batches, most)
        limit.check_rows("validation_data", len(calibration))

    exits, kept, threshold, promise = _fit_and_calibrate(fitting, calibration, limit)
    if not kept:
        warnings.warn(
            f"No exit of {source.name!r} saves more time than it costs at {limit.argument}="
            f"{limit.share}, so no row stops early. More rows or a larger limit may help.",
            stacklevel=3,
        )
    return FittedEarlyExit(
        model, opened, ends, exits, kept, threshold, promise, name=f"{source.name}_early_exit"
    )


def _fit_and_calibrate(
    fitting: Survey, calibration: Survey, limit: _Limit
) -> tuple[list[Exit], list[int], float, dict[str, Any]]:
    """Return the exits, the positions of those that pay, the threshold and its guarantee."""
    activation = activation_of(np.r_[fitting.outputs, calibration.outputs])
    targets = logits_of(fitting.outputs, activation)
    fitted = [FittedExit.fit(x, targets, activation) for x in _summaries(fitting)]

    def decisions(logits: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        pairs = list(zip(fitted, logits, strict=True))
        scores = np.stack([exit.scores(z) for exit, z in pairs], axis=1)
        return scores, np.stack([exit.classes(z) for exit, z in pairs], axis=1)

    # The exits are chosen before the calibration rows are looked at, or the bound would not hold.
    costs = measured_costs(fitting)
    scores, classes = decisions([exit.held_out for exit in fitted])
    differs = mistakes_of(classes, classes_of(fitting.outputs, activation), None)
    rate = (guarantee.mistakes_allowed(len(calibration), limit.share) + 1) / len(calibration)
    likely = guarantee.lowest_threshold(scores, differs, LOG_ODDS, rate * len(fitting))
    kept = costs.paying_exits(scores, likely)

    logits = [exit.logits(x) for exit, x in zip(fitted, _summaries(calibration), strict=True)]
    new_scores, classes = decisions(logits)
    final = classes_of(calibration.outputs, activation)
    threshold, promise = limit.calibrate(
        new_scores[:, kept], classes[:, kept], final, calibration.labels, LOG_ODDS
    )
    if costs.mean_time(new_scores, threshold, kept) >= costs.mean_time(new_scores, threshold, []):
        kept, promise = [], promise | {"mistakes": 0}

    # Sharpening changes no class, so it may use every row.
    taken = np.array([*kept, -1])[
        guarantee.exits_taken(np.r_[scores, new_scores][:, kept], threshold)
    ]
    targets = np.r_[targets, logits_of(calibration.outputs, activation)]
    layers = []
    for index, exit in enumerate(fitted):
        stops, seen = taken == index, np.r_[exit.held_out, logits[index]]
        layers.append(exit.as_layer(seen[stops], targets[stops], f"exit_{index + 1}"))
    return layers, kept, threshold, promise


def _laid_out(
    model: keras.Model, blocks: list[keras.Layer] | None, data: Batches, enter: bool
) -> tuple[list[str], list[Address], Scheduler]:
    """Return what `find_blocks` does, and checked stages for a survey of those blocks.

    The stages take turns, a block and then its summary, so that each is timed alone.
    """
    opened, ends = find_blocks(model, blocks, enter=enter)
    graph, outputs, summaries = summarised(model, opened, ends)
    results = [[x] for pair in zip(outputs, summaries, strict=True) for x in pair] + [
        [graph.output]
    ]
    calls = fold_norms(graph.including(results), results)
    cascade = Cascade.cut(graph.inputs, calls, results, range(len(results)))
    for stage in cascade.stages[:-1:2]:
        stage.results = []  # a block's whole output is too large to keep
    _check_against(model, cascade, data.first_rows())
    return opened, ends, Scheduler(cascade, model.variables)


def _summaries(seen: Survey) -> list[np.ndarray]:
    return [summary for (summary,) in seen.results[1::2]]


def measured_costs(seen: Survey) -> Costs:
    """Return the costs. A block's time includes that of starting a stage, as an exit's does."""
    blocks, exits = seen.seconds[::2], seen.seconds[1::2]
    return Costs(np.maximum(blocks - exits.min(), blocks / 2), exits)


def _snapshot(
    source: keras.Model, blocks: Sequence[keras.Layer | str] | None, data: Batches
) -> tuple[keras.Model, list[keras.Layer] | None]:
    """Return a functional copy, which later training cannot change, and its own `blocks`."""
    copier = Copier()
    model = copier(source if has_text_preprocessor(source) else with_preprocessing(source))
    if not has_graph(model):  # it has a `call` of its own
        inputs = new_inputs(model) if graph_of(model) else data.symbolic_inputs()
        model = keras.Model(inputs, model(inputs), name=model.name)
    if blocks is None:
        return model, None
    layers, named = layers_within(source), []
    for block in blocks:
        found = [layer for layer in layers if block is layer or block == layer.name]
        if len(found) != 1:
            raise ValueError(
                f"Each of `blocks` must be one layer of {source.name!r}, or its name. "
                f"Received: {block!r}, which matches {len(found)}."
            )
        named.append(copier(found[0]))
    return model, named


def _batches(data: Any, model: keras.Model, batch_size: int | None) -> Batches:
    """A pair is `(x, y)`, unless the model takes all of its arrays as inputs."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], str)
    takes_two = len(graph.inputs) == 2 if (graph := graph_of(model)) else isinstance(data, list)
    if is_pair and (not takes_two or isinstance(data[0], dict | list | tuple)):
        return Batches(data[0], model, batch_size, np.asarray(data[1]))
    return Batches(data, model, batch_size)


def _check_fitting_rows(rows: int | None, limit: _Limit, also_calibrates: bool) -> None:
    if also_calibrates:
        limit.check_rows("data", rows, FEWEST_FITTING_ROWS)
    elif rows is not None and rows < FEWEST_FITTING_ROWS:
        raise ValueError(
            f"`data` needs at least {FEWEST_FITTING_ROWS} rows to fit exits on. It has {rows}."
        )


def _check_is_classifier(model: keras.Model) -> None:
    """A regression's output looks like a logit, so only its loss can give it away."""
    loss = getattr(model, "loss", None)
    name = getattr(loss, "name", getattr(loss, "__name__", str(loss))).lower()
    is_sigmoid = getattr(model.layers[-1], "activation", None) is keras.activations.sigmoid
    if name.startswith(_REGRESSION_LOSSES) and not (is_classifier(model) or is_sigmoid):
        raise ValueError(
            f"early_exit takes a classifier, and {model.name!r} has the regression loss {name!r}."
        )


def _check_against(model: keras.Model, cascade: Cascade, sample: Any = None) -> None:
    """Require the cascade to give the model's own answer to a row that does not stop."""
    inputs = keras.tree.flatten(cascade.inputs)
    if sample is not None:
        rows = map(keras.ops.convert_to_numpy, cascade.start(sample).values())
        sample = {x.name: values for x, values in zip(inputs, rows, strict=True)}

    def whole(x: Any, training: bool) -> Any:
        return keras.tree.flatten(model(x, training=training))[0]

    def last_stage(x: Any, training: bool) -> Any:
        return cascade.run_through(x)[-1][0]

    equivalence.check_equivalent(
        equivalence.runner_of(whole, cascade.inputs),
        equivalence.runner_of(last_stage, cascade.inputs),
        inputs,
        subject="The model, cut into stages,",
        advice="Name other layers in `blocks`, or make the blocks layers of a functional model.",
        tolerance=equivalence.tolerance_for(model),
        sample=sample,
    )
