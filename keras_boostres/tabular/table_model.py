from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_boostres._side_channel import attach, attached_to
from keras_boostres._typing import Shape, Tensor
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.models import GrowNet
from keras_boostres.models.objective_model import ObjectiveModel
from keras_boostres.models.scored_batch import ScoredBatch
from keras_boostres.objectives import Objective
from keras_boostres.tabular.bank import ResNetDTBank
from keras_boostres.tabular.expansion import FeatureExpansion


@keras.saving.register_keras_serializable(package="keras_boostres")
class TableModel(ObjectiveModel):
    """An estimator's model: a weighted blend of members, on encoded columns.

    Imported trees read the encoded columns, and networks read their expansion. Classifiers blend
    probabilities, with a temperature before and after; other models blend scores.

    Args:
        objective: The loss, and the link from the blended score to the prediction.
        expansion: Makes the networks' inputs.
        members: Imported trees, a `ResNetDTBank`, GrowNets or zoo models.
        record: What the estimator needs to be restored, as JSON.

    Attributes:
        shares: The blend's weights: one a member, and one for each network of a bank.
    """

    config_names = ("objective", "expansion", "members", "record")

    def __init__(
        self,
        objective: Objective,
        expansion: FeatureExpansion,
        members: Sequence[keras.Layer],
        record: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.objective, self.expansion, self.record = objective, expansion, record
        self.members = list(members)
        count = sum(m.members if isinstance(m, ResNetDTBank) else 1 for m in members)
        outputs = (objective.num_outputs,)
        self.shares, self.member_temperatures, self.temperature, self.baseline, self.score_scale = (
            self.add_weight(shape, value, trainable=False, name=name)
            for name, shape, value in [
                ("shares", (count,), keras.initializers.Constant(1 / count)),
                ("member_temperatures", (count,), "ones"),
                ("temperature", (), "ones"),
                ("baseline", outputs, "zeros"),
                ("score_scale", outputs, "ones"),
            ]
        )

    def build(self, input_shape: Shape) -> None:
        """Members arrive built."""

    def member_scores(self, rows: Tensor, training: bool | None = None) -> Tensor:
        """`(rows, shares, outputs)`."""
        expanded, parts = self.expansion(rows), []
        for member in self.members:
            if isinstance(member, ResNetDTBank):
                outputs = ops.cast(member(expanded, training=training), "float32")
                parts.append(self.baseline + self.score_scale * outputs)
            else:
                parts.append(self._score_of(member, rows, expanded, training)[:, None])
        return ops.concatenate(parts, axis=1)

    def scores(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        each = self.member_scores(ops.reshape(inputs, (-1, inputs.shape[-1])), training)
        if not self.num_classes:
            return ops.sum(each * self.shares[:, None], axis=1)
        probabilities = ops.softmax(each / self.member_temperatures[:, None])
        return _log(ops.sum(probabilities * self.shares[:, None], axis=1)) / self.temperature

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        score = self.scores(inputs, training)
        return attach(self.predictions(inputs, score), score)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        score = attached_to(y_pred)
        batch = ScoredBatch(self.objective, (x, y, sample_weight))
        return batch.loss(self.scores(x) if score is None else score)

    def _score_of(
        self, member: keras.Layer, rows: Tensor, expanded: Tensor, training: bool | None
    ) -> Tensor:
        if isinstance(member, GrowNet):
            return member.scores(expanded, training)
        is_imported = isinstance(member, TreeEnsemble)
        output = member(rows) if is_imported else member(expanded, training=training)
        if self.num_classes:
            return _log(output)
        return self.baseline + self.score_scale * output


def _log(probabilities: Tensor) -> Tensor:
    return ops.log(probabilities + 1e-12)
