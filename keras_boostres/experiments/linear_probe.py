"""A new head's first weights, from a logistic regression on the pretrained features."""

import functools
import math
from typing import Any

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

from keras_boostres._backend.prediction import in_chunks
from keras_boostres.data import Images
from keras_boostres.experiments.recipe import Recipe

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
