from typing import Any

import keras
from keras import ops

from keras_boostres._backend.ops import has_strategy
from keras_boostres._typing import Config, Tensor
from keras_boostres.models.configured_model import ConfiguredModel
from keras_boostres.objectives import Objective


class ObjectiveModel(ConfiguredModel):
    """A model whose loss is its `objective`."""

    objective: Objective

    @property
    def num_classes(self) -> int | None:
        return self.objective.num_classes

    def is_lists(self, inputs: Any) -> bool:
        """Whether the inputs are `(queries, list, features)`."""
        return len(inputs.shape) == 3

    def predictions(self, inputs: Tensor, score: Tensor) -> Tensor:
        """The link of `(rows, outputs)` scores; for lists of rows, one number a row."""
        linked = self.objective.link(score)
        if self.is_lists(inputs):
            return ops.reshape(linked[:, -1], ops.shape(inputs)[:2])
        return linked

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """As `keras.Model.compile`, with a tuned Adam by default and the objective as the loss."""
        if not (loss is None or (isinstance(loss, str) and loss in self.objective.keras_losses)):
            raise ValueError(
                f"{type(self).__name__}'s loss is its `objective`. Received: loss={loss!r}."
            )
        if self.objective.link_name == "sigmoid":  # Keras would take the labels for one-hot
            for key in kwargs.keys() & {"metrics", "weighted_metrics"}:
                kwargs[key] = keras.tree.map_structure(_per_label, kwargs[key])
        super().compile(optimizer or keras.optimizers.Adam(0.01, beta_2=0.95), **kwargs)

    def compile_from_config(self, config: Config) -> None:
        if has_strategy():  # these suited the one device that it was saved on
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
    return keras.metrics.BinaryAccuracy(metric) if metric in ("accuracy", "acc") else metric
