"""Trained weights: a user's file, or those that ship in `zoo/weights`."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from keras_boostres._utils import paths
from keras_boostres._utils.files import local_copy
from keras_boostres._utils.typing import PathLike

SHIPPED = Path(__file__).parent / "weights"
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905


def shipped_files(dataset: str) -> dict[str, Path]:
    """The file of each model that has weights for `dataset`."""
    return {file.name.split(".")[0]: file for file in sorted(SHIPPED.glob(f"*.{dataset}.npz"))}


def named_weights(model: keras.Model) -> Iterator[tuple[str, keras.Variable]]:
    """The model's weights under the keys of a shipped file."""
    for layer in model.layers:
        for weight in layer.weights:
            yield f"{layer.name}.{weight.name}", weight


def load_weights(model: keras.Model, weights: PathLike) -> None:
    if weights == "cifar10":
        _load_shipped(model, "cifar10")
    elif paths.exists(weights) and not paths.is_folder(weights):
        with local_copy(weights) as file:
            model.load_weights(file)
    else:
        raise ValueError(
            "`weights` must be None, 'cifar10' or the path of a .weights.h5 or .keras file. "
            f"Received: weights={weights!r}."
        )


def _load_shipped(model: keras.Model, dataset: str) -> None:
    files = shipped_files(dataset)
    if model.name not in files:
        raise ValueError(f"{dataset!r} weights exist for {list(files)}. Received: {model.name}.")
    with np.load(files[model.name]) as stored:
        for key, weight in named_weights(model):
            if key in stored and stored[key].shape == weight.shape:
                weight.assign(stored[key])
            elif not key.startswith("head."):  # other classes get a fresh head to fine-tune
                raise ValueError(
                    f"{dataset!r} weights need 3 channels and neither `block` nor `max_norm`. "
                    f"They have nothing for {key}, of shape {weight.shape}."
                )
