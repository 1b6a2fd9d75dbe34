"""What the classifier and the regressor share: the choice of members."""

from typing import Any

from sklearn.frozen import FrozenEstimator

from keras_boostres._utils.checks import check_choice
from keras_boostres.tabular.blend.fitting import auto_members, fit_alone, fit_blend
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.blend.weights import selection_loss
from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.members import GrowNetMember, ZooMember
from keras_boostres.tabular.members.own_trees import OwnTreesMember
from keras_boostres.tabular.task import Rows, Task

MODELS = ["auto", "resnet_dt", "resnet_dt_shared", "grownet", "dndf", "adanet_dt"]


class PointwiseEstimator(TableEstimator):
    model: str
    model_options: dict[str, Any] | None
    eval_metric: str | None
    boosted_trees: bool
    init_model: Any

    def _fit_model(self, task: Task, validation: Rows | None, budget: Budget) -> TableModel:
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
        own = []
        if self.init_model is not None:
            # FrozenEstimator is how a fitted model survives `clone`.
            fitted = self.init_model
            fitted = fitted.estimator if isinstance(fitted, FrozenEstimator) else fitted
            own.append(OwnTreesMember(task, fitted, self.encoder_, self._column_names()))
        members = auto_members(task, budget, networks_only=bool(own) or not self.boosted_trees)
        return fit_blend(task, [*members, *own], validation, loss, budget)
