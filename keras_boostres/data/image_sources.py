"""Images from Parquet files, class folders, tensorflow-datasets and scikit-learn."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from keras_boostres._utils import paths
from keras_boostres._utils.files import local_copy
from keras_boostres._utils.typing import PathLike
from keras_boostres.data.image_decoding import allocate, decode, decode_all
from keras_boostres.data.image_folders import folder_table, split_named, visible
from keras_boostres.data.images import Images

_SPLITS = ("train", "validation", "test")


def read_images(
    source: PathLike, *, size: Sequence[int] | None = None, data_dir: PathLike | None = None
) -> dict[str, Images]:
    """Read a labelled image set into memory, up to 8 GiB a split once decoded.

    Args:
        source: A Parquet file, or a folder of them, with `image` (encoded bytes) and `label`
            columns; a folder of class folders; "digits", which ships with scikit-learn; or the
            name of a tensorflow-datasets set, which is downloaded unless it is in `data_dir`.
        size: `(height, width)` to resize to. Needed when sizes differ.
        data_dir: Where tensorflow-datasets keeps its sets.

    Returns:
        The images of each split: "train", and "validation" and "test" where there are any. A
        `split` column decides, or else the name of each Parquet file or top-level folder.

    Example:
        >>> kb.data.read_images("digits")["test"].pixels.shape
        (360, 8, 8, 1)
    """
    if source == "digits":
        return _digits(size)
    path = source if paths.is_remote(source) else Path(source).expanduser()
    if not paths.is_remote(path) and not paths.exists(path):
        return _read_tfds(str(source), size, data_dir)
    with local_copy(path) as root:
        files = [root] if root.is_file() else visible(root, "*.parquet")
        if files:
            table = _without_withheld(pd.concat(map(_parquet_table, files), ignore_index=True))
        else:
            table = folder_table(root)
        if table.empty:
            raise ValueError(f"{source} holds neither Parquet files nor class folders with images.")
        labels, class_names = _number_classes(table)
        pixels = decode_all(table["image"].tolist(), size)
    splits = table["split"].to_numpy()
    return {s: Images(pixels[splits == s], labels[splits == s], class_names) for s in set(splits)}


def _digits(size: Sequence[int] | None) -> dict[str, Images]:
    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype("uint8")[..., None]
    if size is not None:
        pixels = decode_all(list(pixels), size)[..., :1]
    train, test = Images(pixels, digits.target).split(0.2)
    return {"train": train, "test": test}


def _parquet_table(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path).rename(columns=lambda name: str(name).strip().lower())
    if not {"image", "label"} <= set(table) or table.empty:
        raise ValueError(
            f"{path} needs `image` and `label` columns and some rows. "
            f"It has {list(table)} and {len(table)} rows."
        )
    if "split" not in table:
        table["split"] = split_named(path.name) or "train"
    return table.assign(
        # Hugging Face stores {"bytes": ..., "path": ...}.
        image=[image["bytes"] if isinstance(image, dict) else image for image in table["image"]],
        split=[split_named(str(name)) or str(name) for name in table["split"]],
    )


def _without_withheld(table: pd.DataFrame) -> pd.DataFrame:
    """Sets withhold a label as -1, or leave a whole split's blank. -1 against 1 is two classes."""
    is_blank = table["label"].isna() | (table["label"].astype(str).str.strip() == "")
    withheld = is_blank.groupby(table["split"]).transform("all")
    if (is_blank & ~withheld).any() or withheld.all():
        raise ValueError(f"{is_blank.sum()} images have no label.")
    numbers = pd.to_numeric(table["label"], errors="coerce")
    if set(numbers[~withheld]) != {-1, 1}:
        withheld |= numbers == -1
    if withheld.any():
        splits = sorted(set(table["split"][withheld]))
        warnings.warn(f"Left out {withheld.sum()} images of {splits} with no label.", stacklevel=3)
    return table[~withheld]


def _number_classes(table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """In order of name, or of value if all are numbers: 2 comes before 10."""
    labels = table["label"]
    if labels.dtype.kind == "f" and (labels % 1 == 0).all():  # beside blanks that are gone
        labels = labels.astype(int)
    numbers = pd.to_numeric(labels, errors="coerce")
    are_numbers = numbers.notna().all() and numbers.nunique() == labels.nunique()
    keys = numbers if are_numbers else labels
    _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    return codes, [str(name) for name in table.get("label_name", labels).iloc[first_rows]]


def _read_tfds(
    name: str, size: Sequence[int] | None, data_dir: PathLike | None
) -> dict[str, Images]:
    import tensorflow_datasets as tfds

    # Asked for a name that it lacks, such as a mistyped path, tfds would search the network.
    base_name = re.split("[/:]", name)[0]
    is_stored = bool(base_name and data_dir and _has_finished_set(paths.join(data_dir, base_name)))
    if not is_stored and base_name not in tfds.list_builders(with_community_datasets=False):
        raise ValueError(
            f"{name!r} is not a file, a folder, 'digits' or a tensorflow-datasets name."
        )
    datasets, info = tfds.load(
        name, data_dir=data_dir and paths.join(data_dir), download=not is_stored, with_info=True
    )
    if not {"image", "label"} <= set(info.features):
        raise ValueError(f"{name!r} needs `image` and `label`. It has {list(info.features)}.")
    height, width, channels = info.features["image"].shape
    channels = 1 if channels in (1, 2) else 3  # without alpha
    if size is None and None in (height, width):
        raise ValueError(f"{name!r} has images of many sizes. Pass `size` as (height, width).")

    splits = {}
    for split in set(datasets) & set(_SPLITS):
        pixels = allocate(len(datasets[split]), (*(size or (height, width)), channels))
        labels = np.empty(len(pixels), int)
        for row, example in enumerate(datasets[split].as_numpy_iterator()):
            pixels[row] = decode(example["image"], size, f"image {row}")[..., :channels]
            labels[row] = example["label"]
        if (known := labels >= 0).any():  # a withheld label is -1
            names = getattr(info.features["label"], "names", None)
            splits[split] = Images(pixels if known.all() else pixels[known], labels[known], names)
    return splits


def _has_finished_set(folder: PathLike, depth: int = 2) -> bool:
    """A download fills a folder called `incomplete`, and gives it its version's name when done."""
    names = [name for name in paths.children(folder) if "incomplete" not in name]
    if "dataset_info.json" in names:
        return True
    return depth > 0 and any(_has_finished_set(paths.join(folder, n), depth - 1) for n in names)
