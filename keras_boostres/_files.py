"""Atomic writes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras import ops

from keras_boostres._backend import replica_sum
from keras_boostres._typing import PathLike
from keras_boostres.distribute import is_chief


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if, and only if, the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=path.parent) as folder:
        scratch = Path(folder) / path.name
        yield scratch
        scratch.replace(path)


@contextlib.contextmanager
def staged_on_chief(path: PathLike) -> Iterator[Path]:
    """As `staged`, but only the chief's copy is kept.

    Every worker must run the block, since saving a model reads variables that they share.
    """
    if is_chief():
        with staged(path) as scratch:
            yield scratch
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / Path(path).name
    replica_sum(ops.zeros(()))  # waits for the chief, which fails if a worker leaves early
