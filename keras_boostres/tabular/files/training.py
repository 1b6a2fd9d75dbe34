"""Training on a file that may be larger than memory."""

import dataclasses
import gc
import math
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from keras_boostres._io.files import local_copy
from keras_boostres._typing import PathLike
from keras_boostres.tabular.classifier import BoostResClassifier
from keras_boostres.tabular.columns.odd_rows import errors_with_line_numbers
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.columns.targets import Targets
from keras_boostres.tabular.files.labelled import Chunk, LabelledFile, SideColumns
from keras_boostres.tabular.fitted.table import FittedTable, Labelled
from keras_boostres.tabular.fitted.updating import learn_rows
from keras_boostres.tabular.folds import splits_in_time
from keras_boostres.tabular.regressor import BoostResRegressor

_PEAK_RATE = 2e-3  # in the pass over a long file, the learning rate falls from this to 0

Estimator = TypeVar("Estimator", bound=BoostResClassifier | BoostResRegressor)


def fit_file(
    estimator: Estimator,
    path: PathLike,
    target: str,
    *,
    header: bool = True,
    encoding: str = "utf-8",
    drop: Sequence[str] = (),
    weight: str | None = None,
    group: str | None = None,
    time_column: str | None = None,
    validation: PathLike | None = None,
) -> Estimator:
    """Fit a classifier or regressor on a CSV, TSV, Excel or Parquet file, in bounded memory.

    It fits on a random sample of 100,000 rows. A longer file is then shuffled through temporary
    files, and learnt from in one pass, which `time_limit` does not cover. Give at most one of
    `group`, `time_column` and `validation`.

    Args:
        estimator: A `BoostResClassifier` or `BoostResRegressor`.
        path: The file.
        target: The column to predict.
        header: Whether a text file's first row names its columns.
        encoding: The encoding of a text file.
        drop: The columns to leave out.
        weight: The column of sample weights. It weighs `validation` too, if that has the column.
        group: A column, such as the customer, whose rows are held out together. It is no feature.
        time_column: A column of dates or numbers, by which the latest rows are held out.
        validation: A second file, to validate on.

    Returns:
        The estimator, fitted.

    Example:
        ```py
        estimator = kb.tabular.fit_file(kb.BoostResClassifier(), "churn.csv", "churned")
        ```
    """
    side = SideColumns([drop] if isinstance(drop, str) else drop, weight, group, time_column)
    with local_copy(path) as copy:
        file = LabelledFile(copy, target, header, encoding)
        fit_labelled(estimator, file, side, file.validation_rows(validation, estimator))
    return estimator


def fit_labelled(
    estimator: Estimator, file: LabelledFile, side: SideColumns, held_out: Chunk | None = None
) -> None:
    """Do what `fit_file` does, with a file that can be read several times."""
    sample = file.sample(estimator)
    fit_sample(estimator, sample, side, held_out)
    if (parts := math.ceil(file.rows_read / len(sample.target))) == 1:
        return
    # Target encoding has counted the sample, and would show its rows their own targets.
    skipped = sample.target.index[: None if estimator.table_.target_encoder else 0]
    rng = np.random.default_rng(estimator.random_state)
    encoded = _encode_chunks(estimator.table_, file, side, skipped)
    for index, rows in enumerate(_shuffle_on_disk(encoded, parts, rng)):
        rate = _PEAK_RATE * (1 - (index + 0.5) / parts)
        estimator.table_ = learn_rows(estimator.table_, rows, rate)
        gc.collect()  # Keras's finished `fit` holds its data in reference cycles


def fit_sample(
    estimator: Estimator, sample: Chunk, side: SideColumns, held_out: Chunk | None
) -> None:
    """Fit the estimator in memory, and record in it what only the file could tell."""
    if sum(each is not None for each in (side.group, side.time, held_out)) > 1:
        raise ValueError("Validate in one way: by a group, by a time column or on a second table.")
    cv, left_out = estimator.cv, side.left_out(sample.x)
    if (times := side.times(sample.x)) is not None:
        order = np.argsort(times, kind="stable")
        sample, cv = sample.rows(order), splits_in_time(times[order])
    y, number_format = sample.infer_labels(is_classifier(estimator))
    weights, groups, eval_set = side.weights(sample.x), side.groups(sample.x), None
    if held_out:
        classes = np.unique(y) if is_classifier(estimator) else None
        labels = held_out.read_labels(Targets(classes=classes, number_format=number_format))
        eval_set = held_out.x, labels, side.weights_if_any(held_out.x)

    # A subclass's `fit` need not take the arguments that are not in use.
    options = {"sample_weight": weights, "groups": groups, "eval_set": eval_set}
    options = {name: value for name, value in options.items() if value is not None}
    own_cv, estimator.cv = estimator.cv, cv
    try:
        with errors_with_line_numbers(sample.x.frame):
            estimator.fit(sample.x.without(list(left_out)), y, **options)
    finally:
        estimator.cv = own_cv

    reader = estimator.table_.reader
    reader.encoder.left_out |= left_out
    targets = dataclasses.replace(reader.targets, number_format=number_format)
    reader = dataclasses.replace(reader, targets=targets)
    estimator.table_ = dataclasses.replace(estimator.table_, reader=reader)


def _encode_chunks(
    fitted: FittedTable, file: LabelledFile, side: SideColumns, skipped: pd.Index
) -> Iterator[Rows]:
    """Yield the file's encoded rows, except those of no weight and those numbered in `skipped`."""
    for chunk in file.chunks():
        if (is_kept := ~chunk.target.index.isin(skipped)).any():
            kept = chunk.rows(is_kept)
            data = Labelled(kept.x, kept.read_labels(fitted.targets), side.weights(kept.x))
            with errors_with_line_numbers(kept.x.frame):
                rows = fitted.reader.read(data)
            yield rows[rows.weights > 0]


def _shuffle_on_disk(
    chunks: Iterator[Rows], parts: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Deal the rows at random into so many temporary files, and yield each file's rows.

    In a sorted file's own order, the model would end up fitted to the last rows.
    """
    with tempfile.TemporaryDirectory() as folder:
        files, count = [Path(folder, str(part)) for part in range(parts)], 0
        for rows in chunks:
            count += 1
            shares = np.array_split(rng.permutation(len(rows)), parts)
            for file, share in zip(files, shares, strict=True):
                with file.open("ab") as stream:
                    pickle.dump(rows[share], stream)
        for file in files:
            with file.open("rb") as stream:
                rows = Rows.joined([pickle.load(stream) for _ in range(count)])
            if len(rows):
                yield rows
