"""What the three estimators share."""

import contextlib
import copy
import math
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import rich.console
import rich.progress
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from keras_boostres._utils.checks import check_integer, check_number
from keras_boostres._utils.eager import in_chunks
from keras_boostres._utils.typing import PathLike
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.objectives import Objective
from keras_boostres.tabular import storage
from keras_boostres.tabular.blend.importances import prediction_shifts
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.updating import learn_from
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.frames import as_frame, find_column
from keras_boostres.tabular.task import Rows, Task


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

    def encode(self, X: Any) -> np.ndarray:
        """The float32 features that `model_` takes."""
        check_is_fitted(self)
        return self.encoder_.transform(self._frame(X))

    def save(self, path: PathLike) -> None:
        """Write the estimator to a `.keras` file, atomically. `kb.load` reads it back."""
        check_is_fitted(self)
        storage.save(self, path)

    def export(self, path: PathLike, format: str = "saved_model") -> Path:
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
        tags.input_tags.allow_nan = tags.input_tags.string = True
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

    def _fit(self, data: tuple[Any, ...], eval_data: tuple[Any, ...] | None) -> Self:
        """`data` and `eval_data` are (X, y, sample_weight, qid)."""
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps)
        with self._budget() as budget, _seeded(self.random_state) as rng:
            self.__dict__.pop("model_", None)
            self._fit_encoder(data[0])
            rows = self._rows(*data)
            validation = None if eval_data is None else self._rows(*eval_data)
            task = self._task(rows, rng)
            model = self._fit_model(task, validation, budget)
            self.feature_importances_ = self._importances(model, rows, rng)
        self.model_ = model
        self.target_name_ = getattr(data[1], "name", None)
        return self

    def _update(self, X: Any, y: Any, sample_weight: Any, qid: Any = None) -> Self:
        self._rows(X, y, sample_weight, qid)  # refuse bad input before anything changes
        self.model_.expansion.add_categories(self.encoder_.learn_categories(self._frame(X)))
        learn_from(self.model_, self._rows(X, y, sample_weight, qid))
        return self

    def _predictions(self, X: Any) -> np.ndarray:
        features = self.encode(X)
        return in_chunks(self.model_, features).astype(float)

    def _column_names(self) -> list[str]:
        unnamed = [f"x{index}" for index in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", unnamed))

    def _fit_encoder(self, X: Any) -> None:
        table, has_names = as_frame(X)
        names = list(table.columns)
        categorical = {
            find_column(column, names) if isinstance(column, str) else names[column]
            for column in (() if self.categorical_features is None else self.categorical_features)
        }
        self.encoder_ = ColumnEncoder.fit(table, categorical, has_names)
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if has_names:
            self.feature_names_in_ = np.array(names, object)

    def _frame(self, X: Any) -> pd.DataFrame:
        table, has_names = as_frame(X)
        if has_names and hasattr(self, "feature_names_in_"):
            return table
        if table.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table.set_axis(self._column_names(), axis=1)

    def _rows(self, X: Any, y: Any, sample_weight: Any = None, qid: Any = None) -> Rows:
        x, targets = self.encoder_.transform(self._frame(X)), self._targets(y)
        weights = np.asarray(np.ones(len(x)) if sample_weight is None else sample_weight, float)
        if len(targets) != len(x) or weights.shape != (len(x),):
            raise ValueError(
                f"X, y and sample_weight need one entry a row. Received {len(x)} rows, "
                f"{len(targets)} labels and weights of shape {weights.shape}."
            )
        weights = self._row_weights(targets, weights)
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ValueError("Sample weights must be finite, non-negative and not all zero.")
        used = weights > 0
        return Rows(x, targets, weights / weights[used].mean(), qid)[used]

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
            yield Budget(deadline, lambda share: progress.advance(bar, share))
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


@contextlib.contextmanager
def _seeded(random_state: Any) -> Iterator[np.random.Generator]:
    """Seed Keras, which seeds Python and NumPy too; those two get their states back."""
    seed = int(check_random_state(random_state).randint(2**31))
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        yield np.random.default_rng(seed)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
