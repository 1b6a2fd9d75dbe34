"""Atomic writes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras_boostres._utils.typing import PathLike


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if, and only if, the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=path.parent) as folder:
        scratch = Path(folder) / path.name
        yield scratch
        scratch.replace(path)
