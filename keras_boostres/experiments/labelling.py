"""A trained image model, applied to files."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_boostres._utils.eager import in_chunks
from keras_boostres._utils.files import local_copy
from keras_boostres._utils.paths import join
from keras_boostres._utils.typing import PathLike
from keras_boostres.data import Images, read_images
from keras_boostres.data.image_decoding import decode_all
from keras_boostres.data.image_folders import image_files

_FILES_AT_ONCE = 256
_LUMA = [[0.299], [0.587], [0.114]]


def label_images(
    model: keras.Model, paths: Sequence[PathLike], class_names: Sequence[str] | None
) -> Iterator[pd.DataFrame]:
    """Each file's likeliest class and its probability. Images are resized to the model's input."""
    size = _image_shape(model)[:2]
    with contextlib.ExitStack() as copies:
        files = []  # each as the user would name it, and its local copy
        for path in paths:
            local = copies.enter_context(local_copy(path))
            for file in image_files(local) if local.is_dir() else [local]:
                files.append((str(join(path, *file.relative_to(local).parts)), file))
        if not files:
            raise ValueError(f"There is no image file in {', '.join(map(str, paths))}.")
        for start in range(0, len(files), _FILES_AT_ONCE):
            names, chunk = zip(*files[start : start + _FILES_AT_ONCE], strict=True)
            probabilities = in_chunks(model, _for_model(decode_all(chunk, size), model))
            best = probabilities.argmax(axis=1)
            labels = np.take(class_names, best) if class_names else best
            yield pd.DataFrame(
                {"file": names, "label": labels, "probability": probabilities.max(axis=1)}
            )


def labelled_images(
    model: keras.Model, source: PathLike, class_names: Sequence[str] | None
) -> Images:
    """The most held-out split of `source`, in the model's size and numbering of classes."""
    splits = read_images(source, size=_image_shape(model)[:2])
    images = splits.get("test") or splits.get("validation") or next(iter(splits.values()))
    classes = model.output_shape[-1]
    class_names = class_names or (images.class_names if len(images.class_names) == classes else [])
    numbers = {str(number): number for number in range(classes)}
    numbers |= {name.lower(): number for number, name in enumerate(class_names)}
    if unknown := [name for name in images.class_names if name.lower() not in numbers]:
        raise ValueError(
            f"{source} has the classes {unknown[:10]}, and the model has "
            f"{list(class_names)[:20] or f'0 to {classes - 1}'}."
        )
    labels = np.array([numbers[name.lower()] for name in images.class_names])[images.labels]
    return Images(_for_model(images.pixels, model), labels, class_names or list(numbers))


def _image_shape(model: keras.Model) -> tuple[int, int, int]:
    shape: Any = getattr(model, "input_shape", ())[1:]
    if len(shape) != 3 or None in shape or shape[-1] not in (1, 3):
        raise ValueError(
            f"{model.name} is neither an estimator that was trained on a table, nor a model of "
            "grey or RGB images of a fixed size. Call it from Python."
        )
    return shape


def _for_model(pixels: np.ndarray, model: keras.Model) -> np.ndarray:
    is_too_colourful = pixels.shape[-1] > _image_shape(model)[-1]
    return (pixels @ _LUMA if is_too_colourful else pixels).astype("float32")
