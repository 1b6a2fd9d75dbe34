"""`fit`, from top to bottom: read, encode, split, train, weigh and calibrate."""

import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import rich.console
import rich.progress
from sklearn.utils import check_random_state

from keras_boostres._backend import require_tensorflow
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_choice, check_integer, check_number
from keras_boostres.data.frames import Table, as_table, check_cells, selected_columns
from keras_boostres.layers.feature_expansion import MOST_RAMPS
from keras_boostres.objectives import Objective
from keras_boostres.tabular import repeats
from keras_boostres.tabular.blend.fitting import Fitted, fit_alone, fit_blend
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.weights import selection_loss
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.calibration import fit_error_distributions, outcomes_of
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.config import AutoConfig
from keras_boostres.tabular.explanations import column_importances, make_background
from keras_boostres.tabular.fitted import FittedTable, Labelled, TableReader
from keras_boostres.tabular.folds import Split, group_splits, roles_in, validation_splits
from keras_boostres.tabular.members import GrowNetMember, ZooMember
from keras_boostres.tabular.members.own_trees import OwnTreesMember
from keras_boostres.tabular.members.ranking import ranking_grownet
from keras_boostres.tabular.members.reencoding import OwnTrees
from keras_boostres.tabular.odd_rows import refuse_totals
from keras_boostres.tabular.preparing import prepared_task
from keras_boostres.tabular.rows import Encoded, Rows
from keras_boostres.tabular.scores import Scores, mean_ndcg
from keras_boostres.tabular.targets import Targets
from keras_boostres.tabular.task import Task

MODELS = ["auto", "resnet_dt", "resnet_dt_shared", "grownet", "dndf", "adanet_dt"]


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """An estimator's parameters, which its docstring describes. Only a ranker has `eval_at`."""

    auto_config: AutoConfig
    model: str
    model_options: dict[str, Any] | None
    time_limit: float | None
    max_steps: int | None
    categorical_features: Sequence[str | int] | None
    text_features: Sequence[str | int] | None
    random_state: Any
    verbose: int
    boosted_trees: bool = False
    init_model: Any = None
    monotonic_cst: Any = None
    eval_metric: str | None = None
    exposure: str | int | None = None
    cv: Any = None
    eval_at: int | None = None

    @property
    def is_ranker(self) -> bool:
        return self.eval_at is not None

    def __post_init__(self) -> None:
        check_choice("model", self.model, ["auto", "grownet"] if self.is_ranker else MODELS)
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps)
        if self.time_limit is not None:
            check_number("time_limit", self.time_limit)
        if self.model == "auto" and self.model_options and not self.is_ranker:
            raise ValueError(f"`model_options` needs a named `model`, one of {MODELS[1:]}.")
        if self.init_model is not None and self.model != "auto":
            raise ValueError(f"`init_model` needs model='auto'. Received: {self.model!r}.")
        if self.init_model is not None and self.exposure is not None:
            raise ValueError("`init_model` cannot be combined with `exposure`.")


def fit_table(
    data: Labelled,
    eval_data: Labelled | None,
    targets: Targets,
    objective: Objective,
    options: FitOptions,
) -> FittedTable:
    """Fit a model on `data`, validating on `eval_data` or else on rows that it holds out."""
    require_tensorflow("An estimator")
    with _budget(options) as budget, _seeded(options.random_state) as rng:
        # Read.
        table = _checked_table(data.x)
        own = (
            None
            if options.init_model is None
            else OwnTrees(options.init_model, table.frame, table.has_names)
        )
        reader = _fit_reader(table, targets, options, own.levels if own else {})
        reader, rows = _training_rows(reader, table, data, options)
        objective.check_labels(rows.y)

        # Split, and encode the targets within each split.
        splits = [] if eval_data else _split(rows, objective, options, rng)
        halved = options.model == "auto" and not options.is_ranker
        task, target_encoder = prepared_task(
            objective, reader.encoder, rows, splits, MOST_RAMPS >> halved, options.max_steps, rng
        )
        notes, validation = _validation_notes(eval_data or data, targets), None
        if eval_data:
            validation = _eval_rows(reader, eval_data, rows, notes)
            validation = target_encoder.transform(validation) if target_encoder else validation
        elif own:
            notes.append("The scores leave out init_model, which only an eval_set can judge.")

        # Train the members, and weigh them.
        blend = _train(task, validation, budget, options, reader, own)
        fitted = FittedTable(reader, target_encoder, blend.model, validation_notes=notes)

        # Score and calibrate on the held-out rows.
        if blend.held_out is not None:
            scores = _validation_scores(fitted, blend.held_out, blend.predictions, options, rng)
            fitted = dataclasses.replace(fitted, validation_scores=scores)
        if blend.held_out is not None and targets.classes is None and not options.is_ranker:
            known = np.concatenate([targets.encode(each.y) for each in (data, eval_data) if each])
            config = options.auto_config.quantiles.for_model(
                known.shape[1], options.max_steps, bool(fitted.monotonic)
            )
            outcomes = outcomes_of(fitted, blend.held_out, blend.predictions.astype(float))
            distributions = fit_error_distributions(fitted, outcomes, known, config, rng)
            fitted = dataclasses.replace(fitted, error_distributions=distributions)

        reader.encoder.hide_rare_names(rows.x)
        return _with_facts_of(rows, fitted, rng)


def _train(
    task: Task,
    validation: Rows | None,
    budget: Budget,
    options: FitOptions,
    reader: TableReader,
    own: OwnTrees | None,
) -> Fitted:
    settings = options.model_options or {}
    if options.eval_at is not None:
        count, layers = 5 if options.model == "auto" else 1, []
        splits: list[Any] = task.splits or [(task.rows, validation)] * count
        for rows, held_out in splits:
            part = budget.part(1, 1 / count)
            layers.append(ranking_grownet(task, rows, held_out, settings, options.eval_at, part))
            if budget.seconds_left < 8:  # too little to compile another
                break
        model = TableModel.for_task(task, layers)
        if not task.splits:
            return Fitted(model, validation, validation and in_chunks(model, validation.x))
        parts = [held_out for _, held_out in splits[: len(layers)]]
        scores = [in_chunks(model.member_scores, part.x)[:, i] for i, part in enumerate(parts)]
        return Fitted(model, Rows.joined(parts), np.concatenate(scores))
    loss = selection_loss(options.eval_metric, task.objective)
    if options.model == "grownet":
        return fit_alone(GrowNetMember(task, settings), validation, budget)
    if options.model != "auto":
        return fit_alone(ZooMember(task, options.model, settings), validation, budget)
    member = OwnTreesMember(task, own, reader.encoder, reader.targets.scale) if own else None
    if member and reader.targets.classes is not None:
        member.check_classes(reader.targets.classes)
    has_trees = options.boosted_trees and not own
    return fit_blend(task, validation, loss, budget, has_trees=has_trees, own=member)


def _checked_table(x: Any) -> Table:
    table = as_table(x)
    check_cells(table.frame)
    if table.has_names:
        refuse_totals(table)
    return table


def _fit_reader(
    table: Table, targets: Targets, options: FitOptions, levels: dict[str, Sequence[Any]]
) -> TableReader:
    """Decide how each column is read. The columns in `levels` keep all of those categories."""
    listed, texts, exposures = (
        selected_columns(name, getattr(options, name), table)
        for name in ("categorical_features", "text_features", "exposure")
    )
    if len(exposures) > 1 or {*listed} & {*texts} or {*exposures} & {*listed, *texts}:
        raise ValueError(
            "A column can be only one of categorical, text and the one exposure. "
            f"Received: {listed}, {texts} and {exposures}."
        )
    categorical, exposure = dict.fromkeys(listed, ()) | levels, next(iter(exposures), None)
    encoder = ColumnEncoder.fit(
        table.frame,
        categorical,
        table.has_names,
        texts=texts,
        exposure=exposure,
        source=table.source,
    )
    return TableReader(encoder, targets, list(table.frame), table.has_names, table.labels)


def _training_rows(
    reader: TableReader, table: Table, data: Labelled, options: FitOptions
) -> tuple[TableReader, Rows]:
    """Return the distinct rows that have any weight, and the reader once it has learnt of them."""
    rows = reader.read(data, warn=False)
    if options.cv is not None:
        y, is_classifier = reader.targets.encode(data.y), reader.targets.classes is not None
        y = y[:, 0] if y.shape[1] == 1 else y
        roles = roles_in(options.cv, table.frame, y, data.groups, is_classifier)
        rows = dataclasses.replace(rows, roles=roles)
    rows = rows[rows.weights > 0]
    reader = dataclasses.replace(reader, weight_unit=float(rows.weights.mean()))
    rows = repeats.merge_copies(reader.encoder, rows).normalised()
    reader.encoder.drop_lone_levels(rows.x, keep_codes=options.init_model is not None)
    return reader, rows


def _split(
    rows: Rows, objective: Objective, options: FitOptions, rng: np.random.Generator
) -> list[Split]:
    if options.is_ranker:
        has_enough = len(np.unique(np.asarray(rows.groups))) > 5
        return group_splits(rows, rng, 5)[: 5 if options.model == "auto" else 1] * has_enough
    by_class = objective.num_classes is not None
    if options.model == "auto":
        return validation_splits(rows, by_class, rng)
    return validation_splits(rows, by_class, rng, folds=7)[:1]


def _validation_notes(data: Labelled, targets: Targets) -> list[str]:
    notes = [] if data.sample_weight is None else ["Rows count by their sample weights."]
    if targets.class_weights is not None and np.ptp(targets.class_weights):
        notes.append("The scores are weighted by class_weight, which tilts the probabilities.")
    return notes


def _eval_rows(reader: TableReader, eval_data: Labelled, training: Rows, notes: list[str]) -> Rows:
    """Return an `eval_set`'s rows, less the copies of training rows, or add to the `notes`."""
    given = reader.read(eval_data)
    given = given[given.weights > 0]
    rows = repeats.without_copies_of(training, given, reader.encoder)
    if rows is None:
        notes.append("The validation rows are training rows, so these scores flatter the model.")
    return (rows or given).normalised()


def _validation_scores(
    fitted: FittedTable,
    rows: Rows,
    predictions: np.ndarray,
    options: FitOptions,
    rng: np.random.Generator,
) -> dict[str, Scores]:
    if (at := options.eval_at) is not None:
        # A constant ranks at random: ties would keep the table's order, perhaps that of the grades.
        orders = {"model": predictions[:, 0], "constant": rng.random(len(rows))}
        return {
            name: {"rows": len(rows), f"ndcg@{at}": mean_ndcg(each, rows.y[:, 0], rows.queries, at)}
            for name, each in orders.items()
        }
    return fitted.score(rows, predictions)


def _with_facts_of(rows: Rows, fitted: FittedTable, rng: np.random.Generator) -> FittedTable:
    """Add what later calls need to know of the training rows, which are not kept."""
    table = Encoded(rows.x, rows.keys if fitted.target_encoder else rows.keys[:, :0], rows.exposure)
    return dataclasses.replace(
        fitted,
        importances=column_importances(fitted, table, rng),
        background=make_background(fitted, table, rng),
        seen_rows=repeats.SeenRows.of(fitted.encoder, rows),
    )


@contextlib.contextmanager
def _budget(options: FitOptions) -> Iterator[Budget]:
    deadline = math.inf
    if options.time_limit is not None:
        # The rest is for validation, packing and importances, which cannot be cut short.
        deadline = time.monotonic() + 0.9 * options.time_limit - 1.5
    console = rich.console.Console(stderr=True)
    is_watched = options.verbose == 0 and console.is_terminal
    with rich.progress.Progress(
        console=console, transient=is_watched, disable=not (is_watched or options.verbose > 0)
    ) as progress:
        bar = progress.add_task("Fitting", total=1)
        yield Budget(deadline, lambda fraction: progress.advance(bar, fraction))
        progress.update(bar, completed=1)


@contextlib.contextmanager
def _seeded(random_state: Any) -> Iterator[np.random.Generator]:
    """Seed Python's generator, from which Keras draws each layer's seed, and then put it back.

    TensorFlow's global seed cannot be put back, so nothing inside may depend on it.
    """
    seed, state = int(check_random_state(random_state).randint(2**31)), random.getstate()
    random.seed(seed)
    try:
        yield np.random.default_rng(seed)
    finally:
        random.setstate(state)
