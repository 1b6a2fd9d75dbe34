"""Runs a recipe and records its result."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_boostres import distribute, serving, zoo
from keras_boostres._utils import paths
from keras_boostres._utils.backend import has_strategy
from keras_boostres._utils.divergence import DivergenceGuard
from keras_boostres._utils.files import check_writable, local_copy
from keras_boostres._utils.typing import PathLike
from keras_boostres.data import Images, read_images
from keras_boostres.distribute import staged_on_chief
from keras_boostres.experiments.averaging import WeightAverage
from keras_boostres.experiments.checkpoint import Checkpoint, History
from keras_boostres.experiments.optimizers import make_optimizer
from keras_boostres.experiments.recipe import Data, Recipe


def run_recipe(
    recipe: Recipe,
    folder: PathLike,
    *,
    seed: int = 0,
    export: PathLike | None = None,
    verbose: int = 1,
) -> dict[str, Any]:
    """Train a recipe's model, resuming from `folder` if an earlier run stopped there.

    Writes `checkpoint.npz` after each epoch, then `model.keras` and `result.json`. Call it in a
    strategy's scope to distribute it; then only the chief writes. `export` is a path for
    `kb.export`.

    Returns:
        What `result.json` holds: the recipe, seed, versions, devices, history and accuracies;
        and under "export", any export's path.
    """
    splits = _read_splits(recipe.data, seed)
    if distribute.is_chief():
        check_writable(paths.join(folder, "checkpoint.npz"))
    model = _compiled_model(recipe, splits["train"], seed)
    settings = {"recipe": dataclasses.asdict(recipe), "seed": seed}
    checkpoint = Checkpoint(paths.join(folder, "checkpoint.npz"), model, settings)
    history = _train(model, recipe, splits, checkpoint, seed, verbose)
    accuracy = {
        name: model.evaluate(_held_out(images, recipe), verbose=0, return_dict=True)["accuracy"]
        for name, images in splits.items()
        if name in ("validation", "test")
    }
    result = {
        **settings,
        "accuracy": accuracy,
        "class_names": splits["train"].class_names,
        "devices": distribute.devices(),
        "versions": _versions(),
        "history": history,
    }
    with staged_on_chief(paths.join(folder, "model.keras")) as scratch:
        model.save(scratch)
    with staged_on_chief(paths.join(folder, "result.json")) as scratch:
        scratch.write_text(json.dumps(result, indent=2) + "\n")
    if export is not None:
        exported = serving.export(model, export, class_names=splits["train"].class_names)
        return result | {"export": str(exported)}
    return result


def recorded_class_names(model_file: PathLike) -> list[str] | None:
    """The class names of a `model.keras` that still lies in its run's folder."""
    result = paths.join(paths.parent(model_file), "result.json")
    if Path(model_file).name == "model.keras" and paths.exists(result):
        with local_copy(result) as file:
            return json.loads(file.read_text()).get("class_names")
    return None


def _read_splits(data: Data, seed: int) -> dict[str, Images]:
    splits = read_images(data.source, size=data.size, data_dir=data.data_dir)
    if "train" not in splits:
        raise ValueError(f"{data.source} has no training split. It has {sorted(splits)}.")
    if data.validation_fraction and "validation" not in splits:
        train, validation = splits["train"].split(data.validation_fraction, seed=seed)
        splits |= {"train": train, "validation": validation}
    return splits


def _held_out(images: Images, recipe: Recipe) -> Any:
    return images.batches(256, one_hot=recipe.is_one_hot, pad=has_strategy())


def _compiled_model(recipe: Recipe, train: Images, seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    shapes: dict[str, Any] = {
        "input_shape": train.pixels.shape[1:],
        "num_classes": len(train.class_names),
    }
    with _dtype_policy(recipe.training.precision):
        model = zoo.create(**(shapes | recipe.model))
    steps_per_epoch = math.ceil(len(train) / recipe.training.batch_size)
    optimizer = make_optimizer(recipe.training, steps_per_epoch)
    loss: Any = "sparse_categorical_crossentropy"
    if recipe.is_one_hot:
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=recipe.training.label_smoothing)
    model.compile(optimizer, loss, weighted_metrics=["accuracy"])
    model.optimizer.build(model.trainable_variables)
    return model


def _train(
    model: keras.Model,
    recipe: Recipe,
    splits: dict[str, Images],
    checkpoint: Checkpoint,
    seed: int,
    verbose: int,
) -> History:
    data, training = recipe.data, recipe.training
    validation = _held_out(splits["validation"], recipe) if "validation" in splits else None
    average = WeightAverage(model, training.epochs - training.average_epochs, training.epochs)
    checkpoint.arrays = average.arrays
    history = checkpoint.restore()
    guard = DivergenceGuard(f"Lower `learning_rate` from {training.learning_rate}.")
    progress = [_Progress(training.epochs, verbose)] if verbose else []
    # One `fit` an epoch, so that a resumed run draws the batches of an unbroken one.
    for epoch in range(len(history), training.epochs):
        batches = splits["train"].batches(
            training.batch_size,
            shuffle=True,
            shift=data.shift,
            flip=data.flip,
            cutout=data.cutout,
            mixup=data.mixup,
            one_hot=recipe.is_one_hot,
            seed=seed,
            epoch=epoch,
            pad=has_strategy(),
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


class _Progress(keras.callbacks.ProgbarLogger):
    """Counts towards the whole run's epochs, where `fit` knows only its own."""

    def __init__(self, epochs: int, verbose: int) -> None:
        super().__init__()
        self.run_params = {"epochs": epochs, "verbose": verbose}

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params | self.run_params)


@contextlib.contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def _versions() -> dict[str, str]:
    packages = ["keras-boostres", "keras", keras.backend.backend(), "numpy"]
    versions = {package: importlib.metadata.version(package) for package in packages}
    return {"python": platform.python_version(), **versions}
