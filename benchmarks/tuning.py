"""What a search gains over its defaults: python benchmarks/tuning.py DATA"""

import sys
import tempfile
from pathlib import Path

import keras
import keras_tuner
import numpy as np
from common import record
from tables import REGRESSION, as_numbers, split_table

import keras_boostres as kb


def search(hypermodel, trials, test, **fit):
    """The test scores of the defaults, and of the trial that was best on validation rows."""
    keras.utils.set_random_seed(0)
    defaults = hypermodel.build(keras_tuner.HyperParameters())
    defaults.fit(**fit, verbose=0)
    objective = "val_accuracy" if hypermodel.metrics else "val_loss"
    with tempfile.TemporaryDirectory() as folder:
        tuner = keras_tuner.BayesianOptimization(
            hypermodel, objective, trials, seed=0, directory=folder
        )
        tuner.search(**fit, verbose=0)
        best, settings = tuner.get_best_models()[0], tuner.get_best_hyperparameters()[0].values
    return {"trials": trials, "defaults": test(defaults), "best": test(best), "settings": settings}


def on_table(name):
    x, x_test, y, y_test = split_table(sys.argv[1], name)

    def test(model):
        predicted = model.predict(as_numbers(x_test), 4096, verbose=0)
        if name in REGRESSION:
            return round(np.sqrt(np.mean((predicted[:, 0] - y_test) ** 2)))
        return round(np.mean(predicted.argmax(1) == y_test), 4)

    task = {"objective": "multiclass", "num_classes": 26, "metrics": ["accuracy"]}
    task = {"objective": "squared_error"} if name in REGRESSION else task
    hypermodel = kb.tuning.GrowNetHyperModel(x.shape[1], num_stages=6, **task)
    return {"data": name} | search(hypermodel, 20, test, x=as_numbers(x), y=y, validation_split=0.2)


def on_images():
    cifar10 = kb.data.read_images(
        Path(sys.argv[1]) / "images/cifar10/train-0.parquet", size=(16, 16)
    )
    train, validation = cifar10["train"].split(0.3)[1].split(0.2)
    held_out = kb.data.read_images(Path(sys.argv[1]) / "images/cifar10/test.parquet", size=(16, 16))
    return {"data": "cifar10"} | search(
        kb.tuning.ResNetHyperModel((16, 16, 3), depth=8),
        4,
        lambda model: round(model.evaluate(held_out["test"].batches(), verbose=0)[1], 4),
        x=train.batches(64, shuffle=True, flip=True),
        validation_data=validation.batches(),
        epochs=2,
        shuffle=False,
    )


record("tuning", [on_table("letter"), on_table("california_housing"), on_images()])
