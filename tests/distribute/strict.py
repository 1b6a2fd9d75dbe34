"""Trains, saves and exports under a TPU's rules, on CPU devices: python strict.py CORES NAME...

One core is compiled by XLA. Two cannot be, since XLA has no collectives on a CPU.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_boostres as kb

sys.path.append(str(Path(__file__).parents[1]))
import families


class Strict:
    def run(self, fn, args=(), kwargs=None, options=None):
        assert not tf.executing_eagerly(), "a TPU refuses an eager `run`"
        for part in tf.nest.flatten(self.experimental_local_results(args)):
            assert part.shape.is_fully_defined(), f"a TPU would pad the shape {part.shape}"
        if self.num_replicas_in_sync == 1:
            fn = tf.function(fn, jit_compile=True, autograph=False)
        return super().run(fn, args, kwargs, options)


class OneCore(Strict, tf.distribute.OneDeviceStrategy):
    pass


class TwoCores(Strict, tf.distribute.MirroredStrategy):
    pass


def family(name, strategy):
    def trained():
        keras.utils.set_random_seed(0)
        model = families.MODELS[name]()
        model.compile(
            keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        # Models that grow make their own batches, of which the last is short here.
        rows, size = (43, 32) if hasattr(model, "rounds") else (48, 48)
        data = families.inputs_of(name)[:rows], families.Y[:rows]
        held_out = {"validation_data": data} if hasattr(model, "rounds") else {}
        history = model.fit(*data, size, epochs=2, shuffle=False, verbose=0, **held_out)
        return model, history.history

    with strategy.scope():
        model, logs = trained()
        model.save(f"{name}.keras")
        kb.export(model, name)
    if hasattr(model, "rounds"):
        # AdaNet's scaler learns from every row that it meets, so repeated ones move it a little.
        tolerance = 0.05 if name == "adanet_dt" else 1e-4
        for key, values in trained()[1].items():
            np.testing.assert_allclose(logs[key], values, atol=tolerance, err_msg=f"{name} {key}")
    served = tf.saved_model.load(f"{name}/1")
    answer = served.signatures["serving_default"](tf.constant(families.inputs_of(name)))
    expected = families.predictions(name, kb.load(f"{name}.keras"))
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)


def estimator(name, strategy):
    with strategy.scope():
        fitted = families.ESTIMATORS[name]()
        queries = {"group": [4, 3]} if name == "ranker" else {}
        y = families.Y[:7].astype(str if name == "classifier" else float)
        fitted.partial_fit(families.TABLE[:7], y, **queries).save(f"{name}.keras")
        fitted.export(name)
        expected = families.predictions(name, fitted)
    np.testing.assert_allclose(
        families.predictions(name, kb.load(f"{name}.keras")), expected, atol=1e-5
    )


def recipe(_, strategy):
    model = {"name": "resnet", "depth": 8, "variant": "shared"}
    settings = kb.experiments.read_recipe("digits", model=model, training={"epochs": 1})
    with strategy.scope():
        accuracy = kb.experiments.run_recipe(settings, "run", export="served", verbose=0)[
            "accuracy"
        ]
    test = kb.data.read_images("digits")["test"]
    predicted = np.argmax(kb.load("run/model.keras")(test.pixels), axis=1)
    np.testing.assert_allclose(accuracy["test"], np.mean(predicted == test.labels), atol=1e-6)


def resumed(_, strategy):
    """Saved on one device, and grown on from a stream with a short last batch."""
    stream = tf.data.Dataset.from_tensor_slices((families.X[:43], families.Y[:43])).batch(32)
    alone = kb.load(families.FIXTURES / "grownet.keras")
    with strategy.scope():
        together = kb.load(families.FIXTURES / "grownet.keras")
    losses = [model.fit(stream, epochs=1, verbose=0).history["loss"] for model in (alone, together)]
    np.testing.assert_allclose(*losses, atol=1e-4)


if __name__ == "__main__":
    cores, *names = sys.argv[1:]
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], halves)
    strategy = OneCore("CPU:0") if cores == "1" else TwoCores(["CPU:0", "CPU:1"])
    checks = dict.fromkeys(families.MODELS, family) | dict.fromkeys(families.ESTIMATORS, estimator)
    checks |= {"recipe": recipe, "resumed": resumed}
    for name in names or checks:
        print(name)
        checks[name](name, strategy)
