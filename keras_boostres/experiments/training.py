"""A recipe's optimizer and learning-rate schedule."""

import functools
import json
import math
from typing import Any

import keras
import numpy as np
from keras.optimizers import schedules
from sklearn.linear_model import LogisticRegression

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._io import paths
from keras_boostres._io.files import local_copy, staged
from keras_boostres._typing import PathLike
from keras_boostres.data import Images
from keras_boostres.experiments.recipe import Data, Recipe, Training
from keras_boostres.models import StackedMuon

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
        return StackedMuon(
            schedule, convolutions=True, momentum=0.9, weight_decay=decay, adam_weight_decay=None
        )
    if training.optimizer == "adam":
        return keras.optimizers.Adam(schedule, weight_decay=decay)
    return keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True, weight_decay=decay)


_IMAGES_A_CLASS = 20
_MIN_IMAGES = 320
# The inverse of the L2 penalty, for features of unit variance.
_INVERSE_PENALTY = 0.02


def fit_head(model: keras.Model, train: Images, recipe: Recipe, seed: int) -> None:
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
    ).take(math.ceil(max(_MIN_IMAGES, _IMAGES_A_CLASS * classes) / batch_size))
    # As in training, batch normalisation uses these images' statistics, and not ImageNet's.
    pooled: Any = keras.Model(model.input, model.get_layer("pool").output)
    body = functools.partial(pooled, training=True)
    pairs = [(in_chunks(body, pixels), labels) for pixels, labels in batches.as_numpy_iterator()]
    features, labels = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    if len(set(labels)) < 2:
        return
    features = features.astype("float64")
    regression = LogisticRegression(C=_INVERSE_PENALTY / features.var(), max_iter=1000)
    regression.fit(features, labels)

    # For two classes, scikit-learn gives only the second one's logit.
    fitted = regression.classes_[-len(regression.coef_) :]
    kernel, bias = np.zeros((features.shape[1], classes)), np.zeros(classes)
    kernel[:, fitted], bias[fitted] = regression.coef_.T, regression.intercept_
    model.get_layer("head").set_weights([kernel, bias])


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


History = list[dict[str, float]]


class Checkpoint:
    """The state of a run, which only a run of the same settings and data may restore."""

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
            differences = {
                "with other settings": _comparable(record["settings"])
                != _comparable(self.settings),
                "on other images, labels or class names": record.get("data") != self.data_digest,
            }
            if difference := next(filter(differences.get, differences), None):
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
    """Fill in the keys that an earlier release lacked. Data may move, since its digest is kept."""
    recipe = settings["recipe"]
    data = Data(**recipe["data"] | {"source": "", "data_dir": None})
    tables = {"data": vars(data), "training": vars(Training(**recipe["training"]))}
    return settings | {"recipe": recipe | tables}
