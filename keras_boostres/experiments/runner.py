"""Runs a recipe: reads its images, trains its model, and records the result."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import platform
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import ops
from scipy.stats import binomtest

from keras_boostres import distribute, serving, zoo
from keras_boostres._backend import require_tensorflow
from keras_boostres._io import paths
from keras_boostres._io.files import check_writable, local_copy
from keras_boostres._typing import PathLike, Tensor
from keras_boostres.data import Images, read_images
from keras_boostres.distribute import staged_on_chief
from keras_boostres.experiments.recipe import Recipe
from keras_boostres.experiments.training import (
    Checkpoint,
    compile_for_recipe,
    held_out_batches,
    train_epochs,
)
from keras_boostres.layers.image_input import ImageInput, image_record, record_class_names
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

    A run resumes only with the same settings, images, labels and class names. To distribute it,
    call this function in a strategy's scope. Only the chief then writes files.

    Args:
        recipe: What `read_recipe` returned.
        folder: Gets `checkpoint.npz` after each epoch, and `model.keras` and `result.json` at the
            end.
        seed: Decides the first weights, the validation images and the augmentation.
        export: A path to which the trained model is exported, as by `kb.export`.
        verbose: 0 hides the progress bar.

    Returns:
        What `result.json` holds: the recipe, seed, versions, devices and history, and the
        accuracies, overall with a 95% interval and by class. After an export, the key "export" has
        its path.

    Example:
        ```py
        recipe = kb.experiments.read_recipe("digits")
        print(kb.experiments.run_recipe(recipe, "runs/digits")["accuracy"])
        ```
    """
    require_tensorflow("A recipe reads its images through tf.data, which")
    splits = _read_splits(recipe, seed)
    train = splits["train"]
    recipe = dataclasses.replace(recipe, training=recipe.training.lengthened_for(len(train)))
    if distribute.is_chief():
        check_writable(paths.join(folder, "checkpoint.npz"))
    # With `crop_size`, the model trains at one size and is validated at another, so it is built
    # with a free size. Its weights then go into a model of the images' own size.
    size = train.image_shape[:2] if recipe.data.crop_size is None else (None, None)
    model = _new_model(recipe, train, size, seed)
    compile_for_recipe(model, recipe, len(train))
    settings = {"recipe": dataclasses.asdict(recipe), "seed": seed}
    settings = json.loads(json.dumps(settings, default=os.fspath))
    checkpoint = Checkpoint(paths.join(folder, "checkpoint.npz"), model, settings, _digest(splits))
    history = train_epochs(model, recipe, splits, checkpoint, seed, verbose)
    if recipe.data.crop_size is not None:
        weights, model = model.get_weights(), _new_model(recipe, train, train.image_shape[:2], seed)
        model.set_weights(weights)
    record_class_names(model, train.class_names)
    with staged_on_chief(paths.join(folder, "model.keras")) as scratch:
        model.save(scratch)
    result = {
        **settings,
        **_accuracies(model, {name: splits[name] for name in _HELD_OUT if name in splits}),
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
    """Return the class names in the `result.json` beside a run's `model.keras`, if any."""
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
    """Return a hash of the data. It leaves out the test split, which is only scored."""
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


@contextlib.contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


class _ClassCounts(keras.Metric):
    """Counts the images of each class, and those that are predicted correctly.

    As a metric, it is summed over any replicas and workers.
    """

    def __init__(self, classes: int) -> None:
        super().__init__(name="accuracy")
        self.images = self.add_variable((classes,), "zeros", name="images")
        self.correct = self.add_variable((classes,), "zeros", name="correct")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels = ops.cast(ops.reshape(y_true, (-1,)), "int32")
        rows = ops.one_hot(labels, self.images.shape[0])
        if sample_weight is not None:  # only the rows that fill up a batch have weight 0
            rows = rows * ops.cast(ops.reshape(sample_weight, (-1, 1)) > 0, rows.dtype)
        is_correct = ops.cast(ops.equal(ops.argmax(y_pred, -1), labels), rows.dtype)
        self.images.assign_add(ops.sum(rows, 0))
        self.correct.assign_add(ops.sum(rows * is_correct[:, None], 0))

    def result(self) -> Tensor:
        return ops.divide_no_nan(ops.sum(self.correct), ops.sum(self.images))


def _accuracies(model: keras.Model, splits: dict[str, Images]) -> dict[str, Any]:
    """Return a result's entries on accuracy. This compiles the model anew."""
    overall, intervals, by_class = {}, {}, {}
    counts = _ClassCounts(model.output_shape[-1])
    model.compile(loss="sparse_categorical_crossentropy", weighted_metrics=[counts])
    for split, images in splits.items():
        model.evaluate(held_out_batches(images), verbose=0)
        totals, corrects = counts.images.numpy().tolist(), counts.correct.numpy().tolist()
        overall[split] = sum(corrects) / sum(totals)
        trials = images.count_photographs()
        interval = binomtest(round(overall[split] * trials), trials).proportion_ci(0.95)
        intervals[split] = [float(interval.low), float(interval.high)]
        by_class[split] = {
            name: {"images": round(total), "accuracy": correct / total}
            for name, total, correct in zip(images.class_names, totals, corrects, strict=False)
            if total
        }
    return {"accuracy": overall, "accuracy_interval": intervals, "accuracy_by_class": by_class}


def _versions() -> dict[str, str]:
    # A module has one name, however it was installed: as tensorflow, tensorflow-tpu or another.
    modules = ["keras", keras.backend.backend(), "numpy"]
    return {
        "python": platform.python_version(),
        "keras-boostres": importlib.metadata.version("keras-boostres"),
        **{name: str(importlib.import_module(name).__version__) for name in modules},
    }
