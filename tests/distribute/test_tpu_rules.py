"""Trains, saves and exports under strategies that enforce a TPU's rules on CPU devices.

One core is compiled by XLA. Two cannot be, since XLA has no collectives on a CPU.
"""

import families
import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_boostres as kb


class TPURules:
    def run(self, fn, args=(), kwargs=None, options=None):
        assert not tf.executing_eagerly(), "a TPU refuses an eager `run`"
        for part in tf.nest.flatten(self.experimental_local_results(args)):
            assert part.shape.is_fully_defined(), f"a TPU would pad the shape {part.shape}"
        if self.num_replicas_in_sync == 1:
            fn = tf.function(fn, jit_compile=True, autograph=False)
        return super().run(fn, args, kwargs, options)


class OneCore(TPURules, tf.distribute.OneDeviceStrategy):
    pass


class TwoCores(TPURules, tf.distribute.MirroredStrategy):
    pass


def strategy_with(cores):
    return OneCore("CPU:0") if cores == 1 else TwoCores(["CPU:0", "CPU:1"])


def cases(names, quick):
    """Return each name on one core and on two. All but the `quick` pairs are marked slow."""
    return [
        pytest.param(name, cores, marks=[] if (name, cores) in quick else pytest.mark.slow)
        for name in names
        for cores in (1, 2)
    ]


def trained(name):
    keras.utils.set_random_seed(0)
    model = families.MODELS[name]()
    model.compile(
        keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    x, y = families.inputs_of(name), families.Y
    if not hasattr(model, "rounds"):
        # A stock strategy with arrays can crash TensorFlow; see docs/distribution.md.
        batches = tf.data.Dataset.from_tensors((x, y))
        return model, model.fit(batches, epochs=2, shuffle=False, verbose=0).history
    # Models that grow make their own batches, of which the last is short here.
    data = x[:43], y[:43]
    history = model.fit(*data, 32, epochs=2, shuffle=False, verbose=0, validation_data=data)
    return model, history.history


@pytest.mark.parametrize(
    ("name", "cores"), cases(families.MODELS, quick=[("resnet_shared", 1), ("grownet_stem", 2)])
)
def test_a_model_trains_saves_and_exports(name, cores):
    with strategy_with(cores).scope():
        model, logs = trained(name)
        model.save("model.keras")
        path = kb.export(model, "served")
    if hasattr(model, "rounds"):
        # AdaNet's scaler learns from every row that it meets, so repeated ones move it a little.
        tolerance = 0.05 if name == "adanet_dt" else 1e-4
        for key, values in trained(name)[1].items():
            np.testing.assert_allclose(logs[key], values, atol=tolerance, err_msg=key)
    served = tf.saved_model.load(path)
    answer = served.signatures["serving_default"](tf.constant(families.inputs_of(name)))
    expected = families.predictions(name, kb.load("model.keras"))
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)


@pytest.mark.parametrize(("name", "cores"), cases(families.ESTIMATORS, quick=[("classifier", 1)]))
def test_an_estimator_fits_updates_saves_and_exports(name, cores):
    with strategy_with(cores).scope():
        fitted = families.ESTIMATORS[name]()
        queries = {"group": [4, 3]} if name == "ranker" else {}
        y = families.Y[:7].astype(str if name == "classifier" else float)
        fitted.partial_fit(families.TABLE[:7], y, **queries).save("model.keras")
        fitted.export("served")
        expected = families.predictions(name, fitted)
    reloaded = families.predictions(name, kb.load("model.keras"))
    np.testing.assert_allclose(reloaded, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1, 2])
def test_a_recipe_reports_the_accuracy_of_the_model_that_it_saves(cores):
    model = {"name": "resnet", "depth": 8, "variant": "shared"}
    recipe = kb.experiments.read_recipe("digits", model=model, training={"epochs": 1})
    with strategy_with(cores).scope():
        result = kb.experiments.run_recipe(recipe, "run", export="served", verbose=0)
    test = kb.data.read_images("digits")["test"]
    predicted = np.argmax(kb.load("run/model.keras")(test.pixels), axis=1)
    assert result["accuracy"]["test"] == pytest.approx(np.mean(predicted == test.labels), abs=1e-6)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:Your input ran out of data")  # as Keras 3.13 counts a stream
def test_a_saved_grownet_grows_on_from_a_stream():
    """It was saved on one device, and the stream's last batch is short."""
    stream = tf.data.Dataset.from_tensor_slices((families.X[:43], families.Y[:43])).batch(32)
    alone = kb.load(families.FIXTURES / "grownet.keras")
    with strategy_with(2).scope():
        together = kb.load(families.FIXTURES / "grownet.keras")
    losses = [model.fit(stream, epochs=1, verbose=0).history["loss"] for model in (alone, together)]
    np.testing.assert_allclose(*losses, atol=1e-4)
