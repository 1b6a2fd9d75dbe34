"""Growth by training a part of the model with stock Keras."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._checks import check_integer
from keras_boostres.data.passes import Passes
from keras_boostres.models.growing_model import GrowingModel, Logs
from keras_boostres.models.padding_aware import PaddingAware


class StagewiseModel(PaddingAware, GrowingModel):
    """A growing model that trains on its compiled loss, with a fresh optimizer each round."""

    def __init__(self, passes_per_round: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_integer("passes_per_round", passes_per_round)
        self.passes_per_round = passes_per_round

    def train_part(
        self,
        part: keras.Model,
        frozen: Sequence[keras.Layer],
        passes: Passes,
        callback: keras.callbacks.Callback,
    ) -> Logs:
        """Train `part`, which shares this model's layers, and return this model's scores after."""
        thaw = [layer for layer in frozen if layer.trainable]
        for layer in thaw:
            layer.trainable = False
        try:
            part.compile(self.fresh_optimizer(), self.loss, jit_compile=self.jit_compile)
            part.optimizer.build(part.trainable_variables)  # or TensorFlow traces the step twice
            first = int(self.rounds.numpy()) * self.passes_per_round
            for number in range(first, first + self.passes_per_round):
                self.train_pass(part, passes.batches(number), callback)
        finally:
            for layer in thaw:
                layer.trainable = True
        return self.scores_on(passes)

    def scores_on(self, passes: Passes) -> Logs:
        return self.evaluate(passes.batches(), verbose=0, return_dict=True)
