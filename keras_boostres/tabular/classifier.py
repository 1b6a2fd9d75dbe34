"""The classifier."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from keras_boostres import objectives
from keras_boostres.tabular.estimator import Labelled
from keras_boostres.tabular.pointwise import PointwiseEstimator
from keras_boostres.tabular.rows import Encoded

MAX_CLASSES = 1000


class BoostResClassifier(ClassifierMixin, PointwiseEstimator):
    """A classifier for tables that needs no tuning, keeps learning, and exports for serving.

    X is a NumPy array or a pandas or Polars DataFrame of numbers, NaNs, strings, categories,
    booleans, dates and text, or a sparse matrix. Columns are matched by their labels.

    Args:
        model: "auto" blends ResNet-DTs, a GrowNet and imported trees, weighted on
            validation rows. Or one of "resnet_dt", "resnet_dt_shared", "grownet", "dndf" and
            "adanet_dt".
        model_options: Arguments for a named model's builder in `kb.zoo`, and its
            `learning_rate` and `weight_decay`. A ResNet-DT also takes `emphasis=False`, to treat
            all features alike.
        boosted_trees: Whether "auto" has its imported members: boosted trees, and on a small
            table extra trees.
        init_model: Your own fitted trees, in their place: anything that `kb.from_trees` takes,
            fitted on the same columns. Wrap it in `FrozenEstimator` if this will be cloned.
        time_limit: Seconds that `fit` may take. Results then vary with the machine's speed.
        max_steps: A cap on each member's training steps or trees, for a quick, rough fit.
        eval_metric: What weighs the members: "log_loss" (the default), "brier", "error" or "auc".
        class_weight: "balanced", or a weight for each label. Probabilities and validation scores
            are then those of a table in which each class has that much more weight.
        categorical_features: Names, positions or a boolean mask of the columns to read as
            categories, whatever their dtype.
        text_features: Likewise, the columns whose words count. Most are recognised without it.
        cv: A scikit-learn splitter, a number of folds, or a list of splits. It decides every row
            that is held out: to weigh members, to calibrate, and for target statistics.
        random_state: Seeds every random choice. On a GPU, results repeat exactly only after
            `tf.config.experimental.enable_op_determinism()`.
        verbose: 1 shows a progress bar, 0 shows one on a terminal alone, and -1 none.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.

    Example:
        >>> x = np.random.normal(size=(100, 3))
        >>> labels = np.where(x[:, 0] > 0, "up", "down")
        >>> quick = kb.BoostResClassifier("dndf", max_steps=20).fit(x, labels)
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
        self.time_limit = time_limit
        self.max_steps = max_steps
        self.eval_metric = eval_metric
        self.class_weight = class_weight
        self.categorical_features = categorical_features
        self.text_features = text_features
        self.cv = cv
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from more rows, in one pass. Before any `fit`, it fits on them.

        Args:
            classes: Every label, if the first rows lack some. It cannot change later.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit(Labelled(X, y, sample_weight), None, classes=classes)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"`classes` must stay {self.classes_}. Received: {classes}.")
        return self._update(Labelled(X, y, sample_weight))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `(rows, classes)` probabilities.

        They are calibrated, unless `class_weight` is given: that tilts them to the heavier classes.
        """
        return self._predictions(X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def explain(self, X: Any, *, target_class: Any = None) -> pd.DataFrame:
        """Each column's contribution to each row's probability, as sampled Shapley values.

        Args:
            target_class: A label. Defaults to the last of two, and else to each row's likeliest.

        Returns:
            A DataFrame of "baseline" and every input column. A row sums to that probability.
        """
        rows = self._encoded(X)
        if target_class is None and len(self.classes_) > 2:
            return self._explained(X, rows, self._outputs(rows).argmax(axis=1))
        code = 1 if target_class is None else int(self._targets([target_class])[0, 0])
        return self._explained(X, rows, np.full(len(rows), code))

    def _outputs(self, rows: Encoded) -> np.ndarray:
        probabilities = super()._outputs(rows)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _fit_afresh(self, data: Labelled, eval_data: Any, classes: Any = None) -> None:
        self._set_classes(data.y if classes is None else classes, data.y)
        super()._fit_afresh(data, eval_data)

    def _validation_notes(self, data: Labelled, eval_data: Labelled | None) -> list[str]:
        notes = super()._validation_notes(data, eval_data)
        if np.ptp(self.class_weights_):
            notes.append("The scores are weighted by class_weight, which tilts the probabilities.")
        return notes

    def _set_classes(self, classes: Any, y: Any) -> None:
        found = np.unique(_labels(classes))
        if found.dtype.kind == "f":
            check_classification_targets(found)
        if not 2 <= len(found) <= MAX_CLASSES:
            raise ValueError(
                f"A classifier needs from 2 to {MAX_CLASSES:,} classes. The target has "
                f"{len(found):,} class{'es' * (len(found) != 1)}, starting {found[:3].tolist()}."
            )
        self.classes_ = found
        seen = _labels(y)
        present = np.isin(found, seen)
        self.class_weights_ = np.ones(len(found))
        self.class_weights_[present] = compute_class_weight(
            self.class_weight, classes=found[present], y=seen[np.isin(seen, found)]
        )

    def _targets(self, y: Any) -> np.ndarray:
        labels = _labels(y)
        codes = pd.Index(self.classes_).get_indexer(labels)
        if (codes < 0).any():
            raise ValueError(
                f"The label {labels[codes < 0].tolist()[0]!r} is not among the model's classes, "
                f"{self.classes_[:20].tolist()}."
            )
        return codes[:, None].astype(float)

    def _row_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights * self.class_weights_[y[:, 0].astype(int)]

    def _objective(self, y: np.ndarray) -> objectives.Objective:
        return objectives.Multiclass(len(self.classes_))


def _labels(y: Any) -> np.ndarray:
    labels = column_or_1d(y if y is None else np.asarray(y), warn=True)
    # In a list of strings, NumPy would spell NaN as a label.
    if missing := pd.isna(np.array(y, object) if isinstance(y, list | tuple) else labels).sum():
        raise ValueError(f"The target is missing (NaN) in {missing} rows.")
    return labels
