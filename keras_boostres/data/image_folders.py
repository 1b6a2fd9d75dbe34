"""Finds the images under a folder, and reads their classes and splits from the folders' names.

A name alone makes no split, since `valid` and `freight train` are also classes. The folder must
hold class folders, or lie in one.
"""

import collections
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from keras_boostres.data.image_files import LabelledFile

_SPLIT_WORDS = {
    "train": "train(ing)?",
    "validation": "val(id(ation)?)?|dev(el(opment)?)?|eval(uation)?|h[oe]ld[ _-]?out",
    "test": "test(ing)?",
}
_ANY_SPLIT_WORD = "|".join(_SPLIT_WORDS.values())
_NO_CLASS = re.compile(
    r"(un|no[ _-]?)(label+(ed|s)?|sorted|classified)|(to[ _-]?)?pred(ict)?", re.I
)
_HIDDEN = (".", "__MACOSX", "@eaDir")
# Files that often lie beside photographs, and that nobody takes for one.
_SIDECAR = re.compile(r".*\.(aae|csv|db|ini|jsonl?|md|parquet|txt|xml|xmp|ya?ml)|licen[cs]e", re.I)


def read_folders(root: Path) -> list[LabelledFile]:
    """Return each image's file, class name and split. A warning names any that has no class."""
    files = image_files(root)
    tree = _FolderTree(root, files)
    classes = tree.class_folders()

    # Train/Cat and test/cat are one class. A split that has none of training's has no labels.
    trained = {folder.name for split, folder in classes if split == "train"}
    spellings = {_normalised(name): name for name in sorted(trained)}
    labelled = {split for split, f in classes if not trained or _normalised(f.name) in spellings}
    rows = []
    for split, folder in classes:
        name = folder.name
        label = name if name in trained else spellings.get(_normalised(name), name)
        if split in labelled:
            rows += [LabelledFile(f, label, own) for own, f in tree.files_by_split(folder, split)]
    if rows and (left := set(files) - {row.path for row in rows}):
        where = sorted({str(file.parent.relative_to(root)) for file in left})
        warnings.warn(f"Left out {len(left)} images with no class, in {where[:5]}.", stacklevel=4)
    return rows


def split_named(name: str) -> str | None:
    """Return the split that a word of this name stands for, as in seg_train or Testing Set."""
    for split, word in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({word})(set|data|images)?(?![a-z])", name.lower()):
            return split
    return None


def image_files(folder: Path) -> list[Path]:
    """Return the images at any depth, with a warning about files of no format that we can read."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = [file for file in visible_files(folder) if not _SIDECAR.fullmatch(file.name)]
    images = [file for file in files if file.suffix.lower() in suffixes or _has_image_header(file)]
    if others := set(files) - set(images):
        warnings.warn(
            f"Left out {len(others)} files that are in no known image format, such as "
            f"{min(others)}. Convert any HEIC or raw photographs to JPEG.",
            stacklevel=5,
        )
    return images


def visible_files(folder: Path, ancestors: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield the files that are not hidden, in order, through any links that make no loop."""
    if (real := folder.resolve()) in ancestors:
        return
    for child in sorted(folder.iterdir()):
        if not child.name.startswith(_HIDDEN):
            yield from visible_files(child, [*ancestors, real]) if child.is_dir() else [child]


class _FolderTree:
    """The folders under `root` that hold images, at any depth."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self.own_files: dict[Path, list[Path]] = collections.defaultdict(list)
        self.children: dict[Path, list[Path]] = collections.defaultdict(list)
        for file in files:
            self.own_files[file.parent].append(file)
        folders = {above for own in self.own_files for above in (own, *own.parents)}
        for folder in sorted(folders - {root, *root.parents}):
            self.children[folder.parent].append(folder)

    def class_folders(self) -> list[tuple[str, Path]]:
        """Return each class's split and folder."""
        top = self._unwrapped(self.root)
        folders = self._labelled(top)
        named = {folder: split for folder in folders if (split := split_named(folder.name))}
        if self._are_splits(top, named):
            return [(split, each) for f, split in named.items() for each in self._classes_in(f)]
        if top != self.root and _qualifier(top) == "":
            return [(split_named(top.name) or "train", folder) for folder in folders]

        # These are classes, perhaps with a folder of held-out or unlabelled images among them.
        held_out = []
        for folder, split in named.items():
            inner = self._classes_in(folder)
            is_bare = _qualifier(folder) == ""
            if split == "train":
                if is_bare and not self.own_files[folder] and not _are_named_as_splits(inner):
                    raise ValueError(
                        f"{folder} may be a class, or the training split. If it is a class, move "
                        "it and the other classes into a new folder named train. If it is the "
                        "split, give its path, or move the folders that lie beside it."
                    )
            elif _share_a_name(inner, folders) or (split == "test" and is_bare and folders[2:]):
                folders.remove(folder)
                held_out += [(split, each) for each in inner]
        return [("train", folder) for folder in folders] + held_out

    def files_by_split(self, folder: Path, split: str) -> Iterator[tuple[str, Path]]:
        """Yield a class's files. Its folder may be split in turn, into cat/train and cat/test."""
        inner = {child: split_named(child.name) for child in self.children[folder]}
        has_splits = "train" in inner.values() or _are_named_as_splits(list(inner))
        yield from ((split, file) for file in self.own_files[folder])
        for child, named in inner.items():
            is_split = split == "train" and has_splits
            yield from self.files_by_split(child, named if named and is_split else split)

    def _are_splits(self, top: Path, named: dict[Path, str]) -> bool:
        """Return whether the folders in `top` that are named like splits are splits."""
        trained = [each for f in named if named[f] == "train" for each in self._classes_in(f)]
        held_out = [each for f in named if named[f] != "train" for each in self._classes_in(f)]
        if _share_a_name(trained, held_out):
            return True
        has_structure = bool(trained or held_out) or {"train"} < set(named.values())
        others = [folder for folder in self.children[top] if not _NO_CLASS.fullmatch(folder.name)]
        return has_structure and _are_named_as_splits(others)

    def _classes_in(self, split: Path) -> list[Path]:
        return self._labelled(self._unwrapped(split))

    def _labelled(self, folder: Path) -> list[Path]:
        """Return the folders in this one, without `unsorted` and its like if two others remain."""
        others = [each for each in self.children[folder] if not _NO_CLASS.fullmatch(each.name)]
        return others if len(others) > 1 else list(self.children[folder])

    def _unwrapped(self, folder: Path) -> Path:
        """Skip the extra folders that an archive often unpacks into."""
        inner = [each for each in self.children[folder] if not _NO_CLASS.fullmatch(each.name)]
        is_wrapper = len(inner) == 1 and not self.own_files[inner[0]]
        return self._unwrapped(inner[0]) if is_wrapper else folder


def _qualifier(folder: Path) -> str | None:
    """Return what a name says besides its split, such as "seg" of seg_train. None is no split."""
    rest = re.sub(rf"{_ANY_SPLIT_WORD}|set|data|images|[\W\d_]", "", folder.name.lower())
    return rest if split_named(folder.name) else None


def _are_named_as_splits(folders: list[Path]) -> bool:
    """Return whether the names differ only in their splits, as seg_train and seg_test do."""
    qualifiers = set(map(_qualifier, folders))
    return qualifiers == {""} or (len(qualifiers) == 1 < len(folders) and None not in qualifiers)


def _share_a_name(folders: list[Path], others: list[Path]) -> bool:
    return bool({_normalised(f.name) for f in folders} & {_normalised(f.name) for f in others})


def _has_image_header(file: Path) -> bool:
    try:
        with Image.open(file):
            return True
    except OSError:
        return False


def _normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()
