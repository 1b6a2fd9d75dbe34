"""The regressor."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from keras_boostres import objectives
from keras_boostres._backend.prediction import in_compiled_chunks
from keras_boostres.tabular import repeats
from keras_boostres.tabular.estimator import Labelled, numeric_targets
from keras_boostres.tabular.intervals import Intervals
from keras_boostres.tabular.pointwise import PointwiseEstimator
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.target_scale import TargetScale


class BoostResRegressor(RegressorMixin, PointwiseEstimator):
    """A regressor for tables, with one target or several. See `BoostResClassifier`.

    Args:
        objective: "squared_error", "huber", "quantile", "poisson", "tweedie", "gamma", or an
            `Objective`. With several targets or one of your own, "auto" has no imported member.
        exposure: The name or position of a column of X, such as the years insured. Targets and
            predictions are totals, proportional to it.
        eval_metric: What weighs the members: the objective (the default), "rmse" or "mae".
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        objective: str | objectives.Objective = "squared_error",
        exposure: str | int | None = None,
        model_options: dict[str, Any] | None = None,
        boosted_trees: bool = True,
        init_model: Any = None,
        time_limit: float | None = None,
        max_steps: int | None = None,
        eval_metric: str | None = None,
        categorical_features: Sequence[str | int] | None = None,
        text_features: Sequence[str | int] | None = None,
        cv: Any = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.objective = objective
        self.exposure = exposure
        self.model_options = model_options
        self.boosted_trees = boosted_trees
        self.init_model = init_model
        self.time_limit = time_limit
        self.max_steps = max_steps
        self.eval_metric = eval_metric
        self.categorical_features = categorical_features
        self.text_features = text_features
        self.cv = cv
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from more rows, in one pass. Before any `fit`, it fits on them."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        return self._update(Labelled(X, y, sample_weight))

    def predict(self, X: Any) -> np.ndarray:
        """`(rows,)` predictions, or `(rows, targets)` for several targets."""
        predictions = self._predictions(X)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """`(rows, 2)` bounds that hold this fraction of targets like those that `fit` held out.

        They are conformal, and wider where the model's errors were larger. After `partial_fit`
        they follow its rows. No bound is below 0 unless some target was.
        """
        rows = self._with_statistics(self._encoded(X))
        if self.intervals_ is None:
            raise ValueError(
                "Intervals need a whole model of one target, whose `fit` held out rows and saved "
                "their errors. Fit it again, on 20 rows or more."
            )
        rates, scale = in_compiled_chunks(self.model_, rows.x).astype(float), self.target_scale_
        distances = self.intervals_.around(rows.x, rows.exposure, rates, coverage)
        bounds = scale.from_model(rates) * rows.exposure[:, None] + distances * scale.unit
        is_signed = self.model_.objective.link_name != "exponential"
        return bounds if is_signed and self.intervals_.can_be_negative else bounds.clip(0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_afresh(self, data: Labelled, eval_data: Any) -> None:
        y = self._targets(data.y)
        self.target_scale_ = TargetScale.fit(y, self._objective(y))
        super()._fit_afresh(data, eval_data)
        if self.intervals_:
            given = [y] if eval_data is None else [y, self._targets(eval_data.y)]
            has_negative = bool(np.concatenate(given).min() < 0)
            self.intervals_ = dataclasses.replace(self.intervals_, can_be_negative=has_negative)

    def _learn_from_update(self, rows: Rows) -> None:
        """Let the intervals follow the errors that the model makes before it learns the rows."""
        if (intervals := self.intervals_) is None:
            return super()._learn_from_update(rows)
        distinct = repeats.merge_copies(self.encoder_, rows, are_unique=bool(self.seen_rows_))
        were_seen, unlearnt = self._were_seen(distinct), self._with_statistics(distinct)
        before = in_compiled_chunks(self.model_, unlearnt.x).astype(float)
        super()._learn_from_update(rows)
        after = in_compiled_chunks(self.model_, self._features(distinct))

        # The errors of seen rows are too small, unless their targets have changed.
        if were_seen.any() and not intervals.are_too_narrow_for(
            unlearnt[were_seen], before[were_seen]
        ):
            unlearnt, before, after = unlearnt[~were_seen], before[~were_seen], after[~were_seen]
        if len(unlearnt):
            intervals = intervals.updated(unlearnt, before, np.mean(after - before), self.max_steps)
        if self.target_scale_.from_model(rows.y).min() < 0:
            intervals = dataclasses.replace(intervals, can_be_negative=True)
        self.intervals_ = intervals

    def _learn_from_validation(
        self, rows: Rows, predictions: np.ndarray, rng: np.random.Generator
    ) -> None:
        super()._learn_from_validation(rows, predictions, rng)
        if rows.y.shape[1] == 1:
            self.intervals_ = Intervals.fit(rows, predictions, self.max_steps, rng)

    def _targets(self, y: Any) -> np.ndarray:
        return numeric_targets(y)

    def _objective(self, y: np.ndarray) -> objectives.Objective:
        objective = objectives.get(self.objective, num_outputs=y.shape[1])
        if objective.num_classes or objective.listwise:
            raise ValueError(f"{type(objective).__name__} is not an objective for regression.")
        return objective.in_units_of(np.array(self.target_scale_.unit)) or objective
