"""What the three estimators share."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import rich.console
import rich.progress
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from keras_boostres._utils.checks import check_integer, check_number
from keras_boostres._utils.eager import in_chunks
from keras_boostres._utils.seeding import seeded
from keras_boostres._utils.typing import PathLike
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.objectives import Objective
from keras_boostres.tabular import storage
from keras_boostres.tabular.blend.importances import prediction_shifts
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.updating import learn_from
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.frames import Table, aligned, as_table, selected_columns
from keras_boostres.tabular.target_scale import TargetScale
from keras_boostres.tabular.task import Rows, Task

FitModel = Callable[[Task, Rows | None, Budget], TableModel]

# What a new fit must not inherit.
_FITTED = ["model_", "feature_names_in_", "target_format_", "target_scale_", "weight_unit_"]


class TableEstimator(BaseEstimator):
    """Encodes columns, runs a subclass's `_fit_model`, and updates, saves and exports the model.

    Attributes:
        model_: The `keras.Model`, on the features that `encode` gives.
        feature_importances_: How far predictions move when each column is shuffled; sums to 1.
    """

    time_limit: float | None
    max_steps: int | None
    categorical_features: Sequence[str | int] | None
    random_state: Any
    verbose: int

    # Until `fit` sets them, and in models of format 1.
    column_labels_: list[str] | None = None
    target_format_ = NumberFormat()  # of a file's target column
    target_scale_ = TargetScale()
    weight_unit_ = 1.0

    def encode(self, X: Any) -> np.ndarray:
        """The float32 features that `model_` takes."""
        check_is_fitted(self)
        return self.encoder_.transform(self._frame(X))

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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _with_model(self, model: TableModel) -> Self:
        """A copy that predicts with another model of the same features."""
        other: Any = object.__new__(type(self))
        vars(other).update(vars(self), model_=model, encoder_=copy.deepcopy(self.encoder_))
        return other

    def _targets(self, y: Any) -> np.ndarray:
        """Checked labels, as `(rows, targets)` numbers."""
        raise NotImplementedError

    def _objective(self, y: np.ndarray) -> Objective:
        raise NotImplementedError

    def _fit_model(self, task: Task, validation: Rows | None, budget: Budget) -> TableModel:
        raise NotImplementedError

    def _row_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    def _fit(
        self, data: tuple[Any, ...], eval_data: tuple[Any, ...] | None, **options: Any
    ) -> Self:
        """`data` and `eval_data` are (X, y, sample_weight, qid). A failure changes nothing."""
        fresh: Any = object.__new__(type(self))
        vars(fresh).update({name: v for name, v in vars(self).items() if name not in _FITTED})
        fresh._fit_afresh(data, eval_data, **options)
        self.__dict__ = vars(fresh)
        return self

    def _fit_afresh(self, data: tuple[Any, ...], eval_data: tuple[Any, ...] | None) -> None:
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps)
        with self._budget() as budget, seeded(self.random_state) as rng:
            fit_model = self._fit_columns(as_table(data[0]))
            rows = self._rows(*data, warn=False)
            self.weight_unit_ = float(rows.weights.mean())
            validation = None if eval_data is None else self._rows(*eval_data).normalised()
            rows = rows.normalised()
            self.model_ = fit_model(self._task(rows, rng), validation, budget)
            self.feature_importances_ = self._importances(self.model_, rows, rng)
        self.target_name_ = getattr(data[1], "name", None)

    def _fit_columns(
        self, table: Table, levels: Mapping[str, Sequence[Any]] | None = None
    ) -> FitModel:
        """Fit the encoder, which keeps these `levels` of columns. Returns what fits the model."""
        listed = selected_columns(self.categorical_features, table)
        categorical = {**dict.fromkeys(listed, ()), **(levels or {})}
        self.encoder_ = ColumnEncoder.fit(table.frame, categorical, table.has_names)
        self.n_features_in_, self.column_labels_ = table.frame.shape[1], table.labels
        if table.has_names:
            self.feature_names_in_ = np.array(table.labels, object)
        return self._fit_model

    def _update(self, X: Any, y: Any, sample_weight: Any, qid: Any = None) -> Self:
        """A failure leaves the categories as they were, and the model's guard its weights."""
        updated, expansion = self._with_model(self.model_), self.model_.expansion
        learnt = updated.encoder_.learn_categories(self._frame(X))
        rows, tables = updated._rows(X, y, sample_weight, qid), expansion.get_weights()
        try:
            expansion.add_categories(learnt)
            learn_from(self.model_, rows)
        except BaseException:
            expansion.set_weights(tables)
            raise
        self.encoder_ = updated.encoder_
        return self

    def _predictions(self, X: Any) -> np.ndarray:
        features = self.encode(X)
        return self.target_scale_.from_model(in_chunks(self.model_, features).astype(float))

    def _column_names(self) -> list[str]:
        unnamed = [f"x{index}" for index in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", unnamed))

    def _frame(self, X: Any) -> pd.DataFrame:
        table, names = as_table(X), self._column_names()
        frame = aligned(table, names, self.column_labels_, hasattr(self, "feature_names_in_"))
        if frame is not None:
            return frame
        if table.frame.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table.frame.set_axis(names, axis=1)

    def _rows(
        self, X: Any, y: Any, sample_weight: Any = None, qid: Any = None, *, warn: bool = True
    ) -> Rows:
        """Weights are relative to training's mean, so a batch of heavy rows stays heavy."""
        x, targets = self.encoder_.transform(self._frame(X), warn=warn), self._targets(y)
        weights = np.asarray(np.ones(len(x)) if sample_weight is None else sample_weight, float)
        if len(targets) != len(x) or weights.shape != (len(x),):
            raise ValueError(
                f"X, y and sample_weight need one entry a row. Received {len(x)} rows, "
                f"{len(targets)} labels and weights of shape {weights.shape}."
            )
        weights = self._row_weights(targets, weights)
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ValueError("Sample weights must be finite, non-negative and not all zero.")
        targets = self.target_scale_.to_model(targets)
        return Rows(x, targets, weights / self.weight_unit_, qid)[weights > 0]

    def _task(self, rows: Rows, rng: np.random.Generator) -> Task:
        objective = self._objective(rows.y)
        objective.check_labels(rows.y)
        counts = {
            feature: column.num_codes
            for feature, column in enumerate(self.encoder_.sources)
            if column.num_codes is not None
        }
        expansion = FeatureExpansion.fit(rows.x, counts, self.encoder_.spare_categories)
        return Task(objective, rows, expansion, list(counts), self.max_steps, rng)

    def _importances(self, model: TableModel, rows: Rows, rng: np.random.Generator) -> np.ndarray:
        sources = np.array([column.name for column in self.encoder_.sources])
        return prediction_shifts(model, rows.x, [sources == n for n in self._column_names()], rng)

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


def eval_pair(eval_set: Any) -> tuple[Any, Any] | None:
    """Takes (X, y), or a list of that one pair, as LightGBM does."""
    if eval_set is None:
        return None
    pair = eval_set[0] if len(eval_set) == 1 else eval_set
    if len(pair) != 2 or isinstance(pair[0], tuple):
        raise ValueError("`eval_set` must be one pair (X, y), or a list of one such pair.")
    return pair[0], pair[1]
