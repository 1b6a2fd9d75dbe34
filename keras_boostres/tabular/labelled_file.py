"""A table in a file, and its target column."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from keras_boostres._utils.labels import find_column
from keras_boostres._utils.typing import PathLike
from keras_boostres.data.table_files import read_chunks
from keras_boostres.tabular.classifier import MAX_CLASSES
from keras_boostres.tabular.columns import Category, missing
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.texts import InArrays, distinct_texts

SAMPLE_ROWS = 100_000
_MOST_NUMBERED_CLASSES = 20


@dataclasses.dataclass
class LabelledFile:
    """`path` is read once for each pass, so it must not be a pipe."""

    path: PathLike
    target: str
    header: bool = True
    encoding: str = "utf-8"

    def chunks(self) -> Iterator[tuple[pd.DataFrame, pd.Series]]:
        """Features and targets as they are written, without the rows that hold nothing."""
        rows = 0
        for chunk in read_chunks(self.path, header=self.header, encoding=self.encoding):
            name = self._target_in(list(chunk.columns))
            is_empty = holds_nothing(chunk)
            if (unlabelled := _is_among(chunk[name], missing.ALWAYS) & ~is_empty).any():
                row = rows + unlabelled.argmax() + 1
                raise ValueError(f"The target {name!r} is missing in row {row} of the table.")
            chunk.index, rows = pd.RangeIndex(rows, rows + len(chunk)), rows + len(chunk)
            if not is_empty.all():
                yield chunk[~is_empty].drop(columns=name), chunk[name][~is_empty]

    def labelled_for(self, estimator: Any) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        return ((x, labels_for(estimator, y)) for x, y in self.chunks())

    def whole(self) -> tuple[pd.DataFrame, pd.Series]:
        features, targets = zip(*self.chunks(), strict=True)
        return pd.concat(features), pd.concat(targets)

    def looks_continuous(self) -> bool:
        """Whether the whole target is numbers, with a fraction or more than 20 different ones."""
        distinct: list[pd.Series] = []
        for _, y in self.chunks():
            distinct = [pd.concat([*distinct, y]).drop_duplicates().iloc[:SAMPLE_ROWS]]
        if not distinct or not (written := NumberFormat.of(distinct[0])):
            return False
        numbers = np.unique(_numbers(written, distinct[0]))
        return len(numbers) > _MOST_NUMBERED_CLASSES or bool((numbers % 1).any())

    def sample(self, estimator: Any) -> tuple[pd.DataFrame, pd.Series, int]:
        """Random rows in file order, with one of every class; their targets; the rows in all.

        The index holds the rows' numbers, as that of `chunks` does.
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


def new_labels(estimator: Any, column: pd.Series) -> tuple[pd.Series, NumberFormat]:
    """A file's target column as labels to fit on, and the format of its numbers."""
    if is_classifier(estimator):
        return pd.Series(_as_classes(column), name=column.name), NumberFormat()
    written = NumberFormat.of(column) or NumberFormat()
    return pd.Series(_numbers(written, column), name=column.name), written


def labels_for(estimator: Any, column: pd.Series) -> np.ndarray:
    """A file's target column as a fitted estimator's labels, however the file spells them."""
    return labels_as(getattr(estimator, "classes_", None), estimator.target_format_, column)


def labels_as(classes: np.ndarray | None, written: NumberFormat, column: pd.Series) -> np.ndarray:
    if classes is None:
        return _numbers(written, column)
    known = pd.Series(classes, dtype=object)
    reader = Category.fit(known, classes.tolist())
    codes = pd.Index(reader.encode(known)[0]).get_indexer(reader.encode(column)[0])
    if (codes < 0).any():
        raise ValueError(
            f"The label {column[codes < 0].iloc[0]!r} is not among the model's classes, "
            f"{classes[:20].tolist()}."
        )
    return classes[codes]


def _numbers(written: NumberFormat, column: pd.Series) -> np.ndarray:
    numbers = written.read(column)
    if (is_missing := np.isnan(numbers)).any():
        raise ValueError(
            f"The target {column.name!r} is missing: it holds {column[is_missing].iloc[0]!r}."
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


def holds_nothing(table: pd.DataFrame) -> np.ndarray:
    is_empty = np.ones(len(table), bool)
    for _, values in table.items():
        is_empty[is_empty] = _is_among(values[is_empty], [*missing.ALWAYS, "na"])
    return is_empty


def _is_among(values: pd.Series, words: list[str]) -> np.ndarray:
    cells, indices = distinct_texts(values)
    return np.isin(InArrays.fold(cells), words)[indices]
