"""The classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from keras_boostres import objectives
from keras_boostres.tabular.columns.targets import Targets
from keras_boostres.tabular.estimator import TableEstimator, read_eval_set
from keras_boostres.tabular.fitted.calibration import calibrate
from keras_boostres.tabular.fitted.explanations import explain
from keras_boostres.tabular.fitted.table import Labelled
from keras_boostres.tabular.fitted.updating import update_table
from keras_boostres.tabular.training.fitting import fit_table


class BoostResClassifier(ClassifierMixin, TableEstimator):
    """A classifier for tables that needs no tuning, keeps learning, and exports for serving.

    X is a NumPy array or a pandas or Polars DataFrame of numbers, NaNs, strings, categories,
    booleans, dates and text, or a sparse matrix. Columns are matched by their labels.

    Args:
        model: "auto" blends ResNet-DTs and imported trees, weighted on validation rows. Or one of
            "resnet_dt", "resnet_dt_shared", "grownet", "dndf" and "adanet_dt".
        model_options: Arguments for a named model's builder in `kb.zoo`, and its
            `learning_rate` and `weight_decay`. A ResNet-DT also takes `emphasis=False`, to give
            all features the same weight.
        boosted_trees: Whether "auto" has its imported members: boosted trees and extra trees.
        init_model: Your own fitted trees, in their place: anything that `kb.from_trees` takes,
            fitted on the same columns. Wrap it in `FrozenEstimator` if this will be cloned.
        monotonic_cst: For columns of numbers or booleans, 1 if the probability of the label
            that sorts last may never fall as the column rises, and -1 if it may never rise.
            As in scikit-learn, it is a dictionary by name, or a list with 0 for a free column. It
            needs "auto" and two classes.
        time_limit: Seconds that `fit` may take. Results then vary with the machine's speed.
        max_steps: A cap on each member's training steps or trees, for a quick, rough fit.
        eval_metric: What weighs the members: "log_loss" (the default), "brier", "error" or "auc".
        class_weight: "balanced", or a weight for each label. Probabilities and validation scores
            are then those of a table in which each class has that much more weight.
        categorical_features: Names, positions or a boolean mask of the columns to read as
            categories, whatever their dtype.
        text_features: Likewise, the columns whose words count. Most are recognised without it.
        cv: A scikit-learn splitter, a number of folds, or a list of splits. It decides every row
            that is held out: to weigh members, to calibrate, and for target encoding.
        random_state: Seeds every random choice. On a GPU, results repeat exactly only after
            `tf.config.experimental.enable_op_determinism()`.
        verbose: 1 shows a progress bar, 0 shows one on a terminal alone, and -1 none.

    Example:
        >>> x = np.random.normal(size=(100, 3))
        >>> labels = np.where(x[:, 0] > 0, "up", "down")
        >>> quick = kb.BoostResClassifier(max_steps=5).fit(x, labels)
        >>> quick.predict([[2.0, 0.0, 0.0]]).tolist()
        ['up']
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        model_options: dict[str, Any] | None = None,
        boosted_trees: bool = True,
        init_model: Any = None,
        monotonic_cst: Mapping[str | int, int] | Sequence[int] | None = None,
        time_limit: float | None = None,
        max_steps: int | None = None,
        eval_metric: str | None = None,
        class_weight: str | dict[Any, float] | None = None,
        categorical_features: Sequence[str | int] | None = None,
        text_features: Sequence[str | int] | None = None,
        cv: Any = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.model_options = model_options
        self.boosted_trees = boosted_trees
        self.init_model = init_model
        self.monotonic_cst = monotonic_cst
        self.time_limit = time_limit
        self.max_steps = max_steps
        self.eval_metric = eval_metric
        self.class_weight = class_weight
        self.categorical_features = categorical_features
        self.text_features = text_features
        self.cv = cv
        self.random_state = random_state
        self.verbose = verbose

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns."""
        return np.asarray(self._fitted.targets.classes)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None, *, groups: Any = None
    ) -> Self:
        """Train afresh.

        Args:
            X: The training table.
            y: A label for each row.
            sample_weight: A weight for each row.
            eval_set: (X, y) or (X, y, sample_weight), in place of the rows that would be held out.
            groups: A value for each row, such as its customer. A group is held out together.
        """
        return self._fit(Labelled(X, y, sample_weight, groups=groups), read_eval_set(eval_set))

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from more rows, in one pass. Before any `fit`, it fits on them.

        Args:
            X: A table like the training table.
            y: A label for each row.
            classes: Every label, if the first rows lack some. It cannot change later.
            sample_weight: A weight for each row.
        """
        data = Labelled(X, y, sample_weight)
        if not self.__sklearn_is_fitted__():
            return self._fit(data, None, classes)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"`classes` must stay {self.classes_}. Received: {classes}.")
        self.table_ = update_table(self.table_, data, self._quantile_config())
        return self

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Adjust the probabilities to recent rows, by a temperature and an offset for each class.

        The members do not change, and with two classes neither does the order of the rows'
        probabilities. It also removes the tilt that `class_weight` gave them.

        Args:
            X: At least 20 rows that the model has not learnt.
            y: A label for each row.
            sample_weight: A weight for each row.
        """
        self.table_ = calibrate(
            self._fitted, Labelled(X, y, sample_weight), self._quantile_config()
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `(rows, classes)` probabilities.

        They are calibrated, unless `class_weight` is given: that tilts them to the heavier classes.

        Args:
            X: A table like the training table.
        """
        return self._fitted.predict(self._fitted.encode(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest label of each row.

        Args:
            X: A table like the training table.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def explain(self, X: Any, *, target_class: Any = None) -> pd.DataFrame:
        """Return each column's contribution to each row's probability, as sampled Shapley values.

        Args:
            X: A table like the training table.
            target_class: A label. Defaults to the last of two, and else to each row's likeliest.

        Returns:
            A DataFrame of "baseline" and every input column. A row sums to that probability.
        """
        if target_class is not None:
            return explain(self._fitted, X, int(self._fitted.targets.encode([target_class])[0, 0]))
        is_binary = len(self.classes_) == 2
        return explain(self._fitted, X, 1 if is_binary else self.predict_proba(X).argmax(axis=1))

    def _fit(self, data: Labelled, eval_data: Labelled | None, classes: Any = None) -> Self:
        targets = Targets.of_classes(data.y, classes, self.class_weight)
        objective = objectives.Multiclass(len(np.asarray(targets.classes)))
        self.table_ = fit_table(data, eval_data, targets, objective, self._fit_options())
        return self
