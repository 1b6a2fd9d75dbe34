"""An estimator's Keras model, which blends the layers that its members have trained."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import strategy_scope
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._backend.side_channel import attach, recall
from keras_boostres._typing import Config, Rates, Shape, Tensor
from keras_boostres.graphs.copies import copied
from keras_boostres.layers.batched_ensemble import BatchedEnsemble
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.models import GrowNet
from keras_boostres.models.base import ObjectiveBatch, ObjectiveModel
from keras_boostres.objectives import Objective
from keras_boostres.stages import as_staged
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.task.task import Task

_OWN_VARIABLES = ("blend_weights", "member_temperatures", "temperature", "baseline", "score_scale")


@keras.saving.register_keras_serializable(package="keras_boostres")
class TableModel(ObjectiveModel):
    """A weighted blend of members, on encoded columns.

    A member is any built Keras layer that keeps to these rules:

    - It reads the output of `expansion`. Only a `TreeEnsemble` reads the encoded features.
    - In a classifier, it gives `(rows, classes)` probabilities.
    - Otherwise it gives `(rows, outputs)` scores, in units of `score_scale` about `baseline`.

    There are two exceptions. A batched ensemble gives such scores for classes too, for each of its
    networks, and a GrowNet gives the objective's raw scores.

    Classifiers blend probabilities, with a temperature before and after. Others blend scores,
    which in a ranker are first divided by their spreads, the `member_temperatures`.

    Args:
        objective: The loss, and the link from the blended score to the prediction.
        expansion: Makes the networks' inputs.
        members: The layers that the members have trained.
        record: The rest of the estimator, as JSON. It is empty unless the model is being saved or
            loaded.
        class_offsets: What `calibrate` has chosen to add to the blend's logits, or None.

    Attributes:
        blend_weights: One for each member, and for each network of a batched ensemble.
        arrays: The arrays that the record refers to. They are saved as an asset.
        rows_in_last_update: How many rows the optimizer learnt from last.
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

        def fixed(name: str, shape: Shape, value: float) -> keras.Variable:
            return self.add_weight(
                shape, keras.initializers.Constant(value), trainable=False, name=name
            )

        count = sum(map(count_predictors, members))
        self.blend_weights = fixed("blend_weights", (count,), 1 / count)
        self.member_temperatures = fixed("member_temperatures", (count,), 1)
        self.temperature = fixed("temperature", (), 1)
        self.baseline = fixed("baseline", (objective.num_outputs,), 0)
        self.score_scale = fixed("score_scale", (objective.num_outputs,), 1)

    def build(self, input_shape: Shape) -> None:
        """Do nothing, since the members arrive built."""

    @classmethod
    def for_task(cls, task: Task, members: Sequence[keras.Layer]) -> Self:
        """Return a blend in which these layers have equal weights."""
        model = cls(task.objective, task.expansion, members)
        model.build((None, task.rows.x.shape[1]))
        model.baseline.assign(task.baseline)
        model.score_scale.assign(task.scale)
        return model

    @property
    def trees(self) -> list[TreeEnsemble]:
        """The members that are imported trees."""
        return [layer for layer in self.members if isinstance(layer, TreeEnsemble)]

    def member_scores(self, rows: Tensor, training: bool | None = None) -> Tensor:
        """Return the objective's raw scores, as `(rows, predictors, outputs)`."""
        expanded, parts = self.expansion(rows), []
        for layer in self.members:
            if isinstance(layer, GrowNet):
                parts.append(layer.scores(expanded, training)[:, None])
                continue
            inputs = rows if isinstance(layer, TreeEnsemble) else expanded
            outputs = ops.cast(layer(inputs, training=training), "float32")
            if isinstance(layer, BatchedEnsemble):
                parts.append(self.baseline + self.score_scale * outputs)
            elif self.num_classes:
                parts.append(_safe_log(outputs[:, None]))
            else:
                parts.append(self.baseline + self.score_scale * outputs[:, None])
        return ops.concatenate(parts, axis=1)

    def scores(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Return the blend's raw scores, as `(rows, outputs)`."""
        each = self.member_scores(ops.reshape(inputs, (-1, inputs.shape[-1])), training)
        each = each / self.member_temperatures[:, None]
        weights = self.blend_weights[:, None]
        if not self.num_classes:
            return ops.sum(each * weights, axis=1)
        logits = _safe_log(ops.sum(ops.softmax(each) * weights, axis=1)) / self.temperature
        return logits + ops.array(self.class_offsets, "float32") if self.class_offsets else logits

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

    def recalibrated(self, temperature: float, offsets: np.ndarray) -> Self:
        """Return a model of the same members, whose logits are `logits / temperature + offsets`."""
        offsets = offsets + np.divide(self.class_offsets or 0.0, temperature)
        with strategy_scope(self):
            model = self._with_members(self.expansion, self.members, offsets.tolist())
        model.temperature.assign(self.temperature.numpy() * temperature)
        return model

    def count_stages(self) -> int:
        """Return the stages of the longest network, or else of the trees, which have hundreds."""
        of_trees, of_networks = [0], [0]
        for layer in self.members:
            counts = of_trees if isinstance(layer, TreeEnsemble) else of_networks
            counts.append(as_staged(layer).count_stages())
        return max(of_networks) or max(of_trees) or 1

    def truncated(self, stages: int) -> Self:
        """Return a blend of copies, each of which keeps the same fraction of its stages, if any."""
        members, total = [], self.count_stages()
        for layer in self.members:
            kept = math.ceil(as_staged(layer).count_stages() * stages / total)
            members.append(copied(as_staged(layer).truncated(kept) if kept else layer))
        return self._with_members(copied(self.expansion), members, self.class_offsets)

    def stage_rates(self) -> Rates:
        return [rates for layer in self.members for rates in as_staged(layer).stage_rates()]

    def compile_from_config(self, config: Config) -> None:
        """Choose XLA afresh: it suited the device of the last update, and may not suit this one."""
        super().compile_from_config({**config, "jit_compile": "auto"})

    def forget_record(self) -> None:
        """Drop the record, which an update would outdate, so that `save` writes the model alone."""
        self.record, self.arrays = "", []

    def save_assets(self, dir_path: str) -> None:
        np.savez(Path(dir_path, "arrays.npz"), *self.arrays)

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path is not None:
            with np.load(Path(dir_path, "arrays.npz")) as arrays:
                self.arrays = list(arrays.values())

    def _with_members(
        self,
        expansion: FeatureExpansion,
        members: Sequence[keras.Layer],
        class_offsets: Sequence[float] | None,
    ) -> Self:
        """Return a blend of other layers, with the weights and temperatures of this one."""
        model = type(self)(self.objective, expansion, members, class_offsets=class_offsets)
        model.build(self.get_build_config()["input_shape"])
        for name in _OWN_VARIABLES:
            getattr(model, name).assign(getattr(self, name))
        return model


def count_predictors(layer: keras.Layer) -> int:
    """Return how many blend weights a member's layer takes."""
    return layer.members if isinstance(layer, BatchedEnsemble) else 1


def held_out_scores(task: Task, layer: keras.Layer, rows: Rows) -> np.ndarray:
    """Return one member's `(rows, predictors, outputs)` raw scores, as a blend would read them."""
    if not len(rows):
        return np.empty((0, count_predictors(layer), task.objective.num_outputs))
    return in_chunks(TableModel.for_task(task, [layer]).member_scores, rows.x)


def _safe_log(probabilities: Tensor) -> Tensor:
    return ops.log(probabilities + 1e-12)
