"""Paths on a disk, or on any store that `tf.io.gfile` reads, such as gs://.

`etils.epath` would do for buckets, but it refuses other schemes, such as hdfs:// and file://.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_boostres._backend import require_tensorflow, tf
from keras_boostres._typing import PathLike

# One letter before the colon is a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):(//|/|\\)(.*?)/*")


def is_remote(path: PathLike) -> bool:
    """Return whether the path is a URL, which only `tf.io.gfile` can open."""
    return bool(_URL.fullmatch(os.fspath(path)))


def join(path: PathLike, *names: str) -> Path | str:
    """Append names to a path. The result is a Path, or for a URL a string."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path, *names)
    scheme, slashes, rest = url.groups()
    if slashes != "//":  # pathlib turns gs://bucket into gs:/bucket, or on Windows gs:\bucket.
        rest = ("/" if scheme == "file" else "") + rest.replace(slashes, "/")
    return "/".join([f"{scheme}://{rest}", *names])


def parent(path: PathLike) -> Path | str:
    if not is_remote(path):
        return Path(path).parent
    scheme, _, rest = str(join(path)).partition("://")
    folder, slash, _ = rest.rpartition("/")
    return f"{scheme}://{folder or slash or rest}"


def exists(path: PathLike) -> bool:
    if not is_remote(path):
        return Path(path).exists()
    with store() as gfile:
        return gfile.exists(join(path))


def is_folder(path: PathLike) -> bool:
    if not is_remote(path):
        return Path(path).is_dir()
    with store() as gfile:
        return gfile.isdir(join(path))


def children(folder: PathLike) -> list[str]:
    """Return the sorted names in a folder, or none if it does not exist."""
    if not is_folder(folder):
        return []
    if not is_remote(folder):
        return sorted(child.name for child in Path(folder).iterdir())
    with store() as gfile:
        return sorted({name.strip("/") for name in gfile.listdir(f"{join(folder)}/")} - {""})


def is_same(path: PathLike, other: PathLike) -> bool:
    """Return whether two paths name one file, following links on a disk."""
    if is_remote(path) or is_remote(other):
        return join(path) == join(other)
    return Path(path).resolve() == Path(other).resolve()


@contextlib.contextmanager
def store() -> Iterator[Any]:
    """Yield `tf.io.gfile`, and turn its errors into `OSError`."""
    require_tensorflow("A path such as gs://")
    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
