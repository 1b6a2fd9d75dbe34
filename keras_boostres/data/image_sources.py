"""Finds labelled images in class folders, Parquet files, tensorflow-datasets and scikit-learn."""

import contextlib
import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from PIL import Image
from sklearn.datasets import load_digits

from keras_boostres._backend import require_tensorflow
from keras_boostres._io import paths
from keras_boostres._typing import PathLike
from keras_boostres.data.image_copies import originals
from keras_boostres.data.image_files import (
    ImageFiles,
    LabelledFile,
    Preparation,
    Scratch,
    checked_files,
    encoded,
)
from keras_boostres.data.image_folders import image_files, read_folders, split_named, visible_files
from keras_boostres.data.images import Images

_PARQUET_ROWS_AT_ONCE = 64


def read_images(
    source: PathLike,
    *,
    size: Sequence[int] | None = None,
    crop: float | None = None,
    data_dir: PathLike | None = None,
) -> dict[str, Images]:
    """Find and check a labelled image set of any size. Its images are decoded as they are used.

    Args:
        source: A Parquet file, or a folder of them, with `image` (encoded bytes) and `label`
            columns; a folder of class folders; "digits", which ships with scikit-learn; or the
            name of a tensorflow-datasets set, which is downloaded unless it is in `data_dir`.
        size: The `(height, width)` to resize to. It is needed when the images' sizes differ.
        crop: None stretches each image to `size`. 1 keeps its proportions, and takes the largest
            central box of that shape; 0.95 takes that share of the box's sides.
        data_dir: Where tensorflow-datasets keeps its sets.

    Returns:
        The images of each split: "train", and "validation" and "test" where there are any. A
        `split` column decides, or else the name of each Parquet file or top-level folder. A
        held-out image that has a copy in training is left out, except in tensorflow-datasets.

    Example:
        >>> kb.data.read_images("digits")["test"].pixels.shape
        (360, 8, 8, 1)
    """
    if crop is not None and size is None:
        raise ValueError(f"`crop` needs a `size`. Received: crop={crop}.")
    preparation = Preparation((None, None) if size is None else np.ravel(size).tolist(), crop=crop)
    return read_splits(source, preparation, data_dir)


def read_splits(
    source: PathLike, preparation: Preparation, data_dir: PathLike | None = None
) -> dict[str, Images]:
    """Do what `read_images` does. A data set that is known to be grey gets one channel."""
    if source == "digits":
        return _digits(preparation)
    scratch = Scratch()
    class_names: list[str] | None
    is_users_own = paths.is_remote(source) or Path(source).expanduser().exists()
    if is_users_own:
        root = scratch.local_copy(source if paths.is_remote(source) else Path(source).expanduser())
        rows = _read_parquet(root, scratch) or read_folders(root)
        if not rows:
            raise ValueError(f"{source} holds neither Parquet files nor class folders with images.")
        labels, class_names = _number_classes(rows)
    else:
        rows, class_names, is_grey = _read_tfds(str(source), data_dir, scratch)
        labels = np.array([int(row.label) for row in rows])
        preparation = dataclasses.replace(preparation, channels=1) if is_grey else preparation
    files = checked_files([row.path for row in rows], preparation, scratch)
    splits = np.array([row.split for row in rows], object)
    # A published set stays as it is, so that its scores compare with other people's.
    is_kept = ~_is_leaked(files, splits) if is_users_own else True
    parts = {split: is_kept & (splits == split) for split in sorted(set(splits))}
    return {s: Images(files[at], labels[at], class_names) for s, at in parts.items() if at.any()}


def unlabelled_files(
    sources: Sequence[PathLike], preparation: Preparation
) -> tuple[list[str], ImageFiles]:
    """Return every image in these files, folders and Parquet files, and a name for each."""
    scratch, names, files = Scratch(), [], []
    for source in sources:
        root = scratch.local_copy(source)
        for file in (image_files(root) or _parquet_files(root)) if root.is_dir() else [root]:
            name = str(paths.join(source, *file.relative_to(root).parts))
            if file.suffix.lower() == ".parquet":
                rows = _parquet_rows(file, scratch, ["image"])
                names += [f"{name}:{row}" for row in range(len(rows))]
                files += [row.path for row in rows]
            else:
                names.append(name)
                files.append(file)
    if not files:
        raise ValueError(f"There is no image file in {', '.join(map(str, sources))}.")
    return names, checked_files(files, preparation, scratch, one_size=False)


def _is_leaked(files: ImageFiles, splits: np.ndarray) -> np.ndarray:
    """Return which images are held out and have a copy in training, and warn of them."""
    is_trained = splits == "train"
    if is_trained.all() or not is_trained.any():
        return np.zeros(len(splits), bool)
    photographs = originals(files)
    is_leaked = ~is_trained & np.isin(photographs, photographs[is_trained])
    if is_leaked.any():
        warnings.warn(
            f"Left out {is_leaked.sum()} images of {sorted(set(splits[is_leaked]))} that have a "
            "copy in training.",
            stacklevel=4,
        )
    return is_leaked


def _digits(preparation: Preparation) -> dict[str, Images]:
    digits = load_digits()
    pixels: Any = np.round(digits.images * 255 / 16).astype("uint8")
    if None not in preparation.size:
        scratch = Scratch()
        files = [scratch.write(_as_tiff(image)) for image in pixels]
        pixels = checked_files(files, dataclasses.replace(preparation, channels=1), scratch)
    train, test = Images(pixels, digits.target).split(0.2)
    return {"train": train, "test": test}


def _as_tiff(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    return encoded(image, "tiff")


def _parquet_files(folder: Path) -> list[Path]:
    return [file for file in visible_files(folder) if file.suffix.lower() == ".parquet"]


def _read_parquet(root: Path, scratch: Scratch) -> list[LabelledFile]:
    """Return the labelled rows of all Parquet files, or none for a folder with no such images."""
    files = [root] if root.is_file() else _parquet_files(root)
    if root.is_dir() and not any(f.parent == root or "image" in _columns_of(f) for f in files):
        return []
    # The nearest name decides: data/test-00000.parquet, or test/00000.parquet.
    names = [reversed(file.relative_to(root).parts or [file.name]) for file in files]
    splits = [next(filter(None, map(split_named, parts)), None) for parts in names]
    rows = []
    for file, split in zip(files, splits, strict=True):
        own = _parquet_rows(file, scratch, ["image", "label"])
        if "split" in _columns_of(file):
            if blanks := sum(not row.split for row in own):
                raise ValueError(f"{blanks} images of {file} have no `split`.")
            rows += [row._replace(split=split_named(row.split) or row.split) for row in own]
        elif split is None and "train" in splits:
            raise ValueError(
                f"{file} lies beside the training files, and is named for no split. Put train, "
                "validation or test in its name, give it a `split` column, or move it."
            )
        else:
            rows += [row._replace(split=split or "train") for row in own]
    return _without_unlabelled(rows)


def _columns_of(file: Path) -> dict[str, str]:
    """Return a Parquet file's column names, by their lower-case forms."""
    return {name.strip().lower(): name for name in pyarrow.parquet.read_schema(file).names}


def _parquet_rows(path: Path, scratch: Scratch, required: list[str]) -> list[LabelledFile]:
    """Read a few rows at a time, and move each image into a file, where tf.data can reach it."""
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = _columns_of(path)
        if not set(required) <= set(columns) or not file.metadata.num_rows:
            raise ValueError(
                f"{path} needs the columns {required} and some rows. "
                f"It has {list(columns)} and {file.metadata.num_rows} rows."
            )
        rows: list[LabelledFile] = []
        wanted = ["image", "label", "split", "label_name"]
        present = [columns[name] for name in wanted if name in columns]
        for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=present):
            for cells in batch.to_pylist():
                image, *texts = (cells.get(columns.get(name)) for name in wanted)
                # Hugging Face stores {"bytes": ..., "path": ...}.
                content = image.get("bytes") if isinstance(image, dict) else image
                if not isinstance(content, bytes):
                    raise ValueError(f"Row {len(rows)} of {path} holds no image's bytes.")
                rows.append(LabelledFile(scratch.write(content), *map(_as_text, texts)))
    return rows


def _as_text(cell: object) -> str:
    if isinstance(cell, float):  # blank cells make a column's integers floats
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    return str(cell) if cell is not None and str(cell).strip() else ""


def _without_unlabelled(rows: list[LabelledFile]) -> list[LabelledFile]:
    """Drop the rows of a blank split, and those labelled -1 unless the classes are -1 and 1."""
    labelled_splits = {row.split for row in rows if row.label}
    blanks = [row for row in rows if not row.label]
    if not labelled_splits or any(row.split in labelled_splits for row in blanks):
        raise ValueError(f"{len(blanks)} images have no label.")
    no_labels = [""] if {row.label for row in rows} - {""} == {"-1", "1"} else ["", "-1"]
    if left := [row.split for row in rows if row.label in no_labels]:
        message = f"Left out {len(left)} images of {sorted(set(left))} with no label."
        warnings.warn(message, stacklevel=5)
    return [row for row in rows if row.label not in no_labels]


def _number_classes(rows: list[LabelledFile]) -> tuple[np.ndarray, list[str]]:
    """Return the rows' class numbers and the names, sorted as numbers if they all are."""
    labels = sorted({row.label for row in rows})
    with contextlib.suppress(ValueError):
        if len(set(map(float, labels))) == len(labels):
            labels.sort(key=float)
    named = {(row.label, row.label_name) for row in rows if row.label_name}
    if len(names := dict(named)) < len(named):
        raise ValueError("One `label` has several values of `label_name`, so its class is unclear.")
    numbers = {label: number for number, label in enumerate(labels)}
    return np.array([numbers[row.label] for row in rows]), [names.get(n, n) for n in labels]


def _read_tfds(
    name: str, data_dir: PathLike | None, scratch: Scratch
) -> tuple[list[LabelledFile], list[str] | None, bool]:
    """Return a set's files, its class names, and whether it is grey."""
    require_tensorflow(f"There is no file or folder {name!r}, and tensorflow-datasets")
    import tensorflow_datasets as tfds

    # Asked for a name that it lacks, such as a mistyped path, tfds would search the network.
    parts = re.split("[/:]", name)  # the set, and any config and version
    is_known = parts[0] in tfds.list_builders(with_community_datasets=False)
    folder = paths.join(data_dir, *parts) if data_dir and parts[0] else None
    if not (is_known or (folder and _has_finished_set(folder, depth=2))):
        raise ValueError(
            f"{name!r} is not a file, a folder, 'digits' or a tensorflow-datasets name."
        )
    # One config may be stored while another is not. tfds fetches no set that it has already.
    download = is_known and not (folder and _has_finished_set(folder, depth=1))
    load = functools.partial(tfds.load, name, data_dir=data_dir and paths.join(data_dir))
    datasets, info = load(download=download, with_info=True)
    if not {"image", "label"} <= set(info.features):
        raise ValueError(f"{name!r} needs `image` and `label`. It has {list(info.features)}.")
    image = info.features["image"]
    # Floats are stored in an encoding that only tfds can read.
    is_encoded = isinstance(image, tfds.features.Image) and np.dtype(image.np_dtype).kind == "u"
    if is_encoded:
        datasets = load(download=False, decoders={"image": tfds.decode.SkipDecoding()})

    # Of several splits of one kind, such as test and test_v2, the shortest name is the main one.
    splits = {split_named(own): own for own in sorted(datasets, key=len, reverse=True)}
    splits.pop(None, None)
    if others := sorted(set(datasets) - set(splits.values())):
        warnings.warn(f"Left out the splits {others} of {name!r}.", stacklevel=4)
    rows = []
    for split, own in splits.items():
        for row in datasets[own].as_numpy_iterator():
            file = scratch.write(row["image"] if is_encoded else _as_tiff(row["image"]))
            rows.append(LabelledFile(file, str(row["label"]), str(split)))
    class_names = getattr(info.features["label"], "names", None)
    return _without_unlabelled(rows), class_names, image.shape[-1] in (1, 2)


def _has_finished_set(folder: PathLike, depth: int) -> bool:
    """Return whether a download has finished here. Until then its folder is `incomplete`."""
    names = [name for name in paths.children(folder) if "incomplete" not in name]
    if "dataset_info.json" in names:
        return True
    return depth > 0 and any(_has_finished_set(paths.join(folder, n), depth - 1) for n in names)
