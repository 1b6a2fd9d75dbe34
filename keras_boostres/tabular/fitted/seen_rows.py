"""Tells whether an update repeats rows that a model has learnt, without storing any of them."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import binom

from keras_boostres.tabular.columns.copies import copy_hashes, feature_hashes, in_whole_queries
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rows import Rows

# The bits of `SeenRows`: how many there are, and the shares of them that may be set.
_BITS_A_ROW, _FEWEST_BITS, _MOST_BITS = 128, 2**16, 2**24
_LEAST_FULL, _MOST_FULL = 1 / 8, 1 / 4
_MOST_SHARED = 0.2  # if a larger share of the rows have another's features, none is remembered
_SIGNIFICANCE = 1e-3  # of the test that an update has more matches than chance explains
_FEWEST_REPEATS = 0.05  # a smaller share of repeats does less harm than false matches would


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
        hashes = feature_hashes(encoder, rows)
        is_first = ~copy_hashes(encoder, rows).duplicated().to_numpy()
        shared = pd.Series(hashes[is_first]).duplicated(keep=False).mean()
        if shared > _MOST_SHARED:
            return None
        size = int(np.clip(_BITS_A_ROW * len(rows), _FEWEST_BITS, _MOST_BITS))
        # The rows seed the noise, because whoever knew the seed could take the noise away.
        bits = np.random.default_rng(hashes.sum()).random(size, "float32") < _LEAST_FULL
        return cls(np.packbits(bits), shared / len(rows), 0).after(encoder, rows, 0)

    @property
    def repeated_passes(self) -> float:
        """How often, on average, each learnt row has come again."""
        return self.repeated / self.learnt

    def recognise(self, encoder: ColumnEncoder, rows: Rows) -> np.ndarray:
        """Return which rows may have been seen: none, unless more match than chance explains."""
        bits = np.unpackbits(self.bits).view(bool)
        places = feature_hashes(encoder, rows) % len(bits)
        # A new row matches if its bit is set anyway, or if an earlier row had the same features.
        chance = 1 - (1 - bits.mean()) * (1 - self.coincidence) ** self.learnt
        chance += _FEWEST_REPEATS * (1 - chance)
        matches = bits[np.unique(places)]
        is_evident = binom.sf(matches.sum() - 1, len(matches), chance) < _SIGNIFICANCE
        return in_whole_queries(bits[places] & is_evident, rows)

    def after(self, encoder: ColumnEncoder, new: Rows, repeated: int) -> Self:
        """Return the filter after an update of `new` rows and so many `repeated` ones."""
        bits = np.unpackbits(self.bits).view(bool)
        hashes = feature_hashes(encoder, new)
        if (fullness := bits.mean()) > _MOST_FULL:  # forget some rows, at random
            draws = np.random.default_rng(hashes.sum()).random(len(bits), "float32")
            bits &= draws < _LEAST_FULL / fullness
        bits[hashes % len(bits)] = True
        counts = {"learnt": self.learnt + len(new), "repeated": self.repeated + repeated}
        return dataclasses.replace(self, bits=np.packbits(bits), **counts)
