"""Tune a GrowNet with KerasTuner: python search.py [TRIALS]"""

import sys

import keras_tuner
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import keras_boostres as kb

x, x_held_out, y, y_held_out = train_test_split(
    *load_breast_cancer(return_X_y=True), random_state=0
)

tuner = keras_tuner.RandomSearch(
    kb.tuning.GrowNetHyperModel(x.shape[1], "binary", num_stages=5),
    objective="val_loss",
    max_trials=int(sys.argv[1]) if len(sys.argv) > 1 else 10,
    directory="runs",
    project_name="search",
)
tuner.search(x, y, validation_data=(x_held_out, y_held_out), verbose=0)
print("Best settings:", tuner.get_best_hyperparameters()[0].values)
