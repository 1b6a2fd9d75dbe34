"""Training on a file that may be larger than memory."""

import gc
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_boostres._utils.files import local_copy
from keras_boostres._utils.typing import PathLike
from keras_boostres.tabular.blend.updating import learn_from
from keras_boostres.tabular.labelled_file import LabelledFile, new_labels
from keras_boostres.tabular.task import Rows

_PEAK_RATE = 2e-3


def fit_file(
    estimator: Any, path: PathLike, target: str, *, header: bool = True, encoding: str = "utf-8"
) -> Any:
    """Fit a classifier or regressor on a CSV, TSV, Excel or Parquet file, in bounded memory.

    It fits on a random sample of 100,000 rows. A longer file is then shuffled through temporary
    files, at four bytes a cell, and learnt from in one pass, which `time_limit` does not cover.

    Args:
        estimator: A `BoostResClassifier` or `BoostResRegressor`. It is returned.
        path: The table.
        target: The column to predict.
        header: Whether a text file's first row names its columns.
        encoding: That of a text file.
    """
    with local_copy(path) as copy:
        file = LabelledFile(copy, target, header, encoding)
        x, column, total = file.sample(estimator)
        y, written = new_labels(estimator, column)
        estimator.fit(x, y).target_format_ = written
        if total == len(y):
            return estimator
        encoded = (estimator._rows(x, y) for x, y in file.labelled_for(estimator))
        parts, rng = math.ceil(total / len(y)), np.random.default_rng(estimator.random_state)
        for index, rows in enumerate(_shuffled(encoded, parts, rng)):
            learn_from(estimator.model_, rows, _PEAK_RATE * (1 - (index + 0.5) / parts))
            gc.collect()  # a finished `fit` holds its data in reference cycles
    return estimator


def _shuffled(encoded: Iterator[Rows], parts: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Deal rows at random into `parts` files, and read each back: a sorted file would drift."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(part)) for part in range(parts)]
        for rows in encoded:
            block = np.c_[rows.x, rows.y, rows.weights].astype("float32")
            for file, part in zip(
                files, np.array_split(rng.permutation(block), parts), strict=True
            ):
                with file.open("ab") as stream:
                    part.tofile(stream)
        for file in files:
            table = np.fromfile(file, "float32").reshape(-1, block.shape[1])
            yield Rows(table[:, :-2], table[:, -2:-1], table[:, -1])
