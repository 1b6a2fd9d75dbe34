"""Paths on a disk, or on any store that `tf.io.gfile` reads, such as gs://."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_boostres._typing import PathLike

# One letter before the colon is a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):(//|/|\\)(.*?)/*")


def is_remote(path: PathLike) -> bool:
    return bool(_URL.fullmatch(os.fspath(path)))


def join(path: PathLike, *names: str) -> Path | str:
    """A Path, or on a store a string."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path, *names)
    scheme, slashes, rest = url.groups()
    if slashes != "//":  # pathlib makes gs://bucket gs:/bucket, or on Windows gs:\bucket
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
    """The names in a folder; none if it does not exist."""
    if not is_folder(folder):
        return []
    if not is_remote(folder):
        return sorted(child.name for child in Path(folder).iterdir())
    with store() as gfile:
        return sorted({name.strip("/") for name in gfile.listdir(f"{join(folder)}/")} - {""})


def is_same(path: PathLike, other: PathLike) -> bool:
    if is_remote(path) or is_remote(other):
        return join(path) == join(other)
    return Path(path).resolve() == Path(other).resolve()


@contextlib.contextmanager
def store() -> Iterator[Any]:
    """`tf.io.gfile`, with its errors as OSError."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
