"""The regressor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from keras_boostres import objectives
from keras_boostres.tabular.estimator import eval_pair, numeric_targets
from keras_boostres.tabular.pointwise import PointwiseEstimator
from keras_boostres.tabular.target_scale import TargetScale


class BoostResRegressor(RegressorMixin, PointwiseEstimator):
    """A regressor for tables, with one target or several. See `BoostResClassifier`.

    Args:
        objective: "squared_error", "huber", "quantile", "poisson", or an `Objective`. With
            several targets or an objective of your own, "auto" has no imported member.
        eval_metric: What weighs the members: the objective (the default), "rmse" or "mae".
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        objective: str | objectives.Objective = "squared_error",
        model_options: dict[str, Any] | None = None,
        boosted_trees: bool = True,
        init_model: Any = None,
        time_limit: float | None = None,
        max_steps: int | None = None,
        eval_metric: str | None = None,
        categorical_features: Sequence[str | int] | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.objective = objective
        self.model_options = model_options
        self.boosted_trees = boosted_trees
        self.init_model = init_model
        self.time_limit = time_limit
        self.max_steps = max_steps
        self.eval_metric = eval_metric
        self.categorical_features = categorical_features
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Train afresh. `eval_set`, a pair (X, y), replaces the rows that would be held out."""
        return self._fit((X, y, sample_weight), eval_pair(eval_set))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from more rows, in one pass. Before any `fit`, it fits on them."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        return self._update(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """`(rows,)` predictions, or `(rows, targets)` for several targets."""
        predictions = self._predictions(X)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_afresh(self, data: tuple[Any, ...], eval_data: Any) -> None:
        y = self._targets(data[1])
        self.target_scale_ = TargetScale.fit(y, self._objective(y))
        super()._fit_afresh(data, eval_data)

    def _targets(self, y: Any) -> np.ndarray:
        return numeric_targets(y)

    def _objective(self, y: np.ndarray) -> objectives.Objective:
        objective = objectives.get(self.objective, num_outputs=y.shape[1])
        if objective.num_classes or objective.listwise:
            raise ValueError(f"{type(objective).__name__} is not an objective for regression.")
        return objective.in_units_of(self.target_scale_.unit) or objective
