"""Accuracy against latency at each stage: python benchmarks/stage_costs.py DATA [PICTURE]"""

import functools
import sys

import keras
import numpy as np
import tensorflow as tf
from common import cpu_seconds, median_seconds, record
from matplotlib.figure import Figure
from tables import as_numbers, split_table

import keras_boostres as kb

ROWS = 1000
x, x_test, y, y_test = split_table(sys.argv[1], "letter")
x, x_test = as_numbers(x), as_numbers(x_test)


def grownet():
    model = kb.zoo.grownet(16, "multiclass", 15, 64, num_classes=26)
    model.compile()
    model.fit(x, y, verbose=0)
    return model


def resnet_dt_shared():
    model = kb.zoo.resnet_dt_shared(16, 26)
    rate = keras.optimizers.schedules.CosineDecay(0.0, 2970, warmup_target=0.01, warmup_steps=330)
    optimizer = keras.optimizers.AdamW(rate, 0.05, beta_2=0.95)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=True)
    model.fit(x, y, 256, epochs=60, verbose=0)
    return model


def measure(train):
    keras.utils.set_random_seed(0)
    model, rows = train(), tf.constant(x_test[:ROWS])
    accuracies = np.mean(kb.staged_predict(model, x_test).argmax(-1) == y_test, axis=1)
    stages = range(1, len(accuracies) + 1)
    calls = {s: functools.partial(tf.function(kb.truncate(model, s)), rows) for s in stages}
    timings = median_seconds(calls, rounds=5, repeats=10, timer=cpu_seconds)
    return {
        "model": train.__name__,
        "accuracy": accuracies.round(4).tolist(),
        "ms": [round(1e3 * value, 2) for value in timings.values()],
    }


results = [measure(grownet), measure(resnet_dt_shared)]
record("stage_costs", results)
for picture in sys.argv[2:]:
    ax = Figure((6.4, 2.8), layout="constrained").subplots()
    for result in results:
        ax.plot(result["ms"], result["accuracy"], "o-", markersize=4, label=result["model"])
    ax.set(xlabel=f"ms for {ROWS:,} rows, on one core", ylabel="test accuracy on letter")
    ax.set_title("One trained model, stopped after each of its 15 stages", size="medium")
    ax.legend(loc="lower right")
    ax.figure.savefig(picture, dpi=110)
