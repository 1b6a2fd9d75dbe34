"""What the subclassed models share: their config, their head and their objective."""

from typing import Any, ClassVar, Self

import keras
from keras import ops

from keras_boostres._backend.ops import has_strategy, replica_sum
from keras_boostres._checks import check_integer
from keras_boostres._io.archives import for_this_keras
from keras_boostres._outputs import SIGMOID, SOFTMAX, OutputMeaning
from keras_boostres._typing import Config, Tensor
from keras_boostres.objectives import Objective


class ConfiguredModel(keras.Model):
    """A subclassed model whose constructor arguments, layers included, are its config."""

    config_names: ClassVar[tuple[str, ...]]  # the arguments, which are kept as attributes

    def get_config(self) -> Config:
        arguments = {name: getattr(self, name) for name in self.config_names}
        return {**keras.Layer.get_config(self), **keras.saving.serialize_keras_object(arguments)}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        live = {name: value for name, value in config.items() if isinstance(value, keras.Layer)}
        stored = for_this_keras({name: config[name] for name in config.keys() - live.keys()})
        return cls(**keras.saving.deserialize_keras_object(stored, custom_objects), **live)


def output_layout(num_classes: int | None, num_outputs: int) -> tuple[int, str]:
    """Return the units and the activation of a head. `num_classes=None` means regression."""
    check_integer("num_outputs", num_outputs)
    if num_classes is None:
        return num_outputs, "linear"
    if num_classes == 1 or num_outputs != 1:
        raise ValueError(
            "Pass at least 2 classes, or num_classes=None and `num_outputs` for regression. "
            f"Received: num_classes={num_classes}, num_outputs={num_outputs}."
        )
    check_integer("num_classes", num_classes, 2)
    return num_classes, "softmax"


class ObjectiveModel(ConfiguredModel):
    """A model whose loss is its `objective`."""

    objective: Objective

    @property
    def num_classes(self) -> int | None:
        return self.objective.num_classes

    @property
    def output_meaning(self) -> OutputMeaning | None:
        if self.num_classes:
            return SOFTMAX
        return SIGMOID if self.objective.link_name == "sigmoid" else None

    def is_lists(self, inputs: Any) -> bool:
        """Return whether the inputs are `(queries, list, features)`."""
        return len(inputs.shape) == 3

    def predictions(self, inputs: Tensor, score: Tensor) -> Tensor:
        """Return the link of `(rows, outputs)` scores or, for lists, one number for each row."""
        linked = self.objective.link(score)
        if self.is_lists(inputs):
            return ops.reshape(linked[:, -1], ops.shape(inputs)[:2])
        return linked

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Compile as Keras does, with the objective as the loss and a tuned Adam by default."""
        if not (loss is None or (isinstance(loss, str) and loss in self.objective.keras_losses)):
            raise ValueError(
                f"{type(self).__name__}'s loss is its `objective`. Received: loss={loss!r}."
            )
        if self.objective.link_name == "sigmoid":  # Keras would take the labels for one-hot
            for key in kwargs.keys() & {"metrics", "weighted_metrics"}:
                kwargs[key] = keras.tree.map_structure(_per_label, kwargs[key])
        super().compile(optimizer or keras.optimizers.Adam(0.01, beta_2=0.95), **kwargs)

    def compile_from_config(self, config: Config) -> None:
        if has_strategy():  # the saved settings suited a single device
            config = {
                **config,
                "steps_per_execution": 1,
                "run_eagerly": False,
                "jit_compile": "auto",
            }
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)


def _per_label(metric: Any) -> Any:
    """Let "accuracy" mean the share of single labels that are right."""
    return keras.metrics.BinaryAccuracy(metric) if metric in ("accuracy", "acc") else metric


class ObjectiveBatch:
    """An objective applied to one batch of rows, or of padded lists.

    Scores and derivatives are `(rows, outputs)` in either case.

    Attributes:
        labels: The labels in float32, with at least two axes.
        weights: The weight of each entry of `value`: a row, or for a listwise objective a query.
            Padding has weight 0.
    """

    def __init__(self, objective: Objective, data: Any, is_lists: bool | None = None) -> None:
        self.objective = objective
        self.x, self.y, self.sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        labels = ops.cast(self.y, "float32")
        if len(labels.shape) == 1:
            labels = labels[:, None]
        weights = ops.ones_like(labels[:, :1])
        if self.sample_weight is not None:
            weights = ops.reshape(ops.cast(self.sample_weight, "float32"), (-1, 1))

        self._row_weights = weights
        if len(self.x.shape) == 3 if is_lists is None else is_lists:
            real = ops.cast(labels >= 0, "float32")
            self._row_weights = ops.reshape(weights * real, (-1, 1))
            if objective.listwise:
                weights = weights * ops.max(real, axis=1, keepdims=True)
            else:
                labels, weights = ops.reshape(labels * real, (-1, 1)), self._row_weights
        elif objective.listwise:
            raise ValueError(
                f"{type(objective).__name__} takes (queries, list, features): see "
                f"kb.data.query_batches. Received labels of shape {labels.shape}."
            )
        self.labels, self.weights = labels, weights[:, 0]
        self._count = ops.maximum(replica_sum(ops.sum(ops.cast(weights > 0, "float32"))), 1.0)

    def value(self, score: Tensor) -> Tensor:
        """Return the unweighted loss of each row, or of each query."""
        return self.objective.value(self.labels, self._shaped(score))

    def gradient(self, score: Tensor) -> Tensor:
        """Return the derivative of the loss by each score."""
        gradient = self.objective.gradient(self.labels, self._shaped(score))
        return ops.reshape(gradient, (-1, score.shape[-1]))

    def curvature(self, score: Tensor) -> Tensor:
        """Return a positive second derivative of the loss by each score."""
        curvature = self.objective.curvature(self.labels, self._shaped(score))
        return ops.reshape(curvature, (-1, score.shape[-1]))

    def replica_mean(self, terms: Tensor) -> Tensor:
        """Return this replica's part of the whole batch's weighted mean of the rows' terms."""
        return ops.sum(terms * self._row_weights) / self._count

    def loss(self, score: Tensor) -> Tensor:
        """Return this replica's part of the mean loss, with the objective's own gradient."""
        fixed = ops.stop_gradient(score)
        value = ops.sum(self.value(fixed) * self.weights) / self._count
        return value + self.replica_mean(self.gradient(fixed) * (score - fixed))

    def _shaped(self, score: Tensor) -> Tensor:
        return ops.reshape(score, ops.shape(self.labels)) if self.objective.listwise else score
