"""Applies a trained image model to files, for the commands that take folders of images."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_boostres._backend import require_tensorflow, tf
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._outputs import OutputMeaning, meaning_of
from keras_boostres._typing import PathLike
from keras_boostres.data import Images
from keras_boostres.data.image_copies import originals
from keras_boostres.data.image_files import Preparation
from keras_boostres.data.image_sources import read_splits, unlabelled_files
from keras_boostres.layers.image_input import image_record

_FILES_AT_ONCE = 32


def preparation_for(model: keras.Model) -> Preparation:
    """Return how the model's images are sized and cropped."""
    shape: Any = getattr(model, "input_shape", ())
    if not isinstance(shape, tuple) or len(shape) != 4 or shape[-1] not in (1, 3):
        raise ValueError(
            f"{model.name} is neither an estimator that was trained on a table, nor a model of "
            "grey or RGB images. Call it from Python."
        )
    record = image_record(model)
    return Preparation(shape[1:3], shape[3], record.crop, record.white)


def unlabelled_batches(
    model: keras.Model, source: PathLike, batch_size: int = _FILES_AT_ONCE
) -> "tf.data.Dataset":
    """Return each photograph of a folder or Parquet file once, as batches for `model`.

    The order is random, since folders are sorted by class, and is the same on every pass. For a
    model of free height or width, each batch is one image.
    """
    require_tensorflow("Decoding image files")
    from keras_boostres.data.image_batches import unlabelled_dataset

    _, files = unlabelled_files([source], preparation_for(model))
    rows = np.random.default_rng(0).permutation(np.unique(originals(files)))
    return unlabelled_dataset(files[rows], batch_size)


def label_images(
    model: keras.Model,
    paths: Sequence[PathLike],
    class_names: Sequence[str] | None,
    activation: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the columns of a few files at a time: their classes, or a regressor's predictions."""
    require_tensorflow("Decoding image files")
    from keras_boostres.data.image_batches import each_image, file_loader

    names, files = unlabelled_files(paths, preparation_for(model))
    meaning = meaning_of(model, activation)
    images = each_image(file_loader(files), files)
    batch_size = 1 if None in files.preparation.size else _FILES_AT_ONCE
    for start in range(0, len(files), batch_size):
        batch_names = names[start : start + batch_size]
        pixels = np.array([next(images) for _ in batch_names], "float32")
        outputs = in_chunks(model, pixels).astype("float32")
        if outputs.ndim != 2:
            raise ValueError(f"{model.name} gives no single row for an image. Call it from Python.")
        yield {"file": batch_names} | _columns(outputs, meaning, class_names)


def labelled_images(
    model: keras.Model, source: PathLike, class_names: Sequence[str] | None
) -> Images:
    """Return the labelled images of `source`, in the model's size and numbering of classes.

    They are those of the test split, or failing that the validation split, or the only one.
    """
    splits = read_splits(source, preparation_for(model))
    images = splits.get("test") or splits.get("validation") or next(iter(splits.values()))
    classes = max(model.output_shape[-1], 2)
    class_names = class_names or (images.class_names if len(images.class_names) == classes else [])
    numbers = {str(number): number for number in range(classes)}
    numbers |= {str(name).lower(): number for number, name in enumerate(class_names)}
    if unknown := [name for name in images.class_names if name.lower() not in numbers]:
        raise ValueError(
            f"{source} has the classes {unknown[:10]}, and the model has "
            f"{list(class_names)[:20] or f'0 to {classes - 1}'}."
        )
    labels = np.array([numbers[name.lower()] for name in images.class_names])[images.labels]
    shape = (*images.pixels.shape[:3], model.input_shape[-1])  # a grey set may meet an RGB model
    pixels = np.broadcast_to(images.pixels, shape).astype("float32")
    return Images(pixels, labels, class_names or list(numbers))


def _columns(
    outputs: np.ndarray, meaning: OutputMeaning | None, class_names: Sequence[str] | None
) -> dict[str, np.ndarray]:
    if meaning is None:
        if outputs.shape[1] == 1:
            return {"prediction": outputs[:, 0]}
        return {f"prediction_{unit}": values for unit, values in enumerate(outputs.T)}
    probabilities = keras.ops.convert_to_numpy(meaning.class_probabilities(outputs))
    names = np.array(class_names or range(probabilities.shape[1]))
    if meaning.activation == "sigmoid" and outputs.shape[1] > 1:  # each unit is a label of its own
        return {f"probability_{n}": each for n, each in zip(names, probabilities.T, strict=True)}
    return {"label": names[probabilities.argmax(axis=1)], "probability": probabilities.max(axis=1)}
