"""The mean of a model's weights at the ends of its last epochs."""

import keras
import numpy as np


class WeightAverage:
    """It is kept in `arrays`, which a checkpoint saves and restores in place."""

    def __init__(self, model: keras.Model, first_epoch: int, epochs: int) -> None:
        self.first_epoch, self.last_epoch = first_epoch, epochs - 1
        floats = [weight for weight in model.weights if "float" in weight.dtype]
        self.weights = floats if first_epoch < epochs else []
        self.arrays = [np.zeros(weight.shape) for weight in self.weights]

    def end_epoch(self, epoch: int) -> None:
        """After the last epoch, the model takes the mean."""
        if epoch < self.first_epoch:
            return
        for mean, weight in zip(self.arrays, self.weights, strict=True):
            mean += (weight.numpy() - mean) / (epoch - self.first_epoch + 1)
            if epoch == self.last_epoch:
                weight.assign(mean)
