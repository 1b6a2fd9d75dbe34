"""Loads a ResNet's trained weights: timm's, those that ship in `weights/`, or a user's own."""

import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from keras_boostres._io import paths
from keras_boostres._io.files import local_copy
from keras_boostres._typing import PathLike
from keras_boostres.layers.image_input import image_record, record_class_names
from keras_boostres.layers.residual import shrinkage_additions

SHIPPED = Path(__file__).parent / "weights"
CIFAR10_SIZE = (32, 32)
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905

# The hub's client makes no request for a commit that it has in its cache.
_TIMM_COMMITS = {
    "resnet18": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet50": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_TIMM_FILE = "model.safetensors"
_TIMM_CROP = 0.95
# Patterns that turn the name of one of timm's layers, and of one of its weights, into ours.
_TIMM_NAMES = {
    r"^conv1\.": "stem_conv.",
    r"^bn1\.": "stem_norm.",
    r"^fc\.": "head.",
    r"\.downsample\.0": ".shortcut",
    r"\.downsample\.1": ".shortcut_norm",
    r"\.bn(\d)": r".\1_norm",
    r"norm\.weight": "norm.gamma",
    r"norm\.bias": "norm.beta",
    r"weight$": "kernel",
    r"running_mean": "moving_mean",
    r"running_var": "moving_variance",
}


def shipped_files(dataset: str) -> dict[str, Path]:
    """Return the weights file of each model that ships with weights for `dataset`."""
    return {file.name.split(".")[0]: file for file in sorted(SHIPPED.glob(f"*.{dataset}.npz"))}


def named_weights(model: keras.Model) -> Iterator[tuple[str, keras.Variable]]:
    """Yield the model's weights with the keys that they have in a shipped file."""
    for layer in model.layers:
        for weight in layer.weights:
            yield f"{layer.name}.{weight.name}", weight


def required_size(options: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the size that the model must resize its inputs to, if there is one.

    The CIFAR-10 classifiers are accurate only on images of their own size. With a new head, or with
    none, the network is a start for training at any size.
    """
    keeps_head = options["include_top"] and options["num_classes"] == len(CIFAR10_CLASSES)
    is_other_size = tuple(options["input_shape"][:2]) != CIFAR10_SIZE
    return (
        CIFAR10_SIZE if options["weights"] == "cifar10" and keeps_head and is_other_size else None
    )


def load_weights(
    model: keras.Model, weights: PathLike, architecture: str, *, is_imagenet: bool
) -> None:
    """Load whatever a ResNet builder's `weights` option names."""
    if weights == "cifar10":
        _load_cifar10(model, architecture)
    elif is_imagenet and weights == "imagenet":
        _load_timm(model, _downloaded(architecture.split("_")[0]))
    elif is_imagenet and (paths.is_folder(weights) or Path(weights).suffix == ".safetensors"):
        path = paths.join(weights, _TIMM_FILE) if paths.is_folder(weights) else weights
        with local_copy(path) as file:
            _load_timm(model, file)
    elif paths.exists(weights) and not paths.is_folder(weights):
        with local_copy(weights) as file:
            _load_own(model, file)
    else:
        named = f"'imagenet', a folder with timm's {_TIMM_FILE}" if is_imagenet else "'cifar10'"
        hint = " The resnet18 and resnet50 builders have those." if weights == "imagenet" else ""
        raise ValueError(
            f"`weights` must be None, {named} or the path of a .weights.h5 or .keras file. "
            f"Received: weights={weights!r}.{hint}"
        )


def _load_cifar10(model: keras.Model, architecture: str) -> None:
    files = shipped_files("cifar10")
    if architecture not in files:
        raise ValueError(f"'cifar10' weights exist for {list(files)}. Received: {architecture}.")
    with np.load(files[architecture]) as stored:
        if _assign(model, stored, "'cifar10' weights"):
            record_class_names(model, CIFAR10_CLASSES)


def _downloaded(network: str) -> Path:
    import huggingface_hub

    repository, commit = f"timm/{network}.a1_in1k", _TIMM_COMMITS[network]
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _TIMM_FILE, revision=commit))
    except Exception as error:  # the errors of its HTTP and storage clients have no common class
        raise OSError(
            f"Cannot download {repository} from the Hugging Face hub. Without a network, give "
            f"`weights` a folder that holds its {_TIMM_FILE}. The cause: {error}"
        ) from error


def _load_timm(model: keras.Model, file: Path) -> None:
    import safetensors.numpy

    try:
        arrays = safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot read {file}: {error}") from error
    # PyTorch's kernels are (outputs, inputs, height, width) and (outputs, inputs).
    stored = {
        _our_key(key): values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T
        for key, values in arrays.items()
        if not key.endswith("num_batches_tracked")
    }
    has_head = _assign(model, stored, f"The weights in {file}")
    own = dict(named_weights(model))
    if extra := [key for key in stored if key not in own and not key.startswith("head.")]:
        raise ValueError(f"{file} is of a larger network than {model.name}: it has {extra[0]}.")
    names = (SHIPPED / "imagenet_classes.txt").read_text(encoding="utf-8").splitlines()
    if has_head and len(stored["head.bias"]) == len(names):
        record_class_names(model, names)
        image_record(model).crop = _TIMM_CROP


def _our_key(key: str) -> str:
    """Translate a key such as layer2.0.bn1.weight into stack2_block1_1_norm.gamma."""
    for pattern, replacement in _TIMM_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return re.sub(r"^layer(\d)\.(\d+)\.", lambda at: f"stack{at[1]}_block{int(at[2]) + 1}_", key)


def _assign(model: keras.Model, stored: Mapping[str, np.ndarray], source: str) -> bool:
    """Assign weights by name, and return whether the stored head suited the model too."""
    _check_etas(model, {1.0})
    has_head = False
    for key, weight in named_weights(model):
        if key in stored and stored[key].shape == weight.shape:
            weight.assign(stored[key])
            has_head |= key == "head.kernel"
        # Other classes get a fresh head to fine-tune, and a plain network's thetas are 0.
        elif not (key.startswith("head.") or key.endswith(".theta")):
            raise ValueError(
                f"{source} need 3 channels, their own depth, and neither `block` nor `max_norm`. "
                f"They have nothing for {key}, of shape {weight.shape}."
            )
    return has_head


def _load_own(model: keras.Model, file: Path) -> None:
    if not zipfile.is_zipfile(file):
        return _load_h5(model, file, file.name)
    # Keras can skip a layer only in a file of weights alone.
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
        layers = json.loads(archive.read("config.json"))["config"].get("layers", [])
        _check_etas(model, {layer["config"].get("eta") for layer in layers} - {None})
        _load_h5(model, Path(archive.extract("model.weights.h5", folder)), file.name)


def _load_h5(model: keras.Model, file: Path, name: str) -> None:
    """Load a file of weights. If its head has another shape, the model keeps a new one."""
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
    if not thetas:  # ordinary additions take whole steps
        _check_etas(model, {1.0})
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
            warnings.warn(f"{name} has another head, so {model.name} gets a new one.", stacklevel=6)


def _check_etas(model: keras.Model, trained: set[float]) -> None:
    """Refuse weights that were trained with other step sizes than the model has."""
    etas = {addition.eta for addition in shrinkage_additions(model)}
    if etas and trained and etas != trained:
        raise ValueError(
            f"These weights were trained with eta={max(trained)}, and compute something else with "
            f"another. Received: eta={max(etas)}."
        )
