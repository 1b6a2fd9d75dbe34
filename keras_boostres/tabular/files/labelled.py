"""A table in a file, with its target column and the other columns that are no features."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from keras_boostres._typing import PathLike
from keras_boostres.tabular.columns import Category, missing
from keras_boostres.tabular.columns.date import DateFormat
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.odd_rows import (
    checked_chunks,
    errors_with_line_numbers,
    holds_nothing,
    place,
)
from keras_boostres.tabular.columns.string_ops import distinct_texts
from keras_boostres.tabular.columns.targets import MAX_CLASSES, Targets
from keras_boostres.tabular.files.table_files import read_chunks
from keras_boostres.trees.frames import Table, find_column, find_columns, words_of_name

SAMPLE_ROWS = 100_000  # so many rows of a file are held in memory at once
_MAX_NUMBERED_CLASSES = 20  # a target of more different numbers is a quantity
_MIN_CLASS_SHARE = 1 / 3  # of an even share; counts, unlike classes, have a tail of rare values
_NAMES_OF_CLASSES = {"class", "label", "category", "type", "kind", "species", "digit", "code"}
_NAMES_OF_CLASSES |= {"cluster", "segment", "group", "status"}
_NAMES_OF_ANY_TARGET = {"target", "y", "outcome", "column"}


class Chunk(NamedTuple):
    """Some rows of a file as they are written. Their index holds their numbers in the file."""

    x: Table
    target: pd.Series

    @classmethod
    def joined(cls, chunks: Sequence[Self]) -> Self:
        return cls(Table.joined([c.x for c in chunks]), pd.concat([c.target for c in chunks]))

    def rows(self, selection: Any) -> Self:
        """Return the rows that a mask, a slice or an array of positions selects."""
        return type(self)(self.x.rows(selection), self.target.iloc[selection])

    def infer_labels(self, are_classes: bool) -> tuple[pd.Series, NumberFormat]:
        """Return the target as labels to fit on, and the format of its numbers."""
        name, number_format = self.target.name, NumberFormat()
        if are_classes:
            return pd.Series(_infer_classes(self.target), name=name), number_format
        number_format = self.infer_number_format() or number_format
        return pd.Series(self.read_numbers(number_format), name=name), number_format

    def read_labels(self, targets: Targets) -> np.ndarray:
        """Return the target as a fitted model's labels, however the file spells them."""
        if targets.classes is None:
            return self.read_numbers(targets.number_format)
        return _match_classes(self.target, targets.classes)

    def infer_number_format(self) -> NumberFormat | None:
        """Return how the target writes its numbers, or None if it holds none."""
        with errors_with_line_numbers(self.target.to_frame()):
            return NumberFormat.infer(self.target, self.x.source)

    def read_numbers(self, number_format: NumberFormat) -> np.ndarray:
        """Return the target as numbers, none of which may be missing."""
        with errors_with_line_numbers(self.target.to_frame()):
            return _refuse_missing(number_format.read(self.target, self.x.source), self.target)


@dataclasses.dataclass
class LabelledFile:
    """A table that has a target column. It is read anew in each pass, so a pipe serves only one."""

    path: PathLike
    target: str
    header: bool = True
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        self.rows_read = 0  # by the latest pass
        self._is_checked = False  # whether a whole pass has found no row of units or totals

    def chunks(self) -> Iterator[Chunk]:
        """Yield the file's rows, without those that hold nothing."""
        tables = read_chunks(self.path, header=self.header, encoding=self.encoding)
        self.rows_read = 0
        for table in tables if self._is_checked else checked_chunks(tables):
            frame, name = table.frame, self._find_target(table.frame.columns.tolist())
            is_unlabelled = missing.is_one_of(frame[name], missing.ALWAYS)
            is_empty = holds_nothing(frame)
            # Without a target, even words that could be categories, such as "-", say nothing.
            is_empty[is_unlabelled] |= holds_nothing(frame[is_unlabelled], missing.AMONG_NUMBERS)
            if (is_bad := is_unlabelled & ~is_empty).any():
                where = place(frame, int(is_bad.argmax()))
                raise ValueError(f"The target {name!r} is missing in {where} of the table.")
            if not is_empty.all():
                self.rows_read += int((~is_empty).sum())
                yield Chunk(table.without([name]), frame[name]).rows(~is_empty)
        if not self.rows_read:
            raise ValueError(f"{self.path} is empty: it has no rows of data.")
        self._is_checked = True

    def whole(self) -> Chunk:
        return Chunk.joined(list(self.chunks()))

    def sample(self, estimator: Any) -> Chunk:
        """Return random rows in the file's order. For a classifier, every class is among them."""
        rng = np.random.default_rng(estimator.random_state)
        kept, keys, classes = list[Chunk](), np.empty(0), set[Any]()
        for chunk in self.chunks():
            # Each row draws a key, and the rows with the lowest keys so far are kept.
            y, draws = chunk.target, rng.random(len(chunk.target))
            if is_classifier(estimator):
                draws[~y.duplicated().to_numpy() & ~y.isin(classes).to_numpy()] = -1
                classes |= set(y.unique())
                if len(classes) > MAX_CLASSES:
                    raise ValueError(
                        f"{y.name!r} has more than the limit of {MAX_CLASSES:,} classes."
                    )
            keys = np.r_[keys, draws]
            lowest = np.sort(np.argsort(keys)[:SAMPLE_ROWS])
            kept, keys = [Chunk.joined([*kept, chunk]).rows(lowest)], keys[lowest]
        return kept[0]

    def validation_rows(self, path: PathLike | None, estimator: Any) -> Chunk | None:
        """Return a sample of a second file, if there is one, which is read as this one is."""
        return dataclasses.replace(self, path=path).sample(estimator) if path else None

    def looks_continuous(self) -> bool:
        """Return whether the target is a quantity. Refuse whole numbers that could be either."""
        kept: list[Chunk] = []
        for x, target in self.chunks():
            joined = Chunk.joined([*kept, Chunk(x.without(list(x.frame)), target)])
            # The first rows show how common each value is, and the others add the rare ones.
            is_kept = ~joined.target.duplicated().to_numpy()
            is_kept[:SAMPLE_ROWS] = True
            kept = [joined.rows(np.flatnonzero(is_kept)[: 2 * SAMPLE_ROWS])]
        if not (number_format := kept[0].infer_number_format()):
            return False
        numbers, counts = np.unique(kept[0].read_numbers(number_format), return_counts=True)
        if len(numbers) > _MAX_NUMBERED_CLASSES or (numbers % 1).any():
            return True
        if len(numbers) > 2 and not _are_numbered_classes(target.name, numbers, counts):
            raise ValueError(
                f"The target {target.name!r} holds {len(numbers)} whole numbers from "
                f"{numbers[0]:.0f} to {numbers[-1]:.0f}, which could be counts or classes. Pass "
                "--task regression or --task classification."
            )
        return False

    def _find_target(self, names: list[str]) -> str:
        try:
            return find_column(self.target, names)
        except ValueError as error:
            if any(map(str.isdigit, names)):
                raise ValueError(
                    f"{error} If that is data, pass --no-header (header=False)."
                ) from None
            raise


@dataclasses.dataclass
class SideColumns:
    """The columns of a file that steer training. Of these, only the time is a feature too.

    Attributes:
        drop: The columns to leave out.
        weight: The column of sample weights.
        group: The column whose rows are held out together.
        time: The column by which later rows are held out.
        features: The only columns that are features, if the model has decided that.
        weight_format: How the weights are written, once the first rows have shown it.
    """

    drop: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    features: Sequence[str] | None = None
    weight_format: NumberFormat | None = None

    def left_out(self, table: Table) -> dict[str, str]:
        """Return why each column that is no feature is left out, by its name in the table."""
        reasons = dict.fromkeys(self.drop, "it was dropped")
        reasons |= {self.weight: "it is the weight"} if self.weight else {}
        reasons |= {self.group: "it is the group"} if self.group else {}
        names = find_columns(list(reasons), list(table.frame))
        reasons = dict(zip(names, reasons.values(), strict=True))
        if self.features is None:
            return reasons
        others = table.frame.columns.drop(find_columns(self.features, list(table.frame)))
        return {name: reasons.get(name, "the trees do not read it") for name in others}

    def weights(self, table: Table) -> np.ndarray | None:
        if self.weight is None:
            return None
        values = _column(table, self.weight)
        with errors_with_line_numbers(table.frame):
            if self.weight_format is None:
                self.weight_format = NumberFormat.infer(values, table.source) or NumberFormat()
            return _refuse_missing(self.weight_format.read(values, table.source), values)

    def weights_if_any(self, table: Table) -> np.ndarray | None:
        """Return the weights of a table that need not have their column, as a validation file."""
        try:
            find_columns([self.weight] if self.weight else [], list(table.frame))
        except ValueError:
            return None
        return self.weights(table)

    def groups(self, table: Table) -> np.ndarray | None:
        """Return a number for each row's group, which is the same for every spelling of it."""
        if self.group is None:
            return None
        values = _column(table, self.group)
        column = Category.fit(values)
        _refuse_missing(column.encode(values)[0], values)
        return column.keys(values)[:, 0]

    def times(self, table: Table) -> np.ndarray | None:
        if self.time is None:
            return None
        values = _column(table, self.time)
        with errors_with_line_numbers(table.frame):
            if number_format := NumberFormat.infer(values, table.source):
                return _refuse_missing(number_format.read(values, table.source), values)
            if date_format := DateFormat.infer(values):
                return _refuse_missing(date_format.read(values), values)
        raise ValueError(f"The time column, {values.name!r}, must hold dates or numbers.")


def _are_numbered_classes(name: str, numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Go by the name or, if that says nothing, by whether every number in a run is common."""
    words = words_of_name("".join(" " if letter.isdigit() else letter for letter in name))
    if words and words[-1] in _NAMES_OF_CLASSES:
        return True
    is_run = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    are_common = counts.min() >= _MIN_CLASS_SHARE * counts.mean()
    return set(words) <= _NAMES_OF_ANY_TARGET and is_run and are_common


def _infer_classes(column: pd.Series) -> np.ndarray:
    """Return labels in which each class has its commonest spelling, or is a whole number."""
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


def _match_classes(column: pd.Series, classes: np.ndarray) -> np.ndarray:
    """Return the one of `classes` that each cell spells, as a category's cells are matched."""
    known = pd.Series(classes, dtype=object)
    category = Category.fit(known, levels=classes.tolist())
    codes = pd.Index(category.encode(known)[0])
    found = codes.get_indexer(category.encode(column)[0])
    if (is_unknown := found < 0).any():  # some files end each line with a full stop
        stripped = column[is_unknown].astype(str).str.strip().str.removesuffix(".")
        found[is_unknown] = codes.get_indexer(category.encode(stripped)[0])
    if (found < 0).any():
        row = int(found.argmin())
        raise ValueError(
            f"In {place(column, row)}, the label {column.iloc[row]!r} is not among the model's "
            f"classes, {classes[:20].tolist()}."
        )
    return classes[found]


def _column(table: Table, name: str) -> pd.Series:
    return table.frame[find_column(name, list(table.frame))]


def _refuse_missing(numbers: np.ndarray, values: pd.Series) -> np.ndarray:
    if (is_missing := np.isnan(numbers)).any():
        row = int(is_missing.argmax())
        where, cell = place(values, row), values.iloc[row]
        raise ValueError(f"Column {values.name!r} is missing in {where}: it holds {cell!r}.")
    return numbers
