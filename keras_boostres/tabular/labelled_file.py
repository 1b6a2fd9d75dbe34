"""A table in a file, and its target column."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from keras_boostres._typing import PathLike
from keras_boostres.data.frames import find_column, source_of
from keras_boostres.data.table_files import read_chunks
from keras_boostres.tabular.columns import Category, missing
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.string_ops import distinct_texts
from keras_boostres.tabular.odd_rows import (
    checked_chunks,
    errors_with_line_numbers,
    holds_nothing,
    place,
)
from keras_boostres.tabular.targets import MAX_CLASSES

SAMPLE_ROWS = 100_000
_MOST_NUMBERED_CLASSES = 20
_NAMES_OF_CLASSES = {"class", "label", "category", "type", "kind", "species", "digit", "code"}
_NAMES_OF_CLASSES |= {"cluster", "segment", "group", "status"}
_NAMES_OF_ANY_TARGET = {"target", "y", "outcome", "column"}


@dataclasses.dataclass
class LabelledFile:
    """`path` is read once for each pass, so it must not be a pipe."""

    path: PathLike
    target: str
    header: bool = True
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        self._is_checked = False  # whether a whole pass has found no row of units or totals

    def chunks(self) -> Iterator[tuple[pd.DataFrame, pd.Series]]:
        """Yield features and targets as they are written, without the rows that hold nothing."""
        chunks = read_chunks(self.path, header=self.header, encoding=self.encoding)
        for chunk in chunks if self._is_checked else checked_chunks(chunks):
            name = self._target_in(list(chunk.columns))
            is_empty = holds_nothing(chunk)
            if (unlabelled := missing.is_one_of(chunk[name], missing.ALWAYS) & ~is_empty).any():
                where = place(chunk, int(unlabelled.argmax()))
                raise ValueError(f"The target {name!r} is missing in {where} of the table.")
            if not is_empty.all():
                yield chunk[~is_empty].drop(columns=name), chunk[name][~is_empty]
        self._is_checked = True

    def labelled_for(self, estimator: Any) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        """Yield features, and targets as a fitted estimator's labels."""
        for x, y in self.chunks():
            with errors_with_line_numbers(y.to_frame()):
                labels = labels_for(estimator, y)
            yield x, labels

    def whole(self) -> tuple[pd.DataFrame, pd.Series]:
        features, targets = zip(*self.chunks(), strict=True)
        return pd.concat(features), pd.concat(targets)

    def looks_continuous(self) -> bool:
        """Return whether the target is a quantity. Refuse whole numbers that could be either."""
        kept: list[pd.Series] = []
        for _, y in self.chunks():
            # The first rows show how common each value is, and the others add the rare ones.
            joined = pd.concat([*kept, y])
            is_kept = (np.arange(len(joined)) < SAMPLE_ROWS) | ~joined.duplicated().to_numpy()
            kept = [joined[is_kept].iloc[: 2 * SAMPLE_ROWS]]
        if not kept:
            return False
        with errors_with_line_numbers(kept[0].to_frame()):
            if not (written := NumberFormat.infer(kept[0], source_of(kept[0]))):
                return False
            numbers, counts = np.unique(_numbers(written, kept[0]), return_counts=True)
        if len(numbers) > _MOST_NUMBERED_CLASSES or (numbers % 1).any():
            return True
        if len(numbers) > 2 and not _are_numbered_classes(kept[0].name, numbers, counts):
            raise ValueError(
                f"The target {kept[0].name!r} holds {len(numbers)} whole numbers from "
                f"{numbers[0]:.0f} to {numbers[-1]:.0f}, which could be counts or classes. Pass "
                "--task regression or --task classification."
            )
        return False

    def sample(self, estimator: Any) -> tuple[pd.DataFrame, pd.Series, int]:
        """Random rows in file order, with one of every class; their targets; the rows in all.

        The index holds the rows' numbers in the file, as that of `chunks` does.
        """
        rng, by_class = np.random.default_rng(estimator.random_state), is_classifier(estimator)
        kept, keys, total, classes = list[pd.DataFrame](), np.empty(0), 0, set[Any]()
        for x, y in self.chunks():
            draws = rng.random(len(y))
            if by_class:
                draws[~y.duplicated().to_numpy() & ~y.isin(classes).to_numpy()] = -1
                classes |= set(y.unique())
                if len(classes) > MAX_CLASSES:
                    raise ValueError(
                        f"{y.name!r} has more than the limit of {MAX_CLASSES:,} classes."
                    )
            table, keys = pd.concat([*kept, x.assign(**{y.name: y})]), np.r_[keys, draws]
            lowest = np.sort(np.argsort(keys)[:SAMPLE_ROWS])
            kept, keys, total = [table.iloc[lowest]], keys[lowest], total + len(y)
        if not kept:
            raise ValueError(f"{self.path} is empty: it has no rows of data.")
        return kept[0].drop(columns=y.name), kept[0][y.name], total

    def _target_in(self, names: list[str]) -> str:
        try:
            return find_column(self.target, names)
        except ValueError as error:
            if any(map(str.isdigit, names)):
                raise ValueError(
                    f"{error} If that is data, pass --no-header (header=False)."
                ) from None
            raise


def _are_numbered_classes(name: str, numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Go by the name or, if that says nothing, by whether every number in a run is common."""
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    if words and words[-1] in _NAMES_OF_CLASSES:
        return True
    is_run = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return set(words) <= _NAMES_OF_ANY_TARGET and is_run and counts.min() >= counts.mean() / 3


def new_labels(estimator: Any, column: pd.Series) -> tuple[pd.Series, NumberFormat]:
    """A file's target column as labels to fit on, and the format of its numbers."""
    if is_classifier(estimator):
        return pd.Series(_as_classes(column), name=column.name), NumberFormat()
    written = NumberFormat.infer(column, source_of(column)) or NumberFormat()
    return pd.Series(_numbers(written, column), name=column.name), written


def labels_for(estimator: Any, column: pd.Series) -> np.ndarray:
    """A file's target column as a fitted estimator's labels, however the file spells them."""
    return labels_as(
        getattr(estimator, "classes_", None), estimator.table_.targets.number_format, column
    )


def labels_as(classes: np.ndarray | None, written: NumberFormat, column: pd.Series) -> np.ndarray:
    if classes is None:
        return _numbers(written, column)
    known = pd.Series(classes, dtype=object)
    reader = Category.fit(known, levels=classes.tolist())
    codes_of = pd.Index(reader.encode(known)[0]).get_indexer
    codes = codes_of(reader.encode(column)[0])
    if (is_unknown := codes < 0).any():  # some files end each line with a full stop
        unstopped = column[is_unknown].astype(str).str.strip().str.removesuffix(".")
        codes[is_unknown] = codes_of(reader.encode(unstopped)[0])
    if (codes < 0).any():
        row = int(codes.argmin())
        raise ValueError(
            f"In {place(column, row)}, the label {column.iloc[row]!r} is not among the model's "
            f"classes, {classes[:20].tolist()}."
        )
    return classes[codes]


def _numbers(written: NumberFormat, column: pd.Series) -> np.ndarray:
    numbers = written.read(column, source_of(column))
    if (is_missing := np.isnan(numbers)).any():
        row = int(is_missing.argmax())
        raise ValueError(
            f"The target {column.name!r} is missing in {place(column, row)}: it holds "
            f"{column.iloc[row]!r}."
        )
    return numbers


def _as_classes(column: pd.Series) -> np.ndarray:
    """Each class takes its commonest spelling, and text that spells whole numbers becomes them."""
    if not pd.api.types.is_string_dtype(column.dtype):
        return column.to_numpy()
    cells, indices = distinct_texts(column)
    texts = pd.Series(cells[indices], dtype=object).str.strip()
    if (texts == "NA").any():
        raise ValueError(
            f"The target {column.name!r} is missing (NA) in some rows. If NA is a class, rename it."
        )
    if texts.str.fullmatch(r"-?(0|[1-9]\d{0,17})([.,]0*)?").all():
        return texts.str.extract(r"(-?\d+)")[0].to_numpy("int64")
    names = Category.fit(texts).names_in(texts)
    spellings = {name: group.mode()[0] for name, group in texts.groupby(names)}
    return names.map(spellings | {"true": "true", "false": "false"}).to_numpy(object)
