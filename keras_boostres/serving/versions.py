"""Where an export goes in a model repository: NAME/VERSION/."""

from pathlib import Path

from keras_boostres._utils.typing import PathLike


def version_folder(path: PathLike) -> Path:
    """`path` itself if its last part is a number, or else the next version inside it."""
    path = Path(path)
    if path.name.isdecimal():
        return unused(path)
    versions = [int(child.name) for child in path.glob("*") if child.name.isdecimal()]
    return path / str(max(versions, default=0) + 1)


def unused(path: Path) -> Path:
    if path.exists():
        raise FileExistsError(f"{path} exists, and an export is never overwritten.")
    return path
