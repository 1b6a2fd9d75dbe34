import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.side_channel import attach, recall
from keras_boostres._conversion.copies import copied
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.models.base import ObjectiveBatch, ObjectiveModel
from keras_boostres.objectives import Objective
from keras_boostres.stages import as_staged
from keras_boostres.tabular.members import member_of
from keras_boostres.tabular.members.member import safe_log
from keras_boostres.tabular.task import Task


@keras.saving.register_keras_serializable(package="keras_boostres")
class TableModel(ObjectiveModel):
    """An estimator's model: a weighted blend of members, on encoded columns.

    Imported trees read the encoded columns, and networks read their expansion. Classifiers blend
    probabilities, with a temperature before and after; other models blend scores.

    Args:
        objective: The loss, and the link from the blended score to the prediction.
        expansion: Makes the networks' inputs.
        members: Layers that a `Member` has trained.
        record: What the estimator needs to be restored, as JSON.
        class_offsets: Added to the blend's logits, once it has been calibrated on later rows.

    Attributes:
        blend_weights: One a member, and one for each network of a bank.
    """

    config_names = ("objective", "expansion", "members", "record", "class_offsets")
    rows_in_last_update = 0

    def __init__(
        self,
        objective: Objective,
        expansion: FeatureExpansion,
        members: Sequence[keras.Layer],
        record: str = "",
        class_offsets: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.objective, self.expansion, self.record = objective, expansion, record
        self.members = list(members)
        self.class_offsets = None if class_offsets is None else tuple(map(float, class_offsets))
        self.arrays: list[np.ndarray] = []
        count = sum(member_of(layer).count_predictors(layer) for layer in members)
        outputs = (objective.num_outputs,)
        (
            self.blend_weights,
            self.member_temperatures,
            self.temperature,
            self.baseline,
            self.score_scale,
        ) = (
            self.add_weight(shape, value, trainable=False, name=name)
            for name, shape, value in [
                ("blend_weights", (count,), keras.initializers.Constant(1 / count)),
                ("member_temperatures", (count,), "ones"),
                ("temperature", (), "ones"),
                ("baseline", outputs, "zeros"),
                ("score_scale", outputs, "ones"),
            ]
        )

    def build(self, input_shape: Shape) -> None:
        """Members arrive built."""

    @classmethod
    def for_task(cls, task: Task, members: list[keras.Layer]) -> Self:
        model = cls(task.objective, task.expansion, members)
        model.build((None, task.rows.x.shape[1]))
        model.baseline.assign(task.baseline)
        model.score_scale.assign(task.scale)
        return model

    def save_assets(self, dir_path: str) -> None:
        np.savez(Path(dir_path, "arrays.npz"), *self.arrays)

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path is not None:
            with np.load(Path(dir_path, "arrays.npz")) as arrays:
                self.arrays = list(arrays.values())

    def recalibrated(self, temperature: float, offsets: np.ndarray) -> Self:
        """Return a model of the same members, whose logits are `logits / temperature + offsets`."""
        offsets = offsets + np.divide(self.class_offsets or 0.0, temperature)
        model = self._with_members(self.expansion, self.members, offsets.tolist())
        model.temperature.assign(self.temperature.numpy() * temperature)
        return model

    @property
    def tree_structure(self) -> list[keras.Variable]:
        """The weights that route rows through imported trees, which a trace holds as constants."""
        trees = [layer for layer in self.members if isinstance(layer, TreeEnsemble)]
        return [weight for layer in trees for weight in layer.non_trainable_weights]

    def compile_from_config(self, config: Config) -> None:
        """Choose XLA afresh: it suited the device of the last update, and may not suit this one."""
        super().compile_from_config({**config, "jit_compile": "auto"})

    def member_scores(self, rows: Tensor, training: bool | None = None) -> Tensor:
        """`(rows, predictors, outputs)`."""
        expanded, parts = self.expansion(rows), []
        for layer in self.members:
            member = member_of(layer)
            inputs = expanded if member.reads_expansion else rows
            parts.append(member.scores(layer, inputs, self, training))
        return ops.concatenate(parts, axis=1)

    def scores(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        each = self.member_scores(ops.reshape(inputs, (-1, inputs.shape[-1])), training)
        weights = self.blend_weights[:, None]
        if not self.num_classes:
            return ops.sum(each * weights, axis=1)
        probabilities = ops.softmax(each / self.member_temperatures[:, None])
        logits = safe_log(ops.sum(probabilities * weights, axis=1)) / self.temperature
        return logits + np.float32(self.class_offsets) if self.class_offsets else logits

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
        batch = ObjectiveBatch(self.objective, (x, y, sample_weight))
        return batch.loss(recall(self, x, y_pred, training))

    def count_stages(self) -> int:
        """Those of the longest network: imported trees have hundreds."""
        networks = [layer for layer in self.members if member_of(layer).reads_expansion]
        return max(as_staged(layer).count_stages() for layer in networks or self.members)

    def truncated(self, stages: int) -> Self:
        """Of copies, so that updating one estimator leaves the other alone."""
        total = self.count_stages()
        members = [
            copied(member.truncated(math.ceil(member.count_stages() * stages / total)))
            for member in map(as_staged, self.members)
        ]
        return self._with_members(copied(self.expansion), members, self.class_offsets)

    def _with_members(
        self,
        expansion: FeatureExpansion,
        members: Sequence[keras.Layer],
        class_offsets: Sequence[float] | None,
    ) -> Self:
        model = type(self)(self.objective, expansion, members, class_offsets=class_offsets)
        model.build(self.get_build_config()["input_shape"])
        for name in (
            "blend_weights",
            "member_temperatures",
            "temperature",
            "baseline",
            "score_scale",
        ):
            getattr(model, name).assign(getattr(self, name))
        return model

    def stage_rates(self) -> Rates:
        return [rates for layer in self.members for rates in as_staged(layer).stage_rates()]
