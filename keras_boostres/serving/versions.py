"""Where an export goes in a model repository: NAME/VERSION/."""

from pathlib import Path

from keras_boostres._io import paths
from keras_boostres._typing import PathLike


def version_folder(path: PathLike) -> Path | str:
    """`path` itself if its last part is a number, or else the next version inside it."""
    if Path(path).name.isdecimal():
        return paths.join(path)
    versions = [int(name) for name in paths.children(path) if name.isdecimal()]
    return paths.join(path, str(max(versions, default=0) + 1))
