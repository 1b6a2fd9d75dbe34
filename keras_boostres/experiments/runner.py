"""Runs a recipe and records its result."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import math
import os
import platform
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import ops

from keras_boostres import distribute, serving, zoo
from keras_boostres._backend.ops import has_strategy
from keras_boostres._io import paths
from keras_boostres._io.files import check_writable, local_copy
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.data import Images, read_images
from keras_boostres.distribute import staged_on_chief
from keras_boostres.experiments.recipe import Recipe
from keras_boostres.experiments.training import (
    Checkpoint,
    History,
    WeightAverage,
    fit_head,
    make_optimizer,
)
from keras_boostres.layers.image_input import ImageInput, image_record, record_class_names
from keras_boostres.models.divergence import DivergenceGuard
from keras_boostres.zoo.image_model import ImageModel

_HELD_OUT = ("validation", "test")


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
    `kb.export`. A run resumes only with the same settings, images, labels and class names.

    Returns:
        What `result.json` holds: the recipe, seed, versions, devices, history, and accuracies
        overall and by class; and under "export", any export's path.
    """
    splits = _read_splits(recipe, seed)
    train = splits["train"]
    if distribute.is_chief():
        check_writable(paths.join(folder, "checkpoint.npz"))
    # The model trains on crops of one size, and is validated on images of another.
    size = train.image_shape[:2] if recipe.data.crop_size is None else (None, None)
    model = _compiled(_new_model(recipe, train, size, seed), recipe, train)
    settings = {"recipe": dataclasses.asdict(recipe), "seed": seed}
    settings = json.loads(json.dumps(settings, default=os.fspath))
    checkpoint = Checkpoint(paths.join(folder, "checkpoint.npz"), model, settings, _digest(splits))
    history = _train(model, recipe, splits, checkpoint, seed, verbose)
    if recipe.data.crop_size is not None:
        weights, model = model.get_weights(), _new_model(recipe, train, train.image_shape[:2], seed)
        model.set_weights(weights)
    record_class_names(model, train.class_names)
    with staged_on_chief(paths.join(folder, "model.keras")) as scratch:
        model.save(scratch)
    result = {
        **settings,
        **accuracies(model, {name: splits[name] for name in _HELD_OUT if name in splits}),
        "class_names": train.class_names,
        "devices": distribute.devices(),
        "versions": _versions(),
        "history": history,
    }
    with staged_on_chief(paths.join(folder, "result.json")) as scratch:
        scratch.write_text(json.dumps(result, indent=2) + "\n")
    if export is not None:
        exported = serving.export(model, export, class_names=train.class_names)
        return result | {"export": str(exported)}
    return result


def recorded_class_names(model_file: PathLike) -> list[str] | None:
    """The class names of a `model.keras` that still lies in its run's folder."""
    result = paths.join(paths.parent(model_file), "result.json")
    if Path(model_file).name == "model.keras" and paths.exists(result):
        with local_copy(result) as file:
            return json.loads(file.read_text()).get("class_names")
    return None


def _read_splits(recipe: Recipe, seed: int) -> dict[str, Images]:
    data = recipe.data
    if not data.source:
        raise ValueError(
            f"The recipe {recipe.name!r} needs your images. Name them with --data, or in Python "
            "with data={'source': ...}."
        )
    splits = read_images(data.source, size=data.size, crop=data.crop, data_dir=data.data_dir)
    if "train" not in splits:
        raise ValueError(f"{data.source} has no training split. It has {sorted(splits)}.")
    class_names = splits["train"].class_names
    if len(class_names) < 2:
        raise ValueError(f"{data.source} needs at least two classes. It has {class_names}.")
    if unused := sorted(set(splits) - {"train", *_HELD_OUT}):
        warnings.warn(f"The splits {unused} are neither trained on nor scored.", stacklevel=3)
    if data.validation_fraction and "validation" not in splits:
        train, validation = splits["train"].split(data.validation_fraction, seed=seed)
        splits |= {"train": train, "validation": validation}
    return splits


def _digest(splits: dict[str, Images]) -> str:
    """A test split is only scored, so it may change while the rest of a run is kept."""
    digests = [splits[name].digest() for name in ("train", "validation") if name in splits]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _new_model(recipe: Recipe, train: Images, size: Sequence[int | None], seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    shapes: dict[str, Any] = {
        "input_shape": (*size, train.image_shape[2]),
        "num_classes": len(train.class_names),
    }
    with _dtype_policy(recipe.training.precision):
        model = zoo.create(**(shapes | recipe.model))
    if recipe.data.crop and not any(isinstance(layer, ImageInput) for layer in model.layers):
        raise ValueError(
            f"To remember `crop`, {model.name} must start with a kb.layers.ImageInput."
        )
    if train.preparation is not None:
        record = image_record(model)
        record.crop, record.white = train.preparation.crop, train.preparation.white
    if isinstance(model, ImageModel):
        model.class_names = None  # those of any pretrained head
    return model


def _compiled(model: keras.Model, recipe: Recipe, train: Images) -> keras.Model:
    training = recipe.training
    steps = len(train) / training.batch_size
    steps_per_epoch = max(math.floor(steps), 1) if training.drop_remainder else math.ceil(steps)
    loss: Any = "sparse_categorical_crossentropy"
    if recipe.is_one_hot:
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=training.label_smoothing)
    model.compile(make_optimizer(training, steps_per_epoch), loss, weighted_metrics=["accuracy"])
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
    validation = None
    if "validation" in splits:
        validation = held_out_batches(splits["validation"], one_hot=recipe.is_one_hot)
    average = WeightAverage(model, training.epochs - training.average_epochs, training.epochs)
    checkpoint.arrays = average.arrays
    history = checkpoint.restore()
    if training.linear_probe and not history:
        fit_head(model, splits["train"], recipe, seed)
    guard = DivergenceGuard(f"Lower `learning_rate` from {training.learning_rate}.")
    progress = [_Progress(training.epochs, verbose)] if verbose else []
    # One `fit` an epoch, so that a resumed run draws the batches of an unbroken one.
    for epoch in range(len(history), training.epochs):
        batches = splits["train"].batches(
            training.batch_size,
            shuffle=True,
            random_crop=data.random_crop,
            crop_size=data.crop_size,
            shift=data.shift,
            flip=data.flip,
            cutout=data.cutout,
            mixup=data.mixup,
            one_hot=recipe.is_one_hot,
            seed=seed,
            epoch=epoch,
            pad=has_strategy(),
            drop_remainder=training.drop_remainder,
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
        # A file or a pipe gets a line an epoch, since it would keep every drawing of a bar.
        self.run_params = {"epochs": epochs, "verbose": verbose if sys.stdout.isatty() else 2}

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
    # A module has one name, however it was installed: as tensorflow, tensorflow-tpu or another.
    modules = ["keras", keras.backend.backend(), "numpy"]
    return {
        "python": platform.python_version(),
        "keras-boostres": importlib.metadata.version("keras-boostres"),
        **{name: str(importlib.import_module(name).__version__) for name in modules},
    }


_BATCH_SIZE = 64


def held_out_batches(images: Images, *, one_hot: bool = False) -> Any:
    """Return batches to evaluate on. None is of one image, for which oneDNN is very slow."""
    pad = has_strategy() or len(images) % _BATCH_SIZE == 1
    return images.batches(_BATCH_SIZE, one_hot=one_hot, pad=pad)


class _ClassCounts(keras.Metric):
    """Counts the images of each class, and those that are predicted rightly.

    As a metric, it is summed over any replicas and workers.
    """

    def __init__(self, classes: int) -> None:
        super().__init__(name="accuracy")
        self.images = self.add_variable((classes,), "zeros", name="images")
        self.right = self.add_variable((classes,), "zeros", name="right")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels = ops.cast(ops.reshape(y_true, (-1,)), "int32")
        rows = ops.one_hot(labels, self.images.shape[0])
        if sample_weight is not None:  # only the rows that fill up a batch have weight 0
            rows = rows * ops.cast(ops.reshape(sample_weight, (-1, 1)) > 0, rows.dtype)
        is_right = ops.cast(ops.equal(ops.argmax(y_pred, -1), labels), rows.dtype)
        self.images.assign_add(ops.sum(rows, 0))
        self.right.assign_add(ops.sum(rows * is_right[:, None], 0))

    def result(self) -> Tensor:
        return ops.divide_no_nan(ops.sum(self.right), ops.sum(self.images))


def accuracies(model: keras.Model, splits: dict[str, Images]) -> dict[str, Any]:
    """Return a result's "accuracy" and "accuracy_by_class". This compiles the model anew."""
    overall, by_class = {}, {}
    counts = _ClassCounts(model.output_shape[-1])
    model.compile(loss="sparse_categorical_crossentropy", weighted_metrics=[counts])
    for split, images in splits.items():
        model.evaluate(held_out_batches(images), verbose=0)
        totals, rights = counts.images.numpy().tolist(), counts.right.numpy().tolist()
        overall[split] = sum(rights) / sum(totals)
        by_class[split] = {
            name: {"images": round(total), "accuracy": right / total}
            for name, total, right in zip(images.class_names, totals, rights, strict=False)
            if total
        }
    return {"accuracy": overall, "accuracy_by_class": by_class}
