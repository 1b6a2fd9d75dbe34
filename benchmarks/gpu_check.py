"""Trains each family on an accelerator and on the CPU, compares the two, and prints their speeds.

Each side runs in a process of its own, because Keras and this library choose kernels by the devices
that they can see. Both train from one seed on scikit-learn's digits, with the device's default
precision, which on a recent GPU is TF32. A family passes if the two final losses agree, and if the
CPU, given the file that the accelerator saved or exported, repeats the accelerator's predictions.
The exit status is 1 if any family fails.

Set KERAS_BACKEND=jax for JAX. TensorFlow uses a TPU only if TPU_NAME is set. Without an
accelerator, a second logical CPU stands in, which checks nothing but this script.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

import keras_boostres as kb

IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
BATCH_SIZE = 64
# These bound the change in any probability. TF32 has about three digits, and must not reach trees.
PREDICTION_TOLERANCE, TREE_TOLERANCE = 2e-2, 1e-5
# Rounding errors grow during training, and the estimators' dropout differs between devices.
MODEL_LOSS_TOLERANCE, ESTIMATOR_LOSS_TOLERANCE = 0.05, 0.25  # as shares of the CPU's loss


def dense_layers(units):
    return [keras.layers.Dense(units, "tanh") for _ in range(3)]


def resnet(variant):
    return kb.zoo.resnet(20, variant=variant, batch_norm_momentum=0.5)


def convolution_and_gru():
    """Return a model with the layers for which Keras has ops that only a GPU can run."""
    rows = [keras.layers.Conv2D(4, 4, 4), keras.layers.Reshape((8, 32)), keras.layers.GRU(16)]
    start = [keras.Input((32, 32, 3), name="images"), keras.layers.Rescaling(1 / 255)]
    return keras.Sequential([*start, *rows, keras.layers.Dense(10, "softmax")])


IMAGE_MODELS = {
    "resnet20": lambda: resnet("plain"),
    "resnet20_shrinkage": lambda: resnet("shrinkage"),
    "resnet20_shared": lambda: resnet("shared"),
    "early_exit": lambda: resnet("shared"),
    "fitted_exits": lambda: kb.zoo.resnet20(weights="cifar10", batch_norm_momentum=0.5),
    "fine_tune": lambda: kb.zoo.resnet20_shrinkage(weights="cifar10", frozen_stacks=2),
    "export": convolution_and_gru,
}
TABLE_MODELS = {
    "resnet_dt": lambda: kb.zoo.resnet_dt(64, 10),
    "dndf": lambda: kb.zoo.dndf(64, 10),
    "grownet": lambda: kb.zoo.grownet(64, "multiclass", num_stages=3, num_classes=10),
    "adanet_dt": lambda: kb.zoo.adanet_dt(64, 10, num_trees=3, passes_per_round=1),
    "boost_resnet": lambda: kb.models.BoostResNet(dense_layers(64), 10, passes_per_round=1),
    "online_boosting": lambda: kb.models.OnlineBoosting(
        dense_layers(10), "multiclass", num_classes=10
    ),
}
# Each names a network, since "auto" might keep only trees, which are fitted on the CPU.
ESTIMATORS = {
    "classifier": lambda: kb.BoostResClassifier("resnet_dt", max_steps=60),
    "regressor": lambda: kb.BoostResRegressor("dndf", max_steps=60),
    "ranker": lambda: kb.BoostResRanker("grownet", max_steps=60, model_options={"num_stages": 3}),
}
NEED_TENSORFLOW = ["export", "fine_tune", *ESTIMATORS]
FAMILIES = [
    name
    for name in [*IMAGE_MODELS, *TABLE_MODELS, "imported_trees", *ESTIMATORS]
    if IS_TENSORFLOW or name not in NEED_TENSORFLOW
]


@dataclasses.dataclass
class Run:
    """What one side measured for one family. The rates are images a second."""

    loss: float
    training_rate: float
    prediction_rate: float
    predictions: np.ndarray  # on the CPU's side, those of the model that the accelerator saved


def digits(name, rows):
    """Return the digits as 32x32 colour images for a ResNet, and otherwise as 64 columns."""
    pixels, labels = load_digits(return_X_y=True)
    chosen = np.arange(rows) % len(labels)
    x = pixels[chosen].astype("float32") / 16
    if name in IMAGE_MODELS:
        x = np.kron(x.reshape(-1, 8, 8, 1), np.full((4, 4, 3), 255, "float32"))
    return x, labels[chosen]


def predict(model, x):
    if isinstance(model, keras.Model):
        return model.predict(x, batch_size=BATCH_SIZE, verbose=0)
    return getattr(model, "predict_proba", model.predict)(x)


def train_model(name, x, y):
    """Return the model, its last loss, and the seconds of its last epoch or round."""
    model = (IMAGE_MODELS | TABLE_MODELS)[name]()
    if name == "fitted_exits":
        model.class_names = None  # They are CIFAR-10's.
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    data = {"x": x, "y": y, "batch_size": BATCH_SIZE}
    if name == "fine_tune":
        data = {"x": kb.data.Images(x, y, list("abcdefghij")).batches(BATCH_SIZE, shift=2, epoch=0)}
    history = model.fit(**data, epochs=3, shuffle=False, verbose=0, callbacks=[clock])
    if name == "fitted_exits":
        model = kb.early_exit(model, data=digits(name, 600)[0], max_disagreement=0.05)
    if name == "early_exit":
        # At this confidence, half of the rows stop at the first exit, and the others go on.
        first = kb.staged_predict(model, x, stages=[1])[0]
        model = kb.early_exit(model, float(np.median(first.max(axis=1))))
    return model, history.history["loss"][-1], ends[-1] - ends[-2]


def train_estimator(name, x, y):
    """Return the estimator, its loss on the training rows, and the seconds of its whole fit."""
    queries = {"qid": np.arange(len(y)) // 16} if name == "ranker" else {}
    start = time.perf_counter()
    estimator = ESTIMATORS[name]().fit(x, y, **queries)
    seconds = time.perf_counter() - start
    if name == "classifier":
        return estimator, log_loss(y, estimator.predict_proba(x)), seconds
    return estimator, 1 - estimator.score(x, y, **queries), seconds


def import_trees(name, x, y):
    """Return imported trees, their loss on the training rows, and the seconds of the import."""
    source = HistGradientBoostingClassifier(max_iter=10).fit(x, y)
    start = time.perf_counter()
    model = kb.from_trees(source)
    seconds = time.perf_counter() - start
    return model, log_loss(y, predict(model, x)), seconds


def served(folder, x):
    import tensorflow as tf

    loaded = tf.saved_model.load(folder)
    return loaded.signatures["serving_default"](images=x)["probabilities"].numpy()


def run_family(name, rows, file, is_reference):
    x, y = digits(name, rows)
    keras.utils.set_random_seed(0)
    makers = dict.fromkeys(ESTIMATORS, train_estimator) | {"imported_trees": import_trees}
    model, loss, seconds = makers.get(name, train_model)(name, x, y)
    predictions = predict(model, x)  # this first call also compiles
    start = time.perf_counter()
    predict(model, x)
    prediction_rate = rows / (time.perf_counter() - start)
    if name == "export" and is_reference:
        predictions = served(file.with_name("1"), x)
    elif name == "export":
        kb.export(model, file.with_name("1"))
    elif is_reference:
        predictions = predict(kb.load(file), x)
    else:
        model.save(file)
    return Run(loss, rows / seconds, prediction_rate, predictions)


def use_cpu():
    """Hide every accelerator from this process, and return what `use_accelerator` does."""
    if IS_TENSORFLOW:
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
    else:
        import jax

        jax.config.update("jax_platforms", "cpu")
    return "the CPU", contextlib.nullcontext()


def use_accelerator():
    """Return the name of this process's accelerator, or None, and the scope to run in."""
    if IS_TENSORFLOW:
        import tensorflow as tf

        if os.environ.get("TPU_NAME"):
            return "a TPU", kb.distribute.get_strategy("tpu").scope()
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        found = [details.get("device_name", "a GPU") for details in gpus]
        if not found:
            (cpu,) = tf.config.list_physical_devices("CPU")
            halves = [tf.config.LogicalDeviceConfiguration()] * 2
            tf.config.set_logical_device_configuration(cpu, halves)
    else:
        import jax

        found = [device.device_kind for device in jax.devices() if device.platform != "cpu"]
    if found:
        return found[0], contextlib.nullcontext()  # both backends use the first one by default
    return None, keras.device("cpu:1")


def run_side(names, rows, folder, is_reference):
    """Return the device's name, and the `Run` of each family that raises no error."""
    device, scope = use_cpu() if is_reference else use_accelerator()
    runs = {}
    with scope:
        for name in names:
            print(f"Training {name} on {device or 'a second logical CPU'}", flush=True)
            try:
                runs[name] = run_family(name, rows, Path(folder) / f"{name}.keras", is_reference)
            except Exception:  # one family's failure should not hide the others' results
                traceback.print_exc()
    return device, runs


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def mismatch(name, device, cpu):
    """Return how the two runs of a family disagree, or None if they agree."""
    tolerance = ESTIMATOR_LOSS_TOLERANCE if name in ESTIMATORS else MODEL_LOSS_TOLERANCE
    if not np.isclose(device.loss, cpu.loss, rtol=tolerance, atol=1e-3):
        return "the losses differ"
    allowed = TREE_TOLERANCE if name == "imported_trees" else PREDICTION_TOLERANCE
    is_close = np.isclose(device.predictions, cpu.predictions, rtol=0, atol=allowed)
    rows_that_differ = 1 - is_close.reshape(len(is_close), -1).all(axis=1).mean()
    # Rounding can send a row whose confidence is at the threshold to another exit.
    if rows_that_differ > (0.01 if "exit" in name else 0):
        return f"{rows_that_differ:.1%} of the predictions differ"
    return None


def report(names, on_device, on_cpu):
    """Print a line for each family, and return whether all passed."""
    print(f"\n{'':20}{'Loss':>18}{'Training images/s':>20}{'Predicted images/s':>20}")
    print(f"{'':20}{'device':>9}{'CPU':>9}" + f"{'device':>10}{'CPU':>10}" * 2)
    passed = 0
    for name in names:
        if name not in on_device or name not in on_cpu:
            print(f"{name:20}FAILED with the error above")
            continue
        device, cpu = on_device[name], on_cpu[name]
        problem = mismatch(name, device, cpu)
        passed += problem is None
        print(
            f"{name:20}{device.loss:9.4f}{cpu.loss:9.4f}"
            f"{device.training_rate:10,.0f}{cpu.training_rate:10,.0f}"
            f"{device.prediction_rate:10,.0f}{cpu.prediction_rate:10,.0f}"
            f"  {f'FAILED: {problem}' if problem else 'ok'}"
        )
    return passed == len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--batches", type=int, default=24, help=f"of {BATCH_SIZE} images, an epoch")
    options = parser.parse_args()
    names, rows = options.families, options.batches * BATCH_SIZE
    with tempfile.TemporaryDirectory() as folder:
        accelerator, on_device = in_new_process(run_side, names, rows, folder, False)
        _, on_cpu = in_new_process(run_side, list(on_device), rows, folder, True)
    all_passed = report(names, on_device, on_cpu)
    if accelerator:
        print(f"\nThe device is {accelerator}, on the {keras.backend.backend()} backend.")
    else:
        print("\nNO ACCELERATOR WAS FOUND, so this compared the CPU with a second logical CPU.")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
