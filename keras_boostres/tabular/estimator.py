"""What the three estimators share."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import rich.console
import rich.progress
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from keras_boostres._backend.prediction import in_compiled_chunks
from keras_boostres._checks import check_integer, check_number
from keras_boostres._display import is_in_notebook
from keras_boostres._typing import PathLike
from keras_boostres.data.frames import Table, align_columns, as_table, check_cells, selected_columns
from keras_boostres.layers.feature_expansion import MOST_RAMPS
from keras_boostres.objectives import Objective
from keras_boostres.tabular import repeats, storage
from keras_boostres.tabular.background import background_of
from keras_boostres.tabular.blend.fitting import Fitted
from keras_boostres.tabular.blend.importances import prediction_shifts
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.updating import UPDATE_RATE, learn_from
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.folds import Split, group_numbers, roles_in
from keras_boostres.tabular.intervals import Intervals
from keras_boostres.tabular.odd_rows import refuse_totals
from keras_boostres.tabular.preparing import prepared_task
from keras_boostres.tabular.rows import AnyRows, Encoded, Rows
from keras_boostres.tabular.scores import constant_like, summarise
from keras_boostres.tabular.seeding import seeded
from keras_boostres.tabular.shapley import Shapley
from keras_boostres.tabular.summary import Summary, summary_of
from keras_boostres.tabular.target_encoding import TargetEncoder
from keras_boostres.tabular.target_scale import TargetScale
from keras_boostres.tabular.task import Task

FitModel = Callable[[Task, Rows | None, Budget], Fitted]

# What a new fit must not inherit.
_FITTED = ["model_", "feature_names_in_", "target_format_", "target_scale_", "weight_unit_"]
_CLEARLY_WORSE = 1.2  # the ratio of two losses


class Labelled(NamedTuple):
    """The arguments of `fit`."""

    x: Any
    y: Any
    sample_weight: Any = None
    qid: Any = None
    groups: Any = None


class TableEstimator(BaseEstimator):
    """Encodes columns, runs a subclass's `_fit_model`, and updates, saves and exports the model.

    Attributes:
        model_: The `keras.Model`, on the features that `encode` gives.
        feature_importances_: How far predictions move when each column is shuffled; sums to 1.
        validation_scores_: Of the "model" and of a "constant" on the rows that `fit` held out.
        validation_notes_: Whatever sets those scores apart from plain scores of `predict`.
    """

    time_limit: float | None
    max_steps: int | None
    categorical_features: Sequence[str | int] | None
    text_features: Sequence[str | int] | None = None
    exposure: str | int | None = None
    cv: Any = None
    random_state: Any
    verbose: int

    # Until `fit` sets them.
    column_labels_: list[str] | None = None
    target_format_ = NumberFormat()  # of a file's target column
    target_scale_ = TargetScale()
    weight_unit_ = 1.0
    statistics_: TargetEncoder | None = None
    validation_scores_: dict[str, dict[str, float]] | None = None
    intervals_: Intervals | None = None
    background_: Encoded | None = None
    validation_notes_: Sequence[str] = ()
    seen_rows_: repeats.SeenRows | None = None

    def encode(self, X: Any) -> np.ndarray:
        """The float32 features that `model_` takes."""
        return self._features(self._encoded(X))

    def summary(self) -> Summary:
        """Show how each column is read, what is left out, the members, and validation scores.

        It prints them, except in a notebook, which renders the result. That has the `tables`.
        """
        check_is_fitted(self)
        summary = summary_of(self)
        if not is_in_notebook():
            print(summary)
        return summary

    def explain(self, X: Any) -> pd.DataFrame:
        """Each column's contribution to each row's prediction, as sampled Shapley values.

        Returns:
            A DataFrame of "baseline" and every input column. A row sums to its prediction.
        """
        rows = self._encoded(X)
        if self.model_.objective.num_outputs > 1:
            raise ValueError("`explain` needs a model of one target.")
        return self._explained(X, rows, np.zeros(len(rows), int))

    def save(self, path: PathLike) -> None:
        """Write the estimator to a `.keras` file, atomically. `kb.load` reads it back."""
        check_is_fitted(self)
        storage.save(self, path)

    def export(self, path: PathLike, format: str = "saved_model") -> Path | str:
        """Write a model that takes raw columns. `path` and `format` are as in `kb.export`."""
        from keras_boostres.tabular.signatures import export_estimator

        check_is_fitted(self)
        return export_estimator(self, path, format)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return storage.for_pickle(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, which is handed on, a copy keeps its `init_model`."""
        restore, arguments, state = storage.for_pickle(self)
        if hasattr(self, "init_model"):
            state["init_model"] = self.init_model
        other = restore(*arguments)
        vars(other).update(copy.deepcopy(state, memo))
        return other

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _with_model(self, model: TableModel) -> Self:
        """A copy that predicts with another model of the same features."""
        other: Any = object.__new__(type(self))
        vars(other).update(vars(self), model_=model, validation_scores_=None, intervals_=None)
        other.encoder_ = copy.deepcopy(self.encoder_)
        return other

    def _targets(self, y: Any) -> np.ndarray:
        """Checked labels, as `(rows, targets)` numbers."""
        raise NotImplementedError

    def _objective(self, y: np.ndarray) -> Objective:
        raise NotImplementedError

    def _fit_model(self, task: Task, validation: Rows | None, budget: Budget) -> Fitted:
        raise NotImplementedError

    def _splits(self, rows: Rows, rng: np.random.Generator) -> list[Split]:
        """What is held out when there is no `eval_set`."""
        raise NotImplementedError

    def _most_ramps(self) -> int:
        return MOST_RAMPS

    def _row_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    def _fit(self, data: Labelled, eval_data: Labelled | None, **options: Any) -> Self:
        """A failure changes nothing."""
        fresh: Any = object.__new__(type(self))
        vars(fresh).update({name: v for name, v in vars(self).items() if name not in _FITTED})
        fresh._fit_afresh(data, eval_data, **options)
        self.__dict__ = vars(fresh)
        return self

    def _fit_afresh(self, data: Labelled, eval_data: Labelled | None) -> None:
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps)
        self.validation_scores_ = self.intervals_ = None
        with self._budget() as budget, seeded(self.random_state) as rng:
            table = as_table(data.x)
            check_cells(table.frame)
            if table.has_names:
                refuse_totals(table.frame)
            fit_model = self._fit_columns(table)
            rows = self._rows(data, is_fitting=True)
            self.weight_unit_ = float(rows.weights.mean())
            rows = repeats.merge_copies(self.encoder_, rows).normalised()
            self.encoder_.drop_lone_levels(rows.x, getattr(self, "init_model", None) is not None)
            objective = self._objective(rows.y)
            objective.check_labels(rows.y)
            masks = [] if eval_data else self._splits(rows, rng)
            task, self.statistics_ = prepared_task(
                objective, self.encoder_, rows, masks, self._most_ramps(), self.max_steps, rng
            )
            self.validation_notes_ = self._validation_notes(data, eval_data)
            validation = eval_data and self._validation_rows(eval_data, rows)
            fitted = fit_model(task, validation, budget)
            self.model_ = fitted.model
            if fitted.held_out is not None:
                self._learn_from_validation(fitted.held_out, fitted.predictions, rng)
            self.encoder_.hide_rare_names(rows.x)
            self._survey(rows, rng)
        self.target_name_ = getattr(data.y, "name", None)

    def _fit_columns(
        self, table: Table, levels: Mapping[str, Sequence[Any]] | None = None
    ) -> FitModel:
        """Fit the encoder, which keeps these `levels` of columns. Returns what fits the model."""
        listed, texts, exposures = (
            selected_columns(name, getattr(self, name), table)
            for name in ("categorical_features", "text_features", "exposure")
        )
        if len(exposures) > 1 or {*listed} & {*texts} or {*exposures} & {*listed, *texts}:
            raise ValueError(
                "A column can be only one of categorical, text and the one exposure. "
                f"Received: {listed}, {texts} and {exposures}."
            )
        categorical = {**dict.fromkeys(listed, ()), **(levels or {})}
        self.encoder_ = ColumnEncoder.fit(
            table.frame,
            categorical,
            table.has_names,
            texts=texts,
            exposure=next(iter(exposures), None),
        )
        self.n_features_in_, self.column_labels_ = table.frame.shape[1], table.labels
        if table.has_names:
            self.feature_names_in_ = np.array(table.labels, object)
        return self._fit_model

    def _validation_notes(self, data: Labelled, eval_data: Labelled | None) -> list[str]:
        is_weighted = (eval_data or data).sample_weight is not None
        return ["Rows count by their sample weights."] if is_weighted else []

    def _validation_rows(self, eval_data: Labelled, training: Rows) -> Rows:
        """Return the rows of an `eval_set`, less any that are copies of training rows."""
        given = self._rows(eval_data)
        rows = repeats.without_copies_of(training, given, self.encoder_)
        if rows is None:
            note = "The validation rows are training rows, so these scores flatter the model."
            rows, self.validation_notes_ = given, [*self.validation_notes_, note]
        return self._with_statistics(rows.normalised())

    def _learn_from_validation(
        self, rows: Rows, predictions: np.ndarray, rng: np.random.Generator
    ) -> None:
        is_classifier, exposure = hasattr(self, "classes_"), rows.exposure[:, None]
        constant = constant_like(rows.y, predictions, is_classifier, rows.weights)
        y, *both = (
            self.target_scale_.from_model(v) * exposure for v in (rows.y, predictions, constant)
        )
        scores = [summarise(y, each, is_classifier, rows.weights / rows.exposure) for each in both]
        self.validation_scores_ = dict(zip(["model", "constant"], scores, strict=True))

    def _survey(self, rows: Rows, rng: np.random.Generator) -> None:
        """Note the columns' importances, a background for `explain`, and which rows were seen."""
        keys = rows.keys if self.statistics_ else rows.keys[:, :0]
        table = Encoded(rows.x, keys, rows.exposure)
        spreads = self.model_.score_scale.numpy() * np.array(self.target_scale_.unit)
        shifts = prediction_shifts(lambda r: self._outputs(r) / spreads, self.encoder_, table, rng)
        self.feature_importances_ = np.array([shifts.get(n, 0.0) for n in self._column_names()])
        self.background_ = background_of(self.encoder_, table, self._outputs, rng)
        self.seen_rows_ = repeats.SeenRows.of(self.encoder_, rows)

    def _update(self, data: Labelled) -> Self:
        """A failure changes nothing."""
        updated: Any = self._with_model(self.model_)
        updated.validation_scores_, updated.intervals_ = self.validation_scores_, self.intervals_
        weights = self.model_.get_weights()
        try:
            learnt = updated.encoder_.learn_categories(self._new_cells(data))
            self.model_.expansion.add_categories(learnt)
            updated._learn_from_update(updated._rows(data))
        except BaseException:
            self.model_.set_weights(weights)
            raise
        self.__dict__ = vars(updated)
        return self

    def _new_cells(self, data: Labelled) -> pd.DataFrame:
        """Return the table of an update, without the rows that repeat or have no weight."""
        rows = self._all_rows(data, warn=False)
        originals = repeats.find_originals(self.encoder_, rows, are_unique=bool(self.seen_rows_))
        is_new = (originals == np.arange(len(rows))) & (rows.weights > 0) & ~self._were_seen(rows)
        return self._frame(data.x)[is_new]

    def _were_seen(self, rows: Rows) -> np.ndarray:
        if self.seen_rows_ is None:
            return np.zeros(len(rows), bool)
        return self.seen_rows_.recognise(self.encoder_, rows)

    def _learn_from_update(self, rows: Rows) -> None:
        """Learn from the rows of a `partial_fit`. A subclass adds what else must follow them."""
        self._learn_from(rows)

    def _learn_from(self, rows: Rows, rate: float = UPDATE_RATE) -> None:
        """Train on the rows, none of which may find its own target in its statistics."""
        self.model_.objective.check_labels(rows.y)
        statistics, seen, were_seen = self.statistics_, self.seen_rows_, self._were_seen(rows)
        old, new = rows[were_seen], rows[~were_seen]
        repeated = len(old) if len(old) and not self._have_other_targets(old) else 0
        if seen and len(old):
            # The rate falls from pass to pass, or the model would learn the rows by heart.
            slower = rate / (1 + seen.repeated_passes) ** 2 if repeated else rate
            learn_from(self.model_, statistics.transform_seen(old) if statistics else old, slower)
        if len(new):
            learn_from(self.model_, self._with_statistics(new), rate)
        if statistics and len(new):
            counted = repeats.merge_copies(self.encoder_, new, are_unique=bool(seen))
            self.statistics_ = statistics.updated(counted)
        self.seen_rows_ = seen and seen.after(self.encoder_, new, repeated)

    def _have_other_targets(self, seen: Rows) -> bool:
        """Return whether the model does clearly worse on these seen rows than on held-out ones."""
        is_classifier = hasattr(self, "classes_")
        metric = "log_loss" if is_classifier else "rmse"
        held_out = (self.validation_scores_ or {}).get("model", {}).get(metric)
        if held_out is None:
            return False
        y = self.target_scale_.from_model(seen.y) * seen.exposure[:, None]
        scores = summarise(y, self._outputs(seen), is_classifier, seen.weights / seen.exposure)
        return scores[metric] > _CLEARLY_WORSE * held_out

    def _encoded(self, X: Any) -> Encoded:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check is slow beside one row
            check_is_fitted(self)
        return self.encoder_.encode(self._frame(X), self._keyed_columns())

    def _keyed_columns(self) -> list[str]:
        return self.statistics_.columns if self.statistics_ else []

    def _features(self, rows: Encoded) -> np.ndarray:
        return self._with_statistics(rows).x

    def _with_statistics(self, rows: AnyRows) -> AnyRows:
        return self.statistics_.transform(rows) if self.statistics_ else rows

    def _outputs(self, rows: Encoded) -> np.ndarray:
        outputs = in_compiled_chunks(self.model_, self._features(rows)).astype(float)
        return self.target_scale_.from_model(outputs) * rows.exposure[:, None]

    def _predictions(self, X: Any) -> np.ndarray:
        return self._outputs(self._encoded(X))

    def _explained(self, X: Any, rows: Encoded, outputs: np.ndarray) -> pd.DataFrame:
        if self.background_ is None:
            raise ValueError("This model was saved without what `explain` needs. Fit it again.")
        shapley = Shapley(self._outputs, self.encoder_, self.background_)
        names = [column.name for column in self.encoder_.inputs]
        index = X.index if isinstance(X, pd.DataFrame) else None
        table = pd.DataFrame(shapley.values(rows, outputs), index, names)
        table = table.reindex(columns=self._column_names(), fill_value=0.0)
        table.insert(0, "baseline", shapley.baseline[outputs], allow_duplicates=True)
        return table

    def _column_names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        return [f"x{index}" for index in range(self.n_features_in_)]

    def _frame(self, X: Any) -> pd.DataFrame:
        table, names = as_table(X), self._column_names()
        frame = align_columns(table, names, self.column_labels_, hasattr(self, "feature_names_in_"))
        if frame is not None:
            return frame
        if table.frame.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table.frame.set_axis(names, axis=1)

    def _rows(self, data: Labelled, *, is_fitting: bool = False) -> Rows:
        """Return the encoded rows that have any weight."""
        rows = self._all_rows(data, warn=not is_fitting)
        if is_fitting and self.cv is not None:
            y = self._targets(data.y)
            labels = y[:, 0] if y.shape[1] == 1 else y
            roles = roles_in(self.cv, data.x, labels, data.groups, hasattr(self, "classes_"))
            rows = dataclasses.replace(rows, roles=roles)
        return rows[rows.weights > 0]

    def _all_rows(self, data: Labelled, *, warn: bool) -> Rows:
        """Weights are relative to training's mean, so a batch of heavy rows stays heavy."""
        keyed = [column.name for column in self.encoder_.key_slots.values()]
        encoded = self.encoder_.encode(self._frame(data.x), keyed, warn=warn)
        targets, count = self._targets(data.y), len(encoded)
        weights = np.asarray(
            np.ones(count) if data.sample_weight is None else data.sample_weight, float
        )
        if len(targets) != count or weights.shape != (count,):
            raise ValueError(
                f"X, y and sample_weight need one entry a row. Received {count} rows, "
                f"{len(targets)} labels and weights of shape {weights.shape}."
            )
        if targets[encoded.exposure == 0].any():
            raise ValueError("A row with no exposure must have a target of 0.")
        weights = self._row_weights(targets, weights) * encoded.exposure
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ValueError("Sample weights must be finite, non-negative and not all zero.")
        groups = group_numbers(data.qid if data.groups is None else data.groups, count)
        rates = targets / np.where(encoded.exposure > 0, encoded.exposure, 1)[:, None]
        y, weights = self.target_scale_.to_model(rates), weights / self.weight_unit_
        return Rows(encoded.x, encoded.keys, encoded.exposure, y, weights, data.qid, groups)

    @contextlib.contextmanager
    def _budget(self) -> Iterator[Budget]:
        deadline = math.inf
        if self.time_limit is not None:
            check_number("time_limit", self.time_limit)
            # The rest is for validation, packing and importances, which cannot be cut short.
            deadline = time.monotonic() + 0.9 * self.time_limit - 1.5
        console = rich.console.Console(stderr=True)
        is_watched = self.verbose == 0 and console.is_terminal
        with rich.progress.Progress(
            console=console, transient=is_watched, disable=not (is_watched or self.verbose > 0)
        ) as progress:
            bar = progress.add_task("Fitting", total=1)
            yield Budget(deadline, lambda fraction: progress.advance(bar, fraction))
            progress.update(bar, completed=1)


def numeric_targets(y: Any) -> np.ndarray:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    targets = check_array(y, dtype=float, ensure_2d=False, input_name="y")
    return targets.reshape(len(targets), -1)


def eval_pair(eval_set: Any) -> Labelled | None:
    """Take (X, y) or (X, y, sample_weight), alone or, as LightGBM does, in a list of one."""
    if eval_set is None:
        return None
    pair = eval_set[0] if len(eval_set) == 1 else eval_set
    if len(pair) not in (2, 3) or isinstance(pair[0], tuple):
        raise ValueError(
            "`eval_set` must be one pair (X, y) or one triple (X, y, sample_weight), or a list "
            "that holds one of these."
        )
    return Labelled(*pair)
