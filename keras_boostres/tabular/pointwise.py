"""What the classifier and the regressor share: `fit`, and the choice of members."""

import functools
from typing import Any, Self

import numpy as np

from keras_boostres._checks import check_choice
from keras_boostres.data.frames import Table
from keras_boostres.tabular.blend.fitting import Fitted, fit_alone, fit_blend
from keras_boostres.tabular.blend.weights import selection_loss
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.estimator import FitModel, Labelled, TableEstimator, eval_pair
from keras_boostres.tabular.folds import Split, validation_splits
from keras_boostres.tabular.members import GrowNetMember, ZooMember
from keras_boostres.tabular.members.own_trees import OwnTreesMember
from keras_boostres.tabular.members.reencoding import OwnTrees
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.task import Task

MODELS = ["auto", "resnet_dt", "resnet_dt_shared", "grownet", "dndf", "adanet_dt"]


class PointwiseEstimator(TableEstimator):
    model: str
    model_options: dict[str, Any] | None
    eval_metric: str | None
    boosted_trees: bool
    init_model: Any

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None, *, groups: Any = None
    ) -> Self:
        """Train afresh.

        Args:
            eval_set: (X, y) or (X, y, sample_weight), in place of the rows that would be held out.
            groups: A value for each row, such as its customer. A group is held out together.
        """
        return self._fit(Labelled(X, y, sample_weight, groups=groups), eval_pair(eval_set))

    def _fit_columns(self, table: Table, levels: Any = None) -> FitModel:
        if self.init_model is None:
            return super()._fit_columns(table)
        if self.exposure is not None:
            raise ValueError("`init_model` cannot be combined with `exposure`.")
        own = OwnTrees(self.init_model, table.frame, table.has_names)
        super()._fit_columns(table, own.levels)
        return functools.partial(self._fit_model, own=own)

    def _validation_notes(self, data: Labelled, eval_data: Labelled | None) -> list[str]:
        notes = super()._validation_notes(data, eval_data)
        if self.init_model is not None and eval_data is None:
            notes.append("The scores leave out init_model, which only an eval_set can judge.")
        return notes

    def _most_ramps(self) -> int:
        """In a blend, trees make the fine cuts."""
        return super()._most_ramps() // (2 if self.model == "auto" else 1)

    def _splits(self, rows: Rows, rng: np.random.Generator) -> list[Split]:
        by_class = hasattr(self, "classes_")
        if self.model == "auto":
            return validation_splits(rows, by_class, rng)
        return validation_splits(rows, by_class, rng, folds=7)[:1]

    def _fit_model(
        self, task: Task, validation: Rows | None, budget: Budget, own: OwnTrees | None = None
    ) -> Fitted:
        check_choice("model", self.model, MODELS)
        loss = selection_loss(self.eval_metric, task.objective)
        if self.model == "auto" and self.model_options:
            raise ValueError(f"`model_options` needs a named `model`, one of {MODELS[1:]}.")
        if self.model != "auto":
            if self.init_model is not None:
                raise ValueError(f"`init_model` needs model='auto'. Received: {self.model!r}.")
            options = self.model_options or {}
            if self.model == "grownet":
                return fit_alone(GrowNetMember(task, options), validation, budget)
            return fit_alone(ZooMember(task, self.model, options), validation, budget)
        member = OwnTreesMember(task, own, self.encoder_, self.target_scale_) if own else None
        if member and hasattr(self, "classes_"):
            member.check_classes(self.classes_)
        has_trees = self.boosted_trees and not own
        return fit_blend(task, validation, loss, budget, has_trees=has_trees, own=member)
