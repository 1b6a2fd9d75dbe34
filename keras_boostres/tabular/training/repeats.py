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
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.training.folds import MIN_ROWS

# Equal rows are copies if chance would give a row fewer equals than this, on average.
_UNLIKELY = 0.05
# A measurement that no other row has is taken to recur as often as if this many rows had it.
_NEW_MEASUREMENT = 0.001
# A table of fewer distinct rows than this, each that frequent on average, has no copies: it counts
# the outcomes of a few cases.
_FEW_CASES, _ROWS_A_CASE = 100, 5
# Features recur on their own if their targets disagree this often, relative to shuffled targets.
_FREE_TARGETS = 0.25

# The bits of `SeenRows`: how many there are, and the shares of them that may be set.
_BITS_A_ROW, _FEWEST_BITS, _MOST_BITS = 128, 2**16, 2**24
_LEAST_FULL, _MOST_FULL = 1 / 8, 1 / 4
_MOST_SHARED = 0.2  # if a larger share of the rows have another's features, none is remembered
_SIGNIFICANCE = 1e-3  # of the test that an update has more matches than chance explains
_FEWEST_REPEATS = 0.05  # a smaller share of repeats does less harm than false matches would


def row_hashes(*parts: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of these matrices, set side by side."""
    table = pd.concat([pd.DataFrame(part) for part in parts], axis=1)
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def find_originals(encoder: ColumnEncoder, rows: Rows, *, are_unique: bool = False) -> np.ndarray:
    """Return, for each row, the index of the first row of which it is a copy, or else its own.

    Equal rows are copies if a table of this size would hardly have them by chance.

    Args:
        are_unique: Whether rows are known never to be equal by chance.
    """
    # A case is a distinct row, with its target. `firsts` has the first row of each.
    cells, themselves = _cells(encoder, rows), np.arange(len(rows))
    hashes = row_hashes(cells, rows.y)
    _, firsts, cases = np.unique(hashes, return_index=True, return_inverse=True)
    if are_unique or len(firsts) == len(rows):
        return firsts[cases]
    if len(firsts) < min(_FEW_CASES, len(rows) / _ROWS_A_CASE):
        return themselves

    # Work out how many equal rows each case is expected to have by chance.
    features, targets = pd.factorize(row_hashes(cells))[0], row_hashes(rows.y)
    shuffled = np.random.default_rng(0).permutation(targets)
    if _disagreements(features, targets) > _FREE_TARGETS * _disagreements(features, shuffled):
        # Features recur with other targets, so only an equal target can be a surprise.
        expected = np.bincount(features)[features[firsts]] * _chances(targets[firsts], True)
    else:
        # The columns are taken to be independent. The last of the cells is the exposure.
        are_measured = [c.kind != "category" and not c.num_keys for c in encoder.columns]
        columns = zip(cells[firsts].T, [*are_measured, True], strict=True)
        expected = len(rows) * np.prod([_chances(*column) for column in columns], axis=0)
    return np.where(expected[cases] < _UNLIKELY, firsts[cases], themselves)


def merge_copies(encoder: ColumnEncoder, rows: Rows, *, are_unique: bool = False) -> Rows:
    """Keep the first of each row's copies, with the weight of them all.

    A ranker's document belongs in every query that has it, so there only whole queries are copies.
    """
    if rows.queries is not None:
        hashes = pd.Series(row_hashes(_cells(encoder, rows), rows.y))
        queries = pd.Series(rows.groups)
        alike = queries.groupby(hashes.groupby(queries).transform("sum"))  # of the same documents
        weights = rows.weights * alike.transform("nunique").to_numpy()
        is_first = (queries == alike.transform("first")).to_numpy()
        return dataclasses.replace(rows, weights=weights)[is_first]
    originals = find_originals(encoder, rows, are_unique=are_unique)
    if (is_original := originals == np.arange(len(rows))).all():
        return rows
    weights = np.bincount(originals, rows.weights, len(rows))
    return dataclasses.replace(rows, weights=weights)[is_original]


def without_copies_of(training: Rows, validation: Rows, encoder: ColumnEncoder) -> Rows | None:
    """Return the validation rows less the copies of training rows, or None if too few remain."""
    parts = [Rows(r.x, r.keys, r.exposure, r.y, r.weights) for r in (training, validation)]
    originals = find_originals(encoder, Rows.joined(parts))[len(training) :]
    is_copy = _in_whole_queries(originals < len(training), validation)
    return None if is_copy.any() and np.sum(~is_copy) < MIN_ROWS else validation[~is_copy]


@dataclasses.dataclass(frozen=True)
class SeenRows:
    """A noisy Bloom filter of the learnt rows, which tells whether an update repeats them.

    Each row sets one bit, chosen by its features and not by its target. One bit in eight or more is
    set in any case, so a row that was never seen often finds its bit set too. Only many rows
    together are evidence, and nobody can tell whether one person's row was learnt.

    Attributes:
        bits: The filter, packed eight bits to a byte.
        coincidence: The chance that a new row has the features of one given earlier row.
        learnt: How many rows were new when the model learnt them.
        repeated: How many rows it has learnt again.
    """

    bits: np.ndarray
    coincidence: float
    learnt: int
    repeated: int = 0

    @classmethod
    def of(cls, encoder: ColumnEncoder, rows: Rows) -> Self | None:
        """Remember a training table, unless its features are too coarse to tell rows apart."""
        hashes = row_hashes(_cells(encoder, rows))
        # A ranker's document may be in several queries, and counts once.
        _, firsts = np.unique(row_hashes(hashes, rows.y), return_index=True)
        distinct = hashes if rows.queries is None else hashes[firsts]
        shared = pd.Series(distinct).duplicated(keep=False).mean()
        if shared > _MOST_SHARED:
            return None
        size = int(np.clip(_BITS_A_ROW * len(rows), _FEWEST_BITS, _MOST_BITS))
        # The rows seed the noise, because whoever knew the seed could take the noise away.
        bits = np.random.default_rng(hashes.sum()).random(size, "float32") < _LEAST_FULL
        return cls(np.packbits(bits), shared / len(distinct), 0).after(encoder, rows, 0)

    @property
    def repeated_passes(self) -> float:
        """How often, on average, each learnt row has come again."""
        return self.repeated / self.learnt

    def recognise(self, encoder: ColumnEncoder, rows: Rows) -> np.ndarray:
        """Return which rows may have been seen: none, unless more match than chance explains."""
        bits = np.unpackbits(self.bits).view(bool)
        places = row_hashes(_cells(encoder, rows)) % len(bits)
        # A new row matches if its bit is set anyway, or if an earlier row had the same features.
        chance = 1 - (1 - bits.mean()) * (1 - self.coincidence) ** self.learnt
        chance += _FEWEST_REPEATS * (1 - chance)
        matches = bits[np.unique(places)]
        is_evident = binom.sf(matches.sum() - 1, len(matches), chance) < _SIGNIFICANCE
        return _in_whole_queries(bits[places] & is_evident, rows)

    def after(self, encoder: ColumnEncoder, new: Rows, repeated: int) -> Self:
        """Return the filter after an update of `new` rows and so many `repeated` ones."""
        bits, hashes = np.unpackbits(self.bits).view(bool), row_hashes(_cells(encoder, new))
        if (fullness := bits.mean()) > _MOST_FULL:  # forget some rows, at random
            draws = np.random.default_rng(hashes.sum()).random(len(bits), "float32")
            bits &= draws < _LEAST_FULL / fullness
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
    """Estimate, for each distinct row's value in one column, the chance that a new row has it too.

    Args:
        is_measured: Whether the values are measurements, which seldom recur, or else categories.
    """
    codes = pd.factorize(values)[0]
    others = np.bincount(codes)[codes] - 1
    return (others + (_NEW_MEASUREMENT if is_measured else 1)) / len(values)


def _disagreements(features: np.ndarray, targets: np.ndarray) -> int:
    """Count the combinations of features that occur with more than one target."""
    return int((pd.Series(targets).groupby(features).nunique() > 1).sum())


def _in_whole_queries(is_repeat: np.ndarray, rows: Rows) -> np.ndarray:
    """Return the mask, in which a ranker's row stays only if the whole of its query repeats."""
    if rows.queries is None:
        return is_repeat
    return pd.Series(is_repeat).groupby(rows.groups).transform("all").to_numpy()
