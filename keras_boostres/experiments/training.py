"""Trains a recipe's model one epoch at a time, with a checkpoint after each."""

import functools
import json
import math
import sys
import time
from typing import Any

import keras
import numpy as np
from keras.optimizers import schedules
from sklearn.linear_model import LogisticRegression

from keras_boostres import distribute
from keras_boostres._backend.ops import has_strategy
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._io import paths
from keras_boostres._io.files import local_copy, staged
from keras_boostres._typing import PathLike
from keras_boostres.data import Images
from keras_boostres.experiments.recipe import Data, Recipe, Training
from keras_boostres.models import StackedMuon
from keras_boostres.models.divergence import DivergenceGuard

History = list[dict[str, float]]

_HELD_OUT_BATCH_SIZE = 64
_MIN_PROBE_IMAGES, _PROBE_IMAGES_PER_CLASS = 320, 20
_PROBE_INVERSE_PENALTY = 0.02  # scikit-learn's C, for features of unit variance
# When the Keras CIFAR sample lowers its rate, as (fraction of the run, factor on the first rate).
_PAPER_DROPS = [(0.4, 1e-1), (0.6, 1e-2), (0.8, 1e-3), (0.9, 5e-4)]


def train_epochs(
    model: keras.Model,
    recipe: Recipe,
    splits: dict[str, Images],
    checkpoint: "Checkpoint",
    seed: int,
    verbose: int,
) -> History:
    """Train for the epochs that `checkpoint` does not yet hold, and return every epoch's logs."""
    data, training = recipe.data, recipe.training
    validation = None
    if "validation" in splits:
        validation = held_out_batches(splits["validation"], one_hot=recipe.is_one_hot)
    average = WeightAverage(model, training.epochs - training.average_epochs, training.epochs)
    checkpoint.arrays = average.arrays
    history = checkpoint.restore()
    if training.linear_probe and not history:
        _fit_linear_probe(model, splits["train"], recipe, seed)
    guard = DivergenceGuard(f"Lower `learning_rate` from {training.learning_rate}.")
    progress = [_Progress(training.epochs, verbose)] if verbose else []
    # One `fit` an epoch, so that a resumed run draws the batches of an unbroken one.
    for epoch in range(len(history), training.epochs):
        batches = splits["train"].batches(
            training.batch_size,
            shuffle=True,
            random_crop=data.random_crop,
            crop_size=data.crop_size,
            shift=data.shift,
            flip=data.flip,
            cutout=data.cutout,
            mixup=data.mixup,
            one_hot=recipe.is_one_hot,
            seed=seed,
            epoch=epoch,
            pad=has_strategy(),
            drop_remainder=training.drop_remainder,
        )
        start = time.perf_counter()
        logs = model.fit(
            batches,
            validation_data=validation,
            initial_epoch=epoch,
            epochs=epoch + 1,
            callbacks=[guard, *progress],
            shuffle=False,
            verbose=0,
        )
        record = {name: values[0] for name, values in logs.history.items()}
        history.append(record | {"seconds": time.perf_counter() - start})
        average.end_epoch(epoch)
        if distribute.is_chief():
            checkpoint.save(history)
    return history


def held_out_batches(images: Images, *, one_hot: bool = False) -> Any:
    """Return batches to evaluate on, which have no augmentation."""
    return images.batches(_HELD_OUT_BATCH_SIZE, one_hot=one_hot, pad=has_strategy())


def compile_for_recipe(model: keras.Model, recipe: Recipe, images: int) -> None:
    """Compile the model for a training set of so many images, and build its optimizer."""
    training = recipe.training
    optimizer = make_optimizer(training, training.steps_per_epoch(images))
    loss: Any = "sparse_categorical_crossentropy"
    if recipe.is_one_hot:
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=training.label_smoothing)
    model.compile(optimizer, loss, weighted_metrics=["accuracy"])
    model.optimizer.build(model.trainable_variables)


def make_optimizer(training: Training, steps_per_epoch: int) -> keras.Optimizer:
    """Return the recipe's optimizer, with a learning-rate schedule for the whole run."""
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
        return StackedMuon(
            schedule, convolutions=True, momentum=0.9, weight_decay=decay, adam_weight_decay=None
        )
    if training.optimizer == "adam":
        return keras.optimizers.Adam(schedule, weight_decay=decay)
    return keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True, weight_decay=decay)


def _fit_linear_probe(model: keras.Model, train: Images, recipe: Recipe, seed: int) -> None:
    """Fit the head of a zoo ResNet to a sample of the images, before any gradient step.

    The gradients of a random head would undo the features that it has yet to learn to read.
    """
    data, batch_size, classes = recipe.data, recipe.training.batch_size, len(train.class_names)
    batches = train.batches(
        batch_size,
        shuffle=True,
        random_crop=data.random_crop,
        crop_size=data.crop_size,
        seed=seed,
        epoch=-1,
        drop_remainder=recipe.training.drop_remainder,
    ).take(math.ceil(max(_MIN_PROBE_IMAGES, _PROBE_IMAGES_PER_CLASS * classes) / batch_size))
    # As in training, batch normalisation uses these images' statistics, and not ImageNet's.
    pooled: Any = keras.Model(model.input, model.get_layer("pool").output)
    body = functools.partial(pooled, training=True)
    pairs = [(in_chunks(body, pixels), labels) for pixels, labels in batches.as_numpy_iterator()]
    features, labels = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    if len(set(labels)) < 2:
        return
    features = features.astype("float64")
    regression = LogisticRegression(C=_PROBE_INVERSE_PENALTY / features.var(), max_iter=1000)
    regression.fit(features, labels)

    # For two classes, scikit-learn gives only the second one's logit.
    fitted = regression.classes_[-len(regression.coef_) :]
    kernel, bias = np.zeros((features.shape[1], classes)), np.zeros(classes)
    kernel[:, fitted], bias[fitted] = regression.coef_.T, regression.intercept_
    model.get_layer("head").set_weights([kernel, bias])


class WeightAverage:
    """The running mean of a model's weights at the ends of its last epochs.

    Attributes:
        arrays: The means, which a checkpoint saves and restores in place.
    """

    def __init__(self, model: keras.Model, first_epoch: int, epochs: int) -> None:
        self.first_epoch, self.last_epoch = first_epoch, epochs - 1
        floats = [weight for weight in model.weights if "float" in weight.dtype]
        self.weights = floats if first_epoch < epochs else []
        self.arrays = [np.zeros(weight.shape) for weight in self.weights]

    def end_epoch(self, epoch: int) -> None:
        """Add the current weights to the mean. After the last epoch, the model takes the mean."""
        if epoch < self.first_epoch:
            return
        for mean, weight in zip(self.arrays, self.weights, strict=True):
            mean += (weight.numpy() - mean) / (epoch - self.first_epoch + 1)
            if epoch == self.last_epoch:
                weight.assign(mean)


class Checkpoint:
    """A run's state in one file, which only a run of the same settings and data may restore."""

    def __init__(
        self, path: PathLike, model: keras.Model, settings: dict[str, Any], data_digest: str
    ) -> None:
        self.path, self.settings, self.data_digest = path, settings, data_digest
        self.arrays: list[np.ndarray] = []  # further state, restored in place
        self.variables = [*model.variables, *model.optimizer.variables]

    def save(self, history: History) -> None:
        record = json.dumps(
            {"settings": self.settings, "data": self.data_digest, "history": history}
        )
        with staged(self.path) as scratch:
            np.savez(scratch, *(v.numpy() for v in self.variables), *self.arrays, record=record)

    def restore(self) -> History:
        """Load the state, if there is one, and return the logs of the epochs behind it."""
        if not paths.exists(self.path):
            return []
        with local_copy(self.path) as file, np.load(file) as stored:
            record = json.loads(str(stored["record"]))
            is_same_recipe = _comparable(record["settings"]) == _comparable(self.settings)
            if not (is_same_recipe and record.get("data") == self.data_digest):
                other_data = "on other images, labels or class names"
                difference = other_data if is_same_recipe else "with other settings"
                raise ValueError(
                    f"{paths.parent(self.path)} holds a run {difference}. "
                    "Choose another output folder, or delete that one."
                )
            for index, variable in enumerate(self.variables):
                variable.assign(stored[f"arr_{index}"])
            for index, array in enumerate(self.arrays, len(self.variables)):
                array[...] = stored[f"arr_{index}"]
        return record["history"]


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings with any missing defaults, and without the data's location."""
    recipe = settings["recipe"]
    data = Data(**recipe["data"] | {"source": "", "data_dir": None})
    tables = {"data": vars(data), "training": vars(Training(**recipe["training"]))}
    return settings | {"recipe": recipe | tables}


class _Progress(keras.callbacks.ProgbarLogger):
    """A progress bar that counts the whole run's epochs, although each has its own `fit`."""

    def __init__(self, epochs: int, verbose: int) -> None:
        super().__init__()
        # A file or a pipe gets a line an epoch, since it would keep every drawing of a bar.
        self.run_params = {"epochs": epochs, "verbose": verbose if sys.stdout.isatty() else 2}

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params | self.run_params)
