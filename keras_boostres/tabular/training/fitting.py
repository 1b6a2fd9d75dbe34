"""`fit`, from top to bottom: read, encode, split, train, weigh and calibrate."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from keras_boostres._backend import require_tensorflow
from keras_boostres._checks import check_choice, check_integer, check_number
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns import Column
from keras_boostres.tabular.columns.copies import copy_hashes, counts_for_privacy, in_whole_queries
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.odd_rows import refuse_totals
from keras_boostres.tabular.columns.rows import Encoded, Rows
from keras_boostres.tabular.columns.targets import Targets
from keras_boostres.tabular.config import AutoConfig
from keras_boostres.tabular.fitted.calibration import fit_error_distributions, outcomes_of
from keras_boostres.tabular.fitted.explanations import column_importances, make_background
from keras_boostres.tabular.fitted.scores import Scores, compare_with_random_order
from keras_boostres.tabular.fitted.seen_rows import SeenRows
from keras_boostres.tabular.fitted.table import FittedTable, Labelled, TableReader
from keras_boostres.tabular.folds import MIN_ROWS, Split, roles_in, validation_splits
from keras_boostres.tabular.members import (
    GrowNetMember,
    InitModel,
    InitTrees,
    Loss,
    NamedTreeNetwork,
)
from keras_boostres.tabular.task.budget import Budget, fit_budget
from keras_boostres.tabular.task.monotone import constrain_columns
from keras_boostres.tabular.task.task import Fold, Task, encode_targets, make_task, pointwise
from keras_boostres.tabular.training.blend import (
    Blend,
    Runs,
    fit_blend,
    validate_auto,
    validate_members,
)
from keras_boostres.tabular.training.blend_weights import selection_loss
from keras_boostres.tabular.training.plan import TableShape
from keras_boostres.trees.frames import Table, as_table, check_cells, selected_columns

MODELS = ["auto", "resnet_dt", "resnet_dt_shared", "grownet", "dndf", "adanet_dt"]
_COPIES_NOTE = (
    "{share:.1%} of the held-out rows have a copy in training. If the copies are an accident, they "
    "flatter the scores and the intervals: drop them, and fit again."
)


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
    boosted_trees: bool = True
    init_model: Any = None
    monotonic_cst: Any = None
    eval_metric: str | None = None
    exposure: str | int | None = None
    cv: Any = None
    eval_at: int | None = None

    @property
    def is_ranker(self) -> bool:
        """Whether the estimator is a ranker."""
        return self.eval_at is not None

    @property
    def is_blend(self) -> bool:
        """Whether `plan.py` chooses the members."""
        return self.model == "auto"

    def __post_init__(self) -> None:
        check_choice("model", self.model, ["auto", "grownet"] if self.is_ranker else MODELS)
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps)
        if self.time_limit is not None:
            check_number("time_limit", self.time_limit)
        if self.is_blend and self.model_options and not self.is_ranker:
            raise ValueError(f"`model_options` needs a named `model`, one of {MODELS[1:]}.")
        if self.init_model is not None and self.model != "auto":
            raise ValueError(f"`init_model` needs model='auto'. Received: {self.model!r}.")
        if self.init_model is not None and self.exposure is not None:
            raise ValueError("`init_model` cannot be combined with `exposure`.")
        if self.monotonic_cst is not None and not (self.is_blend and self.init_model is None):
            raise ValueError(
                "`monotonic_cst` needs model='auto' and no `init_model`, because other models "
                f"cannot be held to it. Received: model={self.model!r}."
            )


def fit_table(
    data: Labelled,
    eval_data: Labelled | None,
    targets: Targets,
    objective: Objective,
    options: FitOptions,
) -> FittedTable:
    """Fit a model on `data`, validating on `eval_data` or else on rows that it holds out.

    Every model is a blend: of the members that the plan lists, or of the one that the user names.
    """
    require_tensorflow("An estimator")
    config = options.auto_config
    loss = selection_loss(options.eval_metric, objective, options.eval_at)
    budget_of_fit = fit_budget(options.time_limit, options.verbose)
    with budget_of_fit as budget, _seeded(options.random_state) as rng:
        # Read the table, and encode its columns.
        table = _checked_table(data.x)
        init_trees = None if options.init_model is None else InitTrees(options.init_model, table)
        reader = _fit_reader(table, targets, options, init_trees.columns if init_trees else {})
        signs = init_trees.monotonic if init_trees else options.monotonic_cst
        monotonic = constrain_columns(signs, table, reader.encoder, objective)
        reader, rows = _training_rows(reader, table, data, options)
        objective.check_labels(rows.y)

        # Split the rows, and encode the targets within each split.
        splits = [] if eval_data else _split(rows, objective, options, budget, rng)
        target_encoder, encoded, folds = encode_targets(
            reader.encoder, rows, splits, objective.num_classes, config.target_encoding, rng
        )
        notes = _validation_notes(eval_data or data, targets)
        if eval_data:
            given = reader.read(eval_data)
            given = given[given.weights > 0].normalised()
            objective.check_labels(given.y)
            folds = [Fold(encoded, target_encoder.transform(given) if target_encoder else given)]
        bins = config.bins if options.is_blend else config.named.bins
        task = make_task(
            objective, reader.encoder, target_encoder, encoded, folds, monotonic, bins, rng
        )

        # Train the members on each split, weigh them, and let the kept ones learn all the rows.
        init_model = None
        if init_trees:
            init_model = InitModel.for_task(task, init_trees, reader.encoder, targets)
        runs, unvalidated = _validate_members(task, options, loss, budget), None
        if init_model and init_model.has_seen_rows and not eval_data:
            unvalidated = init_model
            notes.append("The scores leave out init_model, which only an eval_set can judge.")
        elif init_model:
            runs += validate_members(task, [init_model], budget)
        blend = fit_blend(task, runs, loss, config.blend, budget, unvalidated)
        plan = {member.name: member.describe() for member, _ in runs}
        fitted = FittedTable(
            reader,
            target_encoder,
            blend.model,
            validation_notes=notes,
            plan=plan,
            monotonic=monotonic,
            init_schema=init_trees.schema if init_trees else None,
        )

        # Score and calibrate on the held-out rows, and keep what later calls need of the table.
        if len(blend.held_out):
            fitted = _with_scores(
                fitted, blend, task, None if unvalidated else init_model, options.eval_at
            )
            if targets.classes is None and not options.is_ranker:
                fitted = _with_errors(fitted, blend, data, eval_data, options, rng)
        return _with_summaries_of(rows, fitted, rng)


def _checked_table(x: Any) -> Table:
    """Return X as a table, unless it has cells that cannot be read or a row of totals."""
    table = as_table(x)
    check_cells(table.frame)
    if table.has_names:
        refuse_totals(table)
    return table


def _fit_reader(
    table: Table, targets: Targets, options: FitOptions, declared: dict[str, Column]
) -> TableReader:
    """Decide how each column is read. That of the `declared` ones is decided already."""
    listed, texts, exposures = (
        selected_columns(name, getattr(options, name), table)
        for name in ("categorical_features", "text_features", "exposure")
    )
    if len(exposures) > 1 or {*listed} & {*texts} or {*exposures} & {*listed, *texts}:
        raise ValueError(
            "A column can be only one of categorical, text and the one exposure. "
            f"Received: {listed}, {texts} and {exposures}."
        )
    encoder = ColumnEncoder.fit(
        table.frame,
        listed,
        table.has_names,
        declared=declared,
        texts=texts,
        exposure=next(iter(exposures), None),
        source=table.source,
    )
    return TableReader(encoder, targets, list(table.frame), table.has_names, table.labels)


def _training_rows(
    reader: TableReader, table: Table, data: Labelled, options: FitOptions
) -> tuple[TableReader, Rows]:
    """Return the finished reader, and the rows that have any weight.

    The reader learns the rows' mean weight, and forgets each category that only one of them has.
    """
    rows = reader.read(data._replace(x=table), warn=False)
    if options.cv is not None:
        y, is_classifier = reader.targets.encode(data.y), reader.targets.classes is not None
        y = y[:, 0] if y.shape[1] == 1 else y
        roles = roles_in(options.cv, table.frame, y, data.groups, is_classifier)
        rows = dataclasses.replace(rows, roles=roles)
    rows = rows[rows.weights > 0]
    reader = dataclasses.replace(reader, weight_unit=float(rows.weights.mean()))
    rows = rows.normalised()
    reader.encoder.drop_lone_levels(rows.x, keep_codes=options.init_model is not None)
    return reader, rows


def _split(
    rows: Rows, objective: Objective, options: FitOptions, budget: Budget, rng: np.random.Generator
) -> list[Split]:
    """Return the splits that members are validated on. A table of very few rows has none."""
    config = options.auto_config
    if options.is_ranker and not np.ptp(np.asarray(rows.groups)):
        return []  # a single query cannot be held out
    blend, by_class = config.blend, objective.num_classes is not None
    folds = max(
        blend.folds if options.is_blend else config.named.folds, len(rows) // blend.max_held_out
    )
    splits = validation_splits(rows, by_class, rng, folds)
    if not options.is_blend or not budget.has_time_for_networks(len(rows), times=4):
        return splits[:1]
    # A small table is validated on further folds, until enough rows have been held out.
    held_so_far = np.cumsum([held_out.sum() for _, held_out in splits])
    return splits[: min(blend.folds, int(np.searchsorted(held_so_far, blend.enough_held_out)) + 1)]


def _validate_members(task: Task, options: FitOptions, loss: Loss, budget: Budget) -> Runs:
    """Validate the members of "auto", or the one that the user has named."""
    config = options.auto_config
    settings = (config.named, options.model_options or {}, options.max_steps)
    name = "ranking_grownet" if options.is_ranker else "grownet"
    grownet = GrowNetMember(name, *settings, task.objective, loss)
    if options.model == "grownet":
        return validate_members(task, [grownet], budget)
    if not options.is_blend:
        return validate_members(task, [NamedTreeNetwork(options.model, *settings)], budget)

    objective = pointwise(task.objective)
    # Trees cannot predict a class that they have not met, or several targets at once.
    tree_outputs = len(np.unique(task.rows.y)) if objective.num_classes else 1
    wants_trees = options.boosted_trees and options.init_model is None
    has_trees = wants_trees and tree_outputs == objective.num_outputs
    tree_loss = objective.tree_loss if has_trees else None
    shape = TableShape(
        rows=len(task.rows),
        outputs=objective.num_outputs - bool(objective.num_classes),
        tree_loss=tree_loss["loss"] if tree_loss else None,
        has_many_levels=bool(task.many_levelled),
        is_monotone=bool(task.monotonic.any()),
        max_steps=options.max_steps,
    )
    task = dataclasses.replace(task, objective=objective)
    return validate_auto(task, config, shape, [grownet] if options.is_ranker else [], budget)


def _validation_notes(data: Labelled, targets: Targets) -> list[str]:
    """Return the notes with which `summary` says how the held-out rows were weighted."""
    notes = [] if data.sample_weight is None else ["Rows count by their sample weights."]
    if targets.class_weights is not None and np.ptp(targets.class_weights):
        notes.append("The scores are weighted by class_weight, which tilts the probabilities.")
    return notes


def _with_scores(
    fitted: FittedTable,
    blend: Blend,
    task: Task,
    init_model: InitModel | None,
    eval_at: int | None,
) -> FittedTable:
    """Add the scores of the held-out rows, and of those among them that training had no copy of."""

    def score(rows: Rows, predictions: np.ndarray) -> dict[str, Scores]:
        if eval_at is None or rows.queries is None:
            return fitted.score(rows, predictions)
        return compare_with_random_order(
            predictions[:, 0], rows.y[:, 0], rows.queries, eval_at, task.rng
        )

    scores = score(blend.held_out, blend.predictions)
    if init_model:
        alone = init_model.predict(task, blend.held_out)
        scores[init_model.name] = score(blend.held_out, alone)["model"]
    hashes = [[copy_hashes(fitted.encoder, rows) for rows in fold] for fold in task.folds]
    has_copy = np.concatenate([held_out.isin(train) for train, held_out in hashes])
    is_new = ~in_whole_queries(has_copy, blend.held_out)
    notes = [] if is_new.all() else [_COPIES_NOTE.format(share=1 - is_new.mean())]
    if notes and is_new.sum() >= MIN_ROWS:
        scores["without copies"] = score(blend.held_out[is_new], blend.predictions[is_new])["model"]
    notes = fitted.validation_notes + notes
    return dataclasses.replace(fitted, validation_scores=scores, validation_notes=notes)


def _with_errors(
    fitted: FittedTable,
    blend: Blend,
    data: Labelled,
    eval_data: Labelled | None,
    options: FitOptions,
    rng: np.random.Generator,
) -> FittedTable:
    """Add the distribution of a regression's errors on the held-out rows."""
    rows = blend.held_out
    y = np.concatenate([fitted.targets.encode(each.y) for each in (data, eval_data) if each])
    config = fitted.quantile_config(options.auto_config, options.max_steps)
    # The final model has learnt more rows than the validated ones had, so it errs a little less.
    # Each prediction moves towards its own, by the share of the rows that a fold did without.
    moves = blend.held_out_share * (fitted.model_outputs(rows.x) - blend.predictions)
    outcomes = outcomes_of(fitted, rows, blend.predictions + moves)
    distributions = fit_error_distributions(fitted, outcomes, y, config, rng)
    return dataclasses.replace(fitted, error_distributions=distributions)


def _with_summaries_of(rows: Rows, fitted: FittedTable, rng: np.random.Generator) -> FittedTable:
    """Add the importances, and what `explain` and updates need in place of the training rows."""
    is_counted = counts_for_privacy(fitted.encoder, rows)
    fitted.encoder.hide_rare_names(rows.x[is_counted])
    table = Encoded(rows.x, rows.keys if fitted.target_encoder else rows.keys[:, :0], rows.exposure)
    return dataclasses.replace(
        fitted,
        importances=column_importances(fitted, table, rng),
        background=make_background(fitted, table, table[is_counted], rng),
        seen_rows=SeenRows.of(fitted.encoder, rows),
    )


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
