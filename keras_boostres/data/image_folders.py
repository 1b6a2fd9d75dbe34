"""Which folders of an image set are splits, which are classes, and which are neither."""

import re
import unicodedata
import warnings
from pathlib import Path

import pandas as pd
from PIL import Image

_SPLIT_WORDS = {"train": "train(ing)?", "validation": "val(id(ation)?)?", "test": "test(ing)?"}
_NO_CLASS = re.compile(
    r"(un|no[ _-]?)(label+(ed|s)?|sorted|classified)|(to[ _-]?)?pred(ict)?", re.I
)


def folder_table(root: Path) -> pd.DataFrame:
    """Each image's file, class name and split. Images that have no class are named in a warning."""
    top = _unwrapped(root)
    folders = _folders(top)
    splits = {f: split for f in folders if (split := split_named(f.name))}
    # "train" may be a class; it is a split when it holds class folders.
    nested = {f: split for f, split in splits.items() if _folders(f) and not _images_in(f)}
    if "train" in nested.values() or (splits and len(splits) == len(folders)):
        classes = [(splits[f], each) for f in splits for each in _folders(_unwrapped(f))]
    else:
        is_split = {f for f in splits if splits[f] != "train" and not re.search(r"[\W_]", f.name)}
        classes = [("train", folder) for folder in folders if folder not in is_split]
    classes = [(split, f) for split, f in classes if not _NO_CLASS.fullmatch(f.name)]

    # Train/Cat and test/cat are one class. A split that has none of training's has no labels.
    trained = [f.name for split, f in classes if split == "train"]
    names = {_plain(name): name for name in trained} | {name: name for name in trained}
    labelled = {split for split, f in classes if not trained or _plain(f.name) in names}
    rows = [
        (file, names.get(folder.name) or names.get(_plain(folder.name), folder.name), split)
        for split, folder in classes
        if split in labelled
        for file in image_files(folder)
    ]
    if rows and (left := set(image_files(root)) - {file for file, _, _ in rows}):
        where = sorted({str(file.parent.relative_to(root)) for file in left})
        warnings.warn(f"Left out {len(left)} images with no class, in {where[:5]}.", stacklevel=3)
    return pd.DataFrame(rows, columns=["image", "label", "split"])


def split_named(name: str) -> str | None:
    """The split of a name such as Training, seg_test or val2017; a valley has none."""
    for split, word in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z]){word}(set|data|images)?(?![a-z])", name.lower()):
            return split
    return None


def image_files(folder: Path, pattern: str = "**/*") -> list[Path]:
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return [file for file in visible(folder, pattern) if file.suffix.lower() in suffixes]


def visible(folder: Path, pattern: str) -> list[Path]:
    hidden = (".", "__MACOSX", "@eaDir")
    found = sorted(folder.glob(pattern))
    return [p for p in found if not any(s.startswith(hidden) for s in p.relative_to(folder).parts)]


def _folders(folder: Path) -> list[Path]:
    """Those that hold images, at any depth."""
    return [child for child in visible(folder, "*") if child.is_dir() and image_files(child)]


def _images_in(folder: Path) -> list[Path]:
    return image_files(folder, "*")


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into one more folder."""
    inner = _folders(folder)
    if len(inner) != 1 or _images_in(inner[0]):
        return folder
    is_split = split_named(inner[0].name) and not split_named(folder.name)
    return folder if is_split else _unwrapped(inner[0])


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()
