"""The ranker."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_boostres import objectives
from keras_boostres._checks import check_integer
from keras_boostres.tabular.columns.targets import Targets, as_numbers
from keras_boostres.tabular.estimator import TableEstimator, read_eval_set
from keras_boostres.tabular.fitted.scores import mean_ndcg
from keras_boostres.tabular.fitted.table import Labelled
from keras_boostres.tabular.fitted.updating import update_table
from keras_boostres.tabular.training.fitting import fit_table


class BoostResRanker(TableEstimator):
    """Ranks the documents of each query, with a blend or a GrowNet (Badirli and others, 2020).

    It takes the tables that `BoostResClassifier` does, and the arguments that are not listed here
    mean the same as there.

    Args:
        model: "auto" blends a GrowNet with the members of `BoostResRegressor`, which learn the
            grades one by one. "grownet" is that GrowNet alone.
        objective: "lambdarank", "pairwise", "i_divergence", "squared_error", or an `Objective`.
        model_options: The GrowNet's, with either `model`.
        eval_at: The NDCG of this many documents, on held-out queries, weighs the members and stops
            the GrowNet. `score` reports it too.

    Example:
        ```py
        ranker = kb.BoostResRanker().fit(documents, grades, qid=queries)
        best_first = np.argsort(-ranker.predict(candidates))
        ```
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        objective: str | objectives.Objective = "lambdarank",
        model_options: dict[str, Any] | None = None,
        eval_at: int = 10,
        time_limit: float | None = None,
        max_steps: int | None = None,
        categorical_features: Sequence[str | int] | None = None,
        text_features: Sequence[str | int] | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.objective = objective
        self.model_options = model_options
        self.eval_at = eval_at
        self.time_limit = time_limit
        self.max_steps = max_steps
        self.categorical_features = categorical_features
        self.text_features = text_features
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        *,
        qid: Any = None,
        group: Any = None,
        eval_qid: Any = None,
        eval_group: Any = None,
    ) -> Self:
        """Train afresh.

        Args:
            X: A row for each document of each query.
            y: Each row's grade of relevance, from 0.
            sample_weight: A weight for each row.
            eval_set: (X, y), in place of the queries that would be held out.
            qid: Each row's query. Give this or `group`.
            group: The sizes of consecutive queries.
            eval_qid: As `qid`, for the `eval_set`.
            eval_group: As `group`, for the `eval_set`.
        """
        check_integer("eval_at", self.eval_at)
        objective = objectives.get(self.objective, num_outputs=1)
        if objective.num_classes:
            raise ValueError(f"{type(objective).__name__} is not an objective for ranking.")
        data = Labelled(X, y, sample_weight, _queries(y, qid, group))
        if eval_data := read_eval_set(eval_set):
            eval_data = eval_data._replace(qid=_queries(eval_data.y, eval_qid, eval_group))
        targets = Targets(getattr(y, "name", None), count=1)
        self.table_ = fit_table(data, eval_data, targets, objective, self._fit_options())
        return self

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, group: Any = None
    ) -> Self:
        """Learn from more whole queries, in one pass. Before any `fit`, it fits on them.

        Args:
            X: A table like the training table.
            y: Each row's grade.
            sample_weight: A weight for each row.
            qid: Each row's query. Give this or `group`.
            group: The sizes of consecutive queries.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, qid=qid, group=group)
        data = Labelled(X, y, sample_weight, _queries(y, qid, group))
        self.table_ = update_table(self.table_, data, self._quantile_config())
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return a score for each row. A higher one ranks first.

        Args:
            X: A table like the training table.
        """
        return self._fitted.predict(self._fitted.encode(X))[:, 0]

    def score(self, X: Any, y: Any, *, qid: Any = None, group: Any = None) -> float:
        """Return the mean NDCG over queries, as `kb.metrics.NDCG` defines it.

        Args:
            X: A table like the training table.
            y: Each row's grade.
            qid: Each row's query. Give this or `group`.
            group: The sizes of consecutive queries.
        """
        return mean_ndcg(self.predict(X), y, _queries(y, qid, group), self.eval_at)


def _queries(y: Any, qid: Any, group: Any) -> np.ndarray:
    """Return each row's query, from its `qid` or from the sizes of the consecutive groups."""
    if (qid is None) == (group is None):
        raise ValueError("Ranking needs either each row's `qid` or the sizes of each `group`.")
    queries = np.ravel(qid) if group is None else np.repeat(range(np.size(group)), np.ravel(group))
    if len(queries) != len(y):
        raise ValueError(f"The queries cover {len(queries)} rows, and there are {len(y)}.")
    if (least := as_numbers(y).min()) < 0:
        raise ValueError(f"Ranking needs grades of 0 or more. Received grades from {least:g}.")
    return queries
