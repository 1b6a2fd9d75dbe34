"""`resnet_dt` on raw features, with stock Keras: python benchmarks/resnet_dt_accuracy.py DATA"""

import sys

import keras
import numpy as np
from common import record
from tables import as_numbers, split_table

import keras_boostres as kb

EPOCHS, BATCH = 60, 256


def measure(name):
    train, test, y_train, y_test = split_table(sys.argv[1], name)
    keras.utils.set_random_seed(0)
    model = kb.zoo.resnet_dt(train.shape[1], int(y_train.max()) + 1)
    steps = EPOCHS * -(-len(train) // BATCH)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, 0.9 * steps, warmup_target=0.01, warmup_steps=0.1 * steps
    )
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.02, beta_2=0.95)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=True)
    model.fit(as_numbers(train), y_train, BATCH, EPOCHS, verbose=0)
    predicted = model.predict(as_numbers(test), 4096, verbose=0).argmax(1)
    return {"table": name, "accuracy": round(np.mean(predicted == y_test), 4)}


record("resnet_dt_accuracy", [measure("shuttle"), measure("letter")])
