"""Which files of a folder are images, and which of its folders are splits or classes."""

import collections
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from PIL import Image

_SPLIT_WORDS = {
    "train": "train(ing)?",
    "validation": "val(id(ation)?)?|dev(el(opment)?)?|eval(uation)?|h[oe]ld[ _-]?out",
    "test": "test(ing)?",
}
_NO_CLASS = re.compile(
    r"(un|no[ _-]?)(label+(ed|s)?|sorted|classified)|(to[ _-]?)?pred(ict)?", re.I
)
_HIDDEN = (".", "__MACOSX", "@eaDir")
# Files that often lie beside photographs, and that nobody takes for one.
_SIDECAR = re.compile(r".*\.(aae|csv|db|ini|jsonl?|md|parquet|txt|xml|xmp|ya?ml)|licen[cs]e", re.I)


def folder_table(root: Path) -> pd.DataFrame:
    """Return each image's file, class name and split. A warning names any that has no class."""
    files = image_files(root)
    tree = _Tree(root, files)
    classes = [(split, f) for split, f in tree.class_folders() if not _NO_CLASS.fullmatch(f.name)]

    # Train/Cat and test/cat are one class. A split that has none of training's has no labels.
    trained = [f.name for split, f in classes if split == "train"]
    names = {_plain(name): name for name in trained} | {name: name for name in trained}
    labelled = {split for split, f in classes if not trained or _plain(f.name) in names}
    rows = [
        (file, names.get(folder.name) or names.get(_plain(folder.name), folder.name), own_split)
        for split, folder in classes
        if split in labelled
        for own_split, file in tree.files_by_split(folder, split)
    ]
    if rows and (left := set(files) - {file for file, _, _ in rows}):
        where = sorted({str(file.parent.relative_to(root)) for file in left})
        warnings.warn(f"Left out {len(left)} images with no class, in {where[:5]}.", stacklevel=4)
    return pd.DataFrame(rows, columns=["image", "label", "split"])


def split_named(name: str) -> str | None:
    """Return the split of a name such as Training, seg_test or val2017. A valley has none."""
    for split, word in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({word})(set|data|images)?(?![a-z])", name.lower()):
            return split
    return None


def image_files(folder: Path) -> list[Path]:
    """Return the images at any depth, with a warning about files of no format that we can read."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    images: list[Path] = []
    others: list[Path] = []
    for file in visible_files(folder):
        if not _SIDECAR.fullmatch(file.name):
            is_image = file.suffix.lower() in suffixes or _has_image_header(file)
            (images if is_image else others).append(file)
    if others:
        warnings.warn(
            f"Left out {len(others)} files that are in no known image format, such as "
            f"{others[0]}. Convert any HEIC or raw photographs to JPEG.",
            stacklevel=5,
        )
    return images


def visible_files(folder: Path, ancestors: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield the files that are not hidden, in order, through any links that make no loop."""
    if (real := folder.resolve()) in ancestors:
        return
    for name in sorted(child.name for child in folder.iterdir()):
        if name.startswith(_HIDDEN):
            continue
        if (child := folder / name).is_dir():
            yield from visible_files(child, [*ancestors, real])
        else:
            yield child


class _Tree:
    """The folders under `root` that hold images, at any depth."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self.own_files: dict[Path, list[Path]] = collections.defaultdict(list)
        self.children: dict[Path, list[Path]] = collections.defaultdict(list)
        for file in files:
            self.own_files[file.parent].append(file)
        folders = {
            root / above
            for folder in self.own_files
            for above in (folder.relative_to(root), *folder.relative_to(root).parents)
        }
        for folder in sorted(folders - {root}):
            self.children[folder.parent].append(folder)

    def class_folders(self) -> list[tuple[str, Path]]:
        """Return each class's folder in each split."""
        folders = self.children[self._unwrapped(self.root)]
        splits = {f: split for f in folders if (split := split_named(f.name))}
        # "train" may be a class; it is a split when it holds class folders.
        nested = {f: s for f, s in splits.items() if self.children[f] and not self.own_files[f]}
        if "train" in nested.values() or (splits and len(splits) == len(folders)):
            return [(splits[f], each) for f in splits for each in self.children[self._unwrapped(f)]]
        is_split = {f for f in splits if splits[f] != "train" and not re.search(r"[\W_]", f.name)}
        return [("train", folder) for folder in folders if folder not in is_split]

    def files_by_split(self, folder: Path, split: str) -> Iterator[tuple[str, Path]]:
        """Yield a class's files. Its folder may be split in turn, into cat/train and cat/test."""
        inner = {child: split_named(child.name) for child in self.children[folder]}
        has_splits = split == "train" and bool(set(inner.values()) - {None, "train"})
        yield from ((split, file) for file in self.own_files[folder])
        for child, named in inner.items():
            yield from self.files_by_split(child, named if has_splits and named else split)

    def _unwrapped(self, folder: Path) -> Path:
        """An archive often unpacks into one more folder."""
        inner = self.children[folder]
        if len(inner) != 1 or self.own_files[inner[0]]:
            return folder
        is_split = split_named(inner[0].name) and not split_named(folder.name)
        return folder if is_split else self._unwrapped(inner[0])


def _has_image_header(file: Path) -> bool:
    try:
        with Image.open(file):
            return True
    except OSError:
        return False


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()
