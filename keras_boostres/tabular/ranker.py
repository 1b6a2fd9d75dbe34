"""The ranker."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_boostres import metrics, objectives
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_choice, check_integer
from keras_boostres.data import query_batches
from keras_boostres.tabular.blend.fitting import Fitted
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.estimator import Labelled, TableEstimator, eval_pair, numeric_targets
from keras_boostres.tabular.folds import Split, group_splits
from keras_boostres.tabular.members.ranking import ranking_grownet
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task

_FOLDS = 5


class BoostResRanker(TableEstimator):
    """Ranks the documents of each query with GrowNets. See `BoostResClassifier` for the rest.

    Args:
        model: "grownet", or "auto": the mean of five, each of which holds out other queries.
        objective: "lambdarank", "pairwise", "i_divergence", "squared_error", or an `Objective`.
        eval_at: Growth stops on the NDCG of this many documents, which `score` reports too.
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
        """Train afresh on grades `y`, from 0.

        Give each row's query as `qid`, or the sizes of consecutive queries as `group`. An
        `eval_set`, a pair (X, y), takes `eval_qid` or `eval_group` likewise.
        """
        if held_out := eval_pair(eval_set):
            held_out = held_out._replace(qid=_queries(held_out.y, eval_qid, eval_group))
        return self._fit(Labelled(X, y, sample_weight, _queries(y, qid, group)), held_out)

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, group: Any = None
    ) -> Self:
        """Learn from more whole queries, in one pass. Before any `fit`, it fits on them."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, qid=qid, group=group)
        return self._update(Labelled(X, y, sample_weight, _queries(y, qid, group)))

    def predict(self, X: Any) -> np.ndarray:
        """A score for each row: higher ranks first."""
        return self._predictions(X)[:, 0]

    def score(self, X: Any, y: Any, *, qid: Any = None, group: Any = None) -> float:
        """The mean NDCG over queries, as `kb.metrics.NDCG` defines it."""
        return mean_ndcg(self.predict(X), y, _queries(y, qid, group), self.eval_at)

    def _targets(self, y: Any) -> np.ndarray:
        return numeric_targets(y)

    def _objective(self, y: np.ndarray) -> objectives.Objective:
        objective = objectives.get(self.objective, num_outputs=1)
        if objective.num_classes:
            raise ValueError(f"{type(objective).__name__} is not an objective for ranking.")
        return objective

    def _splits(self, rows: Rows, rng: np.random.Generator) -> list[Split]:
        has_enough = len(np.unique(np.asarray(rows.groups))) > _FOLDS
        return group_splits(rows, rng, _FOLDS)[: self._count_members()] if has_enough else []

    def _count_members(self) -> int:
        check_choice("model", self.model, ["auto", "grownet"])
        return _FOLDS if self.model == "auto" else 1

    def _fit_model(self, task: Task, validation: Rows | None, budget: Budget) -> Fitted:
        check_integer("eval_at", self.eval_at)
        count, layers = self._count_members(), []
        splits: list[Any] = task.splits or [(task.rows, validation)] * count
        for rows, held_out in splits:
            options, part = self.model_options or {}, budget.part(1, 1 / count)
            layers.append(ranking_grownet(task, rows, held_out, options, self.eval_at, part))
            if budget.seconds_left < 8:  # too little to compile another
                break
        model = TableModel.for_task(task, layers)
        if not task.splits:
            return Fitted(model, validation, validation and in_chunks(model, validation.x))
        parts = [held_out for _, held_out in splits[: len(layers)]]
        scores = [in_chunks(model.member_scores, part.x)[:, i] for i, part in enumerate(parts)]
        return Fitted(model, Rows.joined(parts), np.concatenate(scores))

    def _learn_from_validation(
        self, rows: Rows, predictions: np.ndarray, rng: np.random.Generator
    ) -> None:
        # Ties would keep the table's order, which may be that of the grades.
        orders = {"model": predictions[:, 0], "constant": rng.random(len(rows))}
        self.validation_scores_ = {
            name: {
                "rows": len(rows),
                f"ndcg@{self.eval_at}": mean_ndcg(scores, rows.y[:, 0], rows.queries, self.eval_at),
            }
            for name, scores in orders.items()
        }


def mean_ndcg(scores: np.ndarray, grades: Any, queries: Any, at: int) -> float:
    ndcg = metrics.NDCG(at)
    for lists, labels, weights in query_batches(
        scores[:, None], grades, queries
    ).as_numpy_iterator():
        ndcg.update_state(labels, lists[..., 0], weights)
    return float(ndcg.result())


def _queries(y: Any, qid: Any, group: Any) -> np.ndarray:
    if (qid is None) == (group is None):
        raise ValueError("Ranking needs either each row's `qid` or the sizes of each `group`.")
    queries = np.ravel(qid) if group is None else np.repeat(range(np.size(group)), np.ravel(group))
    if len(queries) != len(y):
        raise ValueError(f"The queries cover {len(queries)} rows, and there are {len(y)}.")
    return queries
