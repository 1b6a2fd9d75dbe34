"""Training on a file that may be larger than memory."""

import dataclasses
import gc
import math
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from keras_boostres._io.files import local_copy
from keras_boostres._typing import PathLike
from keras_boostres.tabular.fitted import Labelled
from keras_boostres.tabular.folds import splits_in_time
from keras_boostres.tabular.labelled_file import LabelledFile, labels_as, new_labels
from keras_boostres.tabular.odd_rows import errors_with_line_numbers
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.side_columns import SideColumns
from keras_boostres.tabular.updating import learn_rows

_PEAK_RATE = 2e-3


def fit_file(
    estimator: Any,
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
) -> Any:
    """Fit a classifier or regressor on a CSV, TSV, Excel or Parquet file, in bounded memory.

    It fits on a random sample of 100,000 rows. A longer file is then shuffled through temporary
    files, and learnt from in one pass, which `time_limit` does not cover.

    Args:
        estimator: A `BoostResClassifier` or `BoostResRegressor`. It is returned.
        path: The table.
        target: The column to predict.
        header: Whether a text file's first row names its columns.
        encoding: That of a text file.
        drop: Columns to leave out.
        weight: The column of sample weights, in `validation` too if that has it.
        group: The column whose rows are held out together, such as a customer's. It is no feature.
        time_column: Validate on later rows than those trained on, by these dates or numbers.
        validation: A second table, to validate on. Give at most one of these three.
    """
    if sum(each is not None for each in (group, time_column, validation)) > 1:
        raise ValueError("Validate in one way: by a group, by a time column or on a second table.")
    side = SideColumns([drop] if isinstance(drop, str) else drop, weight, group, time_column)
    with local_copy(path) as copy:
        file = LabelledFile(copy, target, header, encoding)
        x, column, total = file.sample(estimator)
        held_out = validation and LabelledFile(validation, target, header, encoding)
        with errors_with_line_numbers(x, column.to_frame()):
            _fit_sample(estimator, x, column, side, held_out or None)
        if total == len(x):
            return estimator
        # Target statistics have counted the sample, and would give its rows their own targets.
        seen = x.index if estimator.table_.target_encoder else x.index[:0]
        parts, rng = math.ceil(total / len(x)), np.random.default_rng(estimator.random_state)
        for index, rows in enumerate(_shuffled(_encoded(estimator, file, side, seen), parts, rng)):
            rate = _PEAK_RATE * (1 - (index + 0.5) / parts)
            estimator.table_ = learn_rows(estimator.table_, rows, rate)
            gc.collect()  # a finished `fit` holds its data in reference cycles
    return estimator


def _fit_sample(
    estimator: Any,
    x: pd.DataFrame,
    column: pd.Series,
    side: SideColumns,
    held_out: LabelledFile | None,
) -> None:
    cv, left_out = estimator.cv, side.left_out(x)
    if (times := side.times(x)) is not None:
        order = np.argsort(times, kind="stable")
        x, column, cv = x.iloc[order], column.iloc[order], splits_in_time(times[order])
    y, written = new_labels(estimator, column)
    options: dict[str, Any] = {"sample_weight": side.weights(x), "groups": side.groups(x)}
    if held_out:
        held_x, held_column, _ = held_out.sample(estimator)
        classes = np.unique(y) if is_classifier(estimator) else None
        held_y = labels_as(classes, written, held_column)
        options["eval_set"] = held_x, held_y, side.weights_if_any(held_x)
    own_cv, estimator.cv = estimator.cv, cv
    try:
        estimator.fit(
            x.drop(columns=list(left_out)), y, **{k: v for k, v in options.items() if v is not None}
        )
    finally:
        estimator.cv = own_cv
    reader = estimator.table_.reader
    reader.encoder.left_out |= left_out
    targets = dataclasses.replace(reader.targets, number_format=written)
    reader = dataclasses.replace(reader, targets=targets)
    estimator.table_ = dataclasses.replace(estimator.table_, reader=reader)


def _encoded(
    estimator: Any, file: LabelledFile, side: SideColumns, seen: pd.Index
) -> Iterator[Rows]:
    for x, y in file.labelled_for(estimator):
        if (is_new := ~x.index.isin(seen)).any():
            with errors_with_line_numbers(x):
                data = Labelled(x[is_new], y[is_new], side.weights(x[is_new]))
                rows = estimator.table_.reader.read(data)
            yield rows[rows.weights > 0]


def _shuffled(encoded: Iterator[Rows], parts: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Deal rows at random into `parts` files, and read each back: a sorted file would drift."""
    with tempfile.TemporaryDirectory() as folder:
        files, chunks = [Path(folder, str(part)) for part in range(parts)], 0
        for rows in encoded:
            chunks += 1
            for file, part in zip(
                files, np.array_split(rng.permutation(len(rows)), parts), strict=True
            ):
                with file.open("ab") as stream:
                    pickle.dump(rows[part], stream)
        for file in files:
            with file.open("rb") as stream:
                rows = Rows.joined([pickle.load(stream) for _ in range(chunks)])
            if len(rows):
                yield rows
