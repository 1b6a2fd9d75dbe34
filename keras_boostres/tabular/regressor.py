"""The regressor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from keras_boostres import objectives
from keras_boostres._checks import check_number
from keras_boostres._typing import PathLike
from keras_boostres.tabular.columns.targets import Targets, TargetScale, as_numbers
from keras_boostres.tabular.estimator import TableEstimator, read_eval_set
from keras_boostres.tabular.fitted.calibration import calibrate, predict_quantiles
from keras_boostres.tabular.fitted.quantiles import DEFAULT_LEVELS, check_levels
from keras_boostres.tabular.fitted.table import Labelled
from keras_boostres.tabular.fitted.updating import update_table
from keras_boostres.tabular.training.fitting import fit_table


class BoostResRegressor(RegressorMixin, TableEstimator):
    """A regressor for tables, with one target or several, and with quantiles from the same fit.

    It takes the tables that `BoostResClassifier` does, and the arguments that are not listed here
    mean the same as there.

    Args:
        objective: "squared_error", "huber", "quantile", "poisson", "tweedie", "gamma", or an
            `Objective`. With several targets or one of your own, "auto" has no imported member.
        exposure: The name or position of a column of X, such as the years insured. Targets and
            predictions are totals, proportional to it.
        monotonic_cst: For columns of numbers, 1 if predictions and quantiles may never fall as the
            column rises, and -1 if they may never rise. As in scikit-learn, it is a dictionary by
            name, or a list with 0 for a free column. It needs "auto".
        eval_metric: What weighs the members: the objective (the default), "rmse" or "mae".

    Example:
        >>> x = np.random.normal(size=(100, 3))
        >>> quick = kb.BoostResRegressor(max_steps=5).fit(x, np.exp(x[:, 0]))
        >>> quick.predict_quantiles(x[:4], [0.1, 0.5, 0.9]).shape
        (4, 3)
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
        monotonic_cst: Mapping[str | int, int] | Sequence[int] | None = None,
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
        self.monotonic_cst = monotonic_cst
        self.time_limit = time_limit
        self.max_steps = max_steps
        self.eval_metric = eval_metric
        self.categorical_features = categorical_features
        self.text_features = text_features
        self.cv = cv
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None, *, groups: Any = None
    ) -> Self:
        """Train afresh.

        Args:
            X: The training table.
            y: A number for each row, or a column of them for each target.
            sample_weight: A weight for each row.
            eval_set: (X, y) or (X, y, sample_weight), in place of the rows that would be held out.
            groups: A value for each row, such as its customer. A group is held out together.
        """
        data, eval_data = Labelled(X, y, sample_weight, groups=groups), read_eval_set(eval_set)
        numbers = as_numbers(y)
        objective = objectives.get(self.objective, num_outputs=numbers.shape[1])
        if objective.num_classes or objective.listwise:
            raise ValueError(f"{type(objective).__name__} is not an objective for regression.")
        scale = TargetScale.fit(numbers, objective)
        objective = objective.in_units_of(np.array(scale.unit)) or objective
        columns = list(map(str, y.columns)) if isinstance(y, pd.DataFrame) else None
        targets = Targets(
            getattr(y, "name", None), count=numbers.shape[1], columns=columns, scale=scale
        )
        self.table_ = fit_table(data, eval_data, targets, objective, self._fit_options())
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from more rows, in one pass. Before any `fit`, it fits on them.

        Args:
            X: A table like the training table.
            y: The rows' targets.
            sample_weight: A weight for each row.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        data = Labelled(X, y, sample_weight)
        self.table_ = update_table(self.table_, data, self._quantile_config())
        return self

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Renew the quantiles and the intervals from the errors on recent rows.

        `predict` does not change; `partial_fit` is for that.

        Args:
            X: At least 20 rows that the model has not learnt, and better 500.
            y: The rows' targets.
            sample_weight: A weight for each row.
        """
        self.table_ = calibrate(
            self._fitted, Labelled(X, y, sample_weight), self._quantile_config()
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return `(rows,)` predictions, or `(rows, targets)` for several targets.

        Args:
            X: A table like the training table.
        """
        predictions = self._fitted.predict(self._fitted.encode(X))
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = DEFAULT_LEVELS) -> np.ndarray:
        """Return the values below which these shares of the targets of such rows fall.

        They come from the errors on held-out rows, so one fit gives any level that those rows
        support. They never cross, and they stay within the bounds that the targets suggest.

        Args:
            X: A table like the training table.
            quantiles: The levels, each between 0 and 1.

        Returns:
            An array of `(rows, levels)`, or of `(rows, targets, levels)` for several targets.
        """
        return predict_quantiles(self._fitted, X, check_levels(quantiles))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the two quantiles that hold this share of the targets between them.

        Args:
            X: A table like the training table.
            coverage: The share. Half of the other targets lie on each side.

        Returns:
            An array of `(rows, 2)`, or of `(rows, targets, 2)` for several targets.
        """
        check_number("coverage", coverage, 0, 1)
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])

    def export(
        self,
        path: PathLike,
        format: str = "saved_model",
        *,
        quantiles: Sequence[float] | None = None,
    ) -> Path | str:
        """Write a model that takes raw columns, and return its folder or file.

        A SavedModel's signature "serving_quantiles" gives quantiles beside the prediction.

        Args:
            path: As in `kb.export`.
            format: "saved_model", or "onnx" if every column holds numbers.
            quantiles: Other levels than 0.1, 0.5 and 0.9. If you give any, every signature and an
                ONNX file have the output "quantiles".
        """
        from keras_boostres.tabular.fitted.export import export_table

        levels = None if quantiles is None else check_levels(quantiles)
        return export_table(self._fitted, path, format, levels)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
