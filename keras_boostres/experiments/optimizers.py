"""A recipe's optimizer and learning-rate schedule."""

import keras
from keras.optimizers import schedules

from keras_boostres.experiments.convolution_muon import ConvolutionMuon
from keras_boostres.experiments.recipe import Training

# The Keras sample's drops: (fraction of the run, factor on the first rate).
_PAPER_DROPS = [(0.4, 1e-1), (0.6, 1e-2), (0.8, 1e-3), (0.9, 5e-4)]


def make_optimizer(training: Training, steps_per_epoch: int) -> keras.Optimizer:
    steps, rate = training.epochs * steps_per_epoch, training.learning_rate
    schedule: schedules.LearningRateSchedule
    if training.schedule == "paper":
        schedule = schedules.PiecewiseConstantDecay(
            [round(fraction * steps) - 1 for fraction, _ in _PAPER_DROPS],
            [rate, *(rate * factor for _, factor in _PAPER_DROPS)],
        )
    else:
        warmup = int(training.warmup * steps)
        schedule = schedules.CosineDecay(
            0.0, steps - warmup, warmup_target=rate, warmup_steps=warmup
        )
    decay = training.weight_decay or None
    if training.optimizer == "muon":
        return ConvolutionMuon(schedule, momentum=0.9, weight_decay=decay, adam_weight_decay=None)
    if training.optimizer == "adam":
        return keras.optimizers.Adam(schedule, weight_decay=decay)
    return keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True, weight_decay=decay)
