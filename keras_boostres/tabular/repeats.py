"""Rows that repeat: within a table, between training and validation, and across updates.

A copy of a row is no new evidence. Equal rows are not always copies, though: a table of a few
coarse columns has many by chance, and each of those counts.
"""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import binom

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.folds import MIN_ROWS
from keras_boostres.tabular.rows import Rows

_UNLIKELY = 0.05  # equal rows that chance would give a row, below which those it has are copies
_NEW_MEASUREMENT = 0.001  # as how many rows a number counts that no other row has
_FEW_CASES, _ROWS_A_CASE = 100, 5  # a table of so few cases, each so frequent, lists cases
_FREE_TARGETS = 0.25  # of the disagreement of shuffled targets, above which features recur freely


def row_hashes(*parts: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of these matrices, set side by side."""
    table = pd.concat([pd.DataFrame(part) for part in parts], axis=1)
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def find_originals(encoder: ColumnEncoder, rows: Rows, *, are_unique: bool = False) -> np.ndarray:
    """Return, for each row, the index of the first row of which it is a copy, or else its own.

    Args:
        are_unique: Whether rows are known never to be equal by chance.
    """
    cells, everyone = _cells(encoder, rows), np.arange(len(rows))
    hashes = row_hashes(cells, rows.y)
    _, firsts, cases = np.unique(hashes, return_index=True, return_inverse=True)
    if are_unique or len(firsts) == len(rows):
        return firsts[cases]
    if len(firsts) < min(_FEW_CASES, len(rows) / _ROWS_A_CASE):
        return everyone

    features, targets = pd.factorize(row_hashes(cells))[0], row_hashes(rows.y)
    shuffled = np.random.default_rng(0).permutation(targets)
    if _disagreements(features, targets) > _FREE_TARGETS * _disagreements(features, shuffled):
        # Features recur with other targets, so only an equal target can be a surprise.
        expected = np.bincount(features)[features[firsts]] * _chances(targets[firsts], True)
    else:
        are_measured = [c.kind != "category" and not c.num_keys for c in encoder.columns]
        columns = zip(cells[firsts].T, [*are_measured, True], strict=True)
        expected = len(rows) * np.prod([_chances(*column) for column in columns], axis=0)
    return np.where(expected[cases] < _UNLIKELY, firsts[cases], everyone)


def merge_copies(encoder: ColumnEncoder, rows: Rows, *, are_unique: bool = False) -> Rows:
    """Keep one of each row's copies, with the weight of them all.

    A ranker's document belongs in every list that has it, so there only whole queries are copies.
    """
    if rows.queries is not None:
        hashes, queries = (
            pd.Series(row_hashes(_cells(encoder, rows), rows.y)),
            pd.Series(rows.groups),
        )
        alike = queries.groupby(hashes.groupby(queries).transform("sum"))
        weights = rows.weights * alike.transform("nunique").to_numpy()
        is_first = (queries == alike.transform("first")).to_numpy()
        return dataclasses.replace(rows, weights=weights)[is_first]
    originals = find_originals(encoder, rows, are_unique=are_unique)
    if (is_original := originals == np.arange(len(rows))).all():
        return rows
    weights = np.bincount(originals, rows.weights, len(rows))
    return dataclasses.replace(rows, weights=weights)[is_original]


def without_copies_of(training: Rows, validation: Rows, encoder: ColumnEncoder) -> Rows | None:
    """Return the validation rows that are no copies of training rows, or None if too few are."""
    both = Rows.joined(
        [Rows(r.x, r.keys, r.exposure, r.y, r.weights) for r in (training, validation)]
    )
    is_copy = _in_whole_queries(
        find_originals(encoder, both)[len(training) :] < len(training), validation
    )
    return None if is_copy.any() and np.sum(~is_copy) < MIN_ROWS else validation[~is_copy]


@dataclasses.dataclass(frozen=True)
class SeenRows:
    """Tells whether an update repeats earlier rows, without being sure of any one row.

    Each row sets one bit, which its features choose. Its target has no part in that. One bit in
    eight or more is set in any case, so a row that was never seen often finds its bit set too, and
    only many rows together are evidence.

    Attributes:
        bits: Packed eight to a byte.
        coincidence: The chance that a new row has the features of one given earlier row.
        learnt, repeated: How many rows have been new, and how many have come again.
    """

    bits: np.ndarray
    coincidence: float
    learnt: int
    repeated: int = 0

    _BITS_A_ROW, _FEWEST_BITS, _MOST_BITS = 128, 2**16, 2**24
    _LEAST_FULL, _MOST_FULL = 1 / 8, 1 / 4
    _MOST_SHARED, _SIGNIFICANCE = 0.2, 1e-3
    _FEWEST_REPEATS = 0.05  # as a share; fewer do less harm than the false matches would

    @classmethod
    def of(cls, encoder: ColumnEncoder, rows: Rows) -> Self | None:
        """Remember a training table, unless its features are too coarse to tell rows apart."""
        hashes = row_hashes(_cells(encoder, rows))
        _, firsts = np.unique(row_hashes(hashes, rows.y), return_index=True)
        distinct = hashes if rows.queries is None else hashes[firsts]
        shared = pd.Series(distinct).duplicated(keep=False).mean()
        if shared > cls._MOST_SHARED:
            return None
        size = int(np.clip(cls._BITS_A_ROW * len(rows), cls._FEWEST_BITS, cls._MOST_BITS))
        # Seeded by the rows, since whoever knew the seed could take the noise away.
        bits = np.random.default_rng(hashes.sum()).random(size, "float32") < cls._LEAST_FULL
        return cls(np.packbits(bits), shared / len(distinct), 0).after(encoder, rows, 0)

    @property
    def repeated_passes(self) -> float:
        """How often, on average, each learnt row has come again."""
        return self.repeated / self.learnt

    def recognise(self, encoder: ColumnEncoder, rows: Rows) -> np.ndarray:
        """Return which rows may have been seen: none, unless more match than chance explains."""
        bits = np.unpackbits(self.bits).view(bool)
        places = row_hashes(_cells(encoder, rows)) % len(bits)
        chance = 1 - (1 - bits.mean()) * (1 - self.coincidence) ** self.learnt
        chance += self._FEWEST_REPEATS * (1 - chance)
        matches = bits[np.unique(places)]
        is_evident = binom.sf(matches.sum() - 1, len(matches), chance) < self._SIGNIFICANCE
        return _in_whole_queries(bits[places] & is_evident, rows)

    def after(self, encoder: ColumnEncoder, new: Rows, repeated: int) -> Self:
        """Return the memory after an update of `new` rows and so many `repeated` ones."""
        bits, hashes = np.unpackbits(self.bits).view(bool), row_hashes(_cells(encoder, new))
        if (fullness := bits.mean()) > self._MOST_FULL:  # forget some rows, at random
            draws = np.random.default_rng(hashes.sum()).random(len(bits), "float32")
            bits &= draws < self._LEAST_FULL / fullness
        bits[hashes % len(bits)] = True
        counts = {"learnt": self.learnt + len(new), "repeated": self.repeated + repeated}
        return dataclasses.replace(self, bits=np.packbits(bits), **counts)


def _cells(encoder: ColumnEncoder, rows: Rows) -> np.ndarray:
    """Return a whole number for each cell that the model reads, and last for the exposure."""
    first_features = encoder.first_features
    numbers = np.c_[rows.x[:, [first_features[c.name] for c in encoder.columns]], rows.exposure]
    cells = np.nan_to_num(numbers + 0.0, nan=np.inf).view("int64")  # -0.0 + 0.0 is 0.0
    slots = {column.name: slot for slot, column in encoder.key_slots.items()}
    for index, column in enumerate(encoder.columns):
        if column.num_codes is not None and column.num_keys:  # rare levels share a code
            cells[:, index] = rows.keys[:, slots[column.name]]
    return cells


def _chances(values: np.ndarray, is_measured: bool) -> np.ndarray:
    """Estimate, for each of the values of distinct rows, the chance that a new row has it too."""
    codes = pd.factorize(values)[0]
    others = np.bincount(codes)[codes] - 1
    return (others + (_NEW_MEASUREMENT if is_measured else 1)) / len(values)


def _disagreements(features: np.ndarray, targets: np.ndarray) -> int:
    """Count the combinations of features that occur with more than one target."""
    return int((pd.Series(targets).groupby(features).nunique() > 1).sum())


def _in_whole_queries(is_repeat: np.ndarray, rows: Rows) -> np.ndarray:
    """A ranker's row repeats only if the whole of its query does."""
    if rows.queries is None:
        return is_repeat
    return pd.Series(is_repeat).groupby(rows.groups).transform("all").to_numpy()
