"""Images from Parquet files, class folders, tensorflow-datasets and scikit-learn."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

from keras_boostres._utils.typing import PathLike
from keras_boostres.data.image_decoding import allocate, decode, decode_all
from keras_boostres.data.images import Images

_SPLIT_NAME = re.compile(r"(train|val|test)", re.IGNORECASE)
_SPLITS = {"train": "train", "val": "validation", "test": "test"}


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
    path = Path(source).expanduser()
    if source == "digits":
        return _digits(size)
    if not path.exists():
        return _read_tfds(str(source), size, data_dir)
    parquet_files = [path] if path.is_file() else _visible(path, "*.parquet")
    table = pd.concat(map(_parquet_table, parquet_files)) if parquet_files else _folder_table(path)
    labels, class_names = _number_classes(table)
    pixels = decode_all(table["image"].tolist(), size)
    splits = table["split"].to_numpy()
    return {s: Images(pixels[splits == s], labels[splits == s], class_names) for s in set(splits)}


def image_files(folder: Path) -> list[Path]:
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return [file for file in _visible(folder, "**/*") if file.suffix.lower() in suffixes]


def _digits(size: Sequence[int] | None) -> dict[str, Images]:
    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype("uint8")[..., None]
    if size is not None:
        pixels = decode_all(list(pixels), size)[..., :1]
    train, test = Images(pixels, digits.target).split(0.2)
    return {"train": train, "test": test}


def _visible(folder: Path, pattern: str) -> list[Path]:
    paths = sorted(folder.glob(pattern))
    return [p for p in paths if not any(s.startswith(".") for s in p.relative_to(folder).parts)]


def _split_named(name: str) -> str | None:
    match = _SPLIT_NAME.match(name.strip())
    return _SPLITS[match[1].lower()] if match else None


def _parquet_table(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path).rename(columns=lambda name: str(name).strip().lower())
    if not {"image", "label"} <= set(table) or table.empty:
        raise ValueError(
            f"{path} needs `image` and `label` columns and some rows. "
            f"It has {list(table)} and {len(table)} rows."
        )
    if table["label"].isna().any():
        raise ValueError(f"{path} has {table['label'].isna().sum()} images without a label.")
    if "split" not in table:
        table["split"] = _split_named(path.name) or "train"
    return table.assign(
        # Hugging Face stores {"bytes": ..., "path": ...}.
        image=[image["bytes"] if isinstance(image, dict) else image for image in table["image"]],
        split=[_split_named(str(name)) or str(name) for name in table["split"]],
    )


def _folder_table(root: Path) -> pd.DataFrame:
    folders = _visible(root, "*/")
    # "train" and "test" could be classes; they are splits when they hold class folders.
    if folders and all(_split_named(f.name) and _visible(f, "*/") for f in folders):
        classes = [(_split_named(f.name), c) for f in folders for c in _visible(f, "*/")]
    else:
        classes = [("train", folder) for folder in folders]
    rows = [(file, folder.name, split) for split, folder in classes for file in image_files(folder)]
    if not rows:
        raise ValueError(f"{root} holds neither Parquet files nor class folders with images.")
    return pd.DataFrame(rows, columns=["image", "label", "split"])


def _number_classes(table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    _, first_rows, labels = np.unique(table["label"], return_index=True, return_inverse=True)
    names = table.get("label_name", table["label"]).iloc[first_rows]
    return labels, [str(name) for name in names]


def _read_tfds(
    name: str, size: Sequence[int] | None, data_dir: PathLike | None
) -> dict[str, Images]:
    import tensorflow_datasets as tfds

    # Asked for a name that it lacks, such as a mistyped path, tfds would search the network.
    base_name = re.split("[/:]", name)[0]
    is_stored = bool(base_name and data_dir and Path(data_dir, base_name).is_dir())
    if not is_stored and base_name not in tfds.list_builders(with_community_datasets=False):
        raise ValueError(
            f"{name!r} is not a file, a folder, 'digits' or a tensorflow-datasets name."
        )
    datasets, info = tfds.load(name, data_dir=data_dir, download=not is_stored, with_info=True)
    if not {"image", "label"} <= set(info.features):
        raise ValueError(f"{name!r} needs `image` and `label`. It has {list(info.features)}.")
    height, width, channels = info.features["image"].shape
    if size is None and None in (height, width):
        raise ValueError(f"{name!r} has images of many sizes. Pass `size` as (height, width).")

    splits = {}
    for split in set(datasets) & set(_SPLITS.values()):
        pixels = allocate(len(datasets[split]), (*(size or (height, width)), channels))
        labels = np.empty(len(pixels), int)
        for row, example in enumerate(datasets[split].as_numpy_iterator()):
            pixels[row] = decode(example["image"], size, f"image {row}")[..., :channels]
            labels[row] = example["label"]
        if labels.min() >= 0:  # withheld test labels are -1
            splits[split] = Images(pixels, labels, getattr(info.features["label"], "names", None))
    return splits
