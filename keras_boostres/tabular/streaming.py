"""Training on a file that may be larger than memory."""

import gc
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from keras_boostres._utils.typing import PathLike
from keras_boostres.data.table_files import read_chunks
from keras_boostres.tabular.blend.updating import learn_from
from keras_boostres.tabular.classifier import MAX_CLASSES
from keras_boostres.tabular.columns import cells
from keras_boostres.tabular.frames import find_column
from keras_boostres.tabular.task import Rows

SAMPLE_ROWS = 100_000
_PEAK_RATE = 2e-3


def fit_file(estimator: Any, path: PathLike, target: str, *, header: bool = True) -> Any:
    """Fit a classifier or regressor on a CSV, TSV or Parquet file, in bounded memory.

    It fits on a random sample of 100,000 rows. A longer file is then shuffled through temporary
    files, at four bytes a cell, and learnt from in one pass, which `time_limit` does not cover.

    Args:
        estimator: A `BoostResClassifier` or `BoostResRegressor`. It is returned.
        path: The table.
        target: The column to predict.
        header: Whether a text file's first row names its columns.
    """
    x, y, total = sample_file(estimator, path, target, header=header)
    estimator.fit(x, y)
    if total > SAMPLE_ROWS:
        chunks = labelled_chunks(path, target, header=header)
        encoded = (estimator._rows(x, labels_for(estimator, y)) for x, y in chunks)
        parts, rng = math.ceil(total / SAMPLE_ROWS), np.random.default_rng(estimator.random_state)
        for index, rows in enumerate(_shuffled(encoded, parts, rng)):
            learn_from(estimator.model_, rows, _PEAK_RATE * (1 - (index + 0.5) / parts))
            gc.collect()  # a finished `fit` holds its data in reference cycles
    return estimator


def labelled_chunks(
    path: PathLike, target: str, *, header: bool = True
) -> Iterator[tuple[pd.DataFrame, pd.Series]]:
    for chunk in read_chunks(path, header=header):
        try:
            labels = chunk.pop(find_column(target, list(chunk.columns)))
        except ValueError as error:
            if any(map(str.isdigit, chunk.columns)):
                raise ValueError(
                    f"{error} If that is data, pass --no-header (header=False)."
                ) from None
            raise
        if labels.isna().any():
            raise ValueError(f"The target {labels.name!r} is missing in some rows of {path}.")
        yield chunk, labels


def looks_continuous(path: PathLike, target: str, *, header: bool = True) -> bool:
    """Whether the target's first rows are fractions, or more than 20 different numbers."""
    _, labels = next(labelled_chunks(path, target, header=header))
    if cells.infer_kind(labels) != "number":
        return False
    numbers = np.unique(cells.as_numbers(labels))
    return len(numbers) > 20 or bool((numbers % 1).any())


def labels_for(estimator: Any, column: pd.Series) -> np.ndarray:
    """A file's target column as a fitted estimator's labels, however the file spells them."""
    if not hasattr(estimator, "classes_"):
        return cells.as_numbers(column)
    known = cells.as_names(pd.Series(estimator.classes_))
    given = cells.as_names(pd.Series(_as_classes(column)))
    if known.str.lower().is_unique:
        known, given = known.str.lower(), given.str.lower()
    codes = pd.Index(known).get_indexer(given)
    if (codes < 0).any():
        raise ValueError(
            f"The label {column[codes < 0].iloc[0]!r} is not among the model's classes, "
            f"{estimator.classes_[:20].tolist()}."
        )
    return estimator.classes_[codes]


def _as_classes(column: pd.Series) -> np.ndarray:
    """Text that spells whole numbers becomes integers."""
    if not pd.api.types.is_string_dtype(column.dtype):
        return column.to_numpy()
    names = cells.as_names(column)
    if names.str.fullmatch(r"-?(0|[1-9]\d{0,17})(\.0*)?").all():
        return names.str.split(".").str[0].to_numpy("int64")
    return names.to_numpy(object)


def sample_file(
    estimator: Any, path: PathLike, target: str, *, header: bool = True
) -> tuple[pd.DataFrame, pd.Series, int]:
    """Random rows in file order, with one of every class; their labels; and the file's length."""
    rng, by_class = np.random.default_rng(estimator.random_state), is_classifier(estimator)
    kept, keys, total, classes = pd.DataFrame(), np.empty(0), 0, set[Any]()
    for x, y in labelled_chunks(path, target, header=header):
        draws = rng.random(len(y))
        if by_class:
            draws[~y.duplicated().to_numpy() & ~y.isin(classes).to_numpy()] = -1
            classes |= set(y.unique())
            if len(classes) > MAX_CLASSES:
                raise ValueError(f"{y.name!r} has more than the limit of {MAX_CLASSES:,} classes.")
        kept, keys = pd.concat([kept, x.assign(**{y.name: y})]), np.r_[keys, draws]
        lowest = np.sort(np.argsort(keys)[:SAMPLE_ROWS])
        kept, keys, total = kept.iloc[lowest], keys[lowest], total + len(y)
    labels = _as_classes(kept[y.name]) if by_class else cells.as_numbers(kept[y.name])
    return kept.drop(columns=y.name), pd.Series(labels, name=y.name), total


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
