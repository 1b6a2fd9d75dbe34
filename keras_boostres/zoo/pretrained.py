"""Trained weights: a user's file, or those that ship in `zoo/weights`."""

import json
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras
import numpy as np

from keras_boostres._utils import paths
from keras_boostres._utils.files import local_copy
from keras_boostres._utils.typing import PathLike
from keras_boostres.layers.shrinkage_add import shrinkage_additions

SHIPPED = Path(__file__).parent / "weights"
CIFAR10_SIZE = (32, 32)
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905


def shipped_files(dataset: str) -> dict[str, Path]:
    """The file of each model that has weights for `dataset`."""
    return {file.name.split(".")[0]: file for file in sorted(SHIPPED.glob(f"*.{dataset}.npz"))}


def named_weights(model: keras.Model) -> Iterator[tuple[str, keras.Variable]]:
    """The model's weights under the keys of a shipped file."""
    for layer in model.layers:
        for weight in layer.weights:
            yield f"{layer.name}.{weight.name}", weight


def load_weights(model: keras.Model, weights: PathLike, architecture: str) -> None:
    if weights == "cifar10":
        _load_cifar10(model, architecture)
    elif paths.exists(weights) and not paths.is_folder(weights):
        with local_copy(weights) as file:
            _load_own(model, file)
    else:
        raise ValueError(
            "`weights` must be None, 'cifar10' or the path of a .weights.h5 or .keras file. "
            f"Received: weights={weights!r}."
        )


def _load_cifar10(model: keras.Model, architecture: str) -> None:
    files = shipped_files("cifar10")
    if architecture not in files:
        raise ValueError(f"'cifar10' weights exist for {list(files)}. Received: {architecture}.")
    _check_etas(model, {1.0})
    if model.input_shape[1:3] not in (CIFAR10_SIZE, (None, None)):
        warnings.warn(
            f"'cifar10' weights were trained on images of size {CIFAR10_SIZE}, and are far less "
            f"accurate on {model.input_shape[1:3]}. Resize the images, or fine-tune.",
            stacklevel=4,
        )
    with np.load(files[architecture]) as stored:
        for key, weight in named_weights(model):
            if key in stored and stored[key].shape == weight.shape:
                weight.assign(stored[key])
                if key == "head.kernel":
                    model.class_names = tuple(CIFAR10_CLASSES)
            elif not key.startswith("head."):  # other classes get a fresh head to fine-tune
                raise ValueError(
                    "'cifar10' weights need 3 channels and neither `block` nor `max_norm`. "
                    f"They have nothing for {key}, of shape {weight.shape}."
                )


def _load_own(model: keras.Model, file: Path) -> None:
    if not zipfile.is_zipfile(file):
        return _load_h5(model, file, file.name)
    # Keras can skip a layer only in a file of weights alone.
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
        layers = json.loads(archive.read("config.json"))["config"].get("layers", [])
        _check_etas(model, {layer["config"].get("eta") for layer in layers} - {None})
        _load_h5(model, Path(archive.extract("model.weights.h5", folder)), file.name)


def _load_h5(model: keras.Model, file: Path, name: str) -> None:
    with h5py.File(file, "r") as stored:
        layers = stored.get("layers", {})
        thetas = sum(key.startswith("shrinkage_add") for key in layers)
        # Keras files a layer under its class, and the shared variant's head has another.
        stored_head = [
            values[()]
            for layer in layers.values()
            if layer["vars"].attrs.get("name") == "head"
            for values in layer["vars"].values()
        ]
    # Keras would pass over whatever the file has and the model lacks.
    if thetas > (own := len(shrinkage_additions(model))):
        raise ValueError(
            f"{name} has {thetas} thetas, and {model.name} has {own}. "
            "Choose the variant and depth that it was trained with."
        )
    heads = [layer for layer in model.layers if layer.name == "head"]
    with warnings.catch_warnings():
        # Variants differ in their graphs' depth, under which Keras stores no weight.
        warnings.filterwarnings("ignore", "Skipping nested container at '_operations_by_depth")
        try:
            model.load_weights(file)
            return
        except ValueError:
            model.load_weights(file, objects_to_skip=heads)
    for head in heads:
        if [values.shape for values in stored_head] == [w.shape for w in head.weights]:
            head.set_weights(stored_head)
        else:
            warnings.warn(f"{name} has another head, so {model.name} gets a new one.", stacklevel=5)


def _check_etas(model: keras.Model, trained: set[float]) -> None:
    etas = {addition.eta for addition in shrinkage_additions(model)}
    if etas and trained and etas != trained:
        raise ValueError(
            f"These weights were trained with eta={max(trained)}, and compute something else with "
            f"another. Received: eta={max(etas)}."
        )
