"""Columns of free text."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns.category import MANY_LEVELS, Category
from keras_boostres.tabular.columns.string_ops import (
    NumpyOps,
    TensorOps,
    distinct_texts,
    hash_texts,
)
from keras_boostres.trees.frames import IN_MEMORY, Source

# Every cell gets the same number of keys, so these bound the memory that a row takes.
_MIN_WORDS, _MAX_WORDS = 8, 400
# So many rows, and so many of their different cells, are enough to tell text from categories.
_SAMPLE_ROWS, _SAMPLE_CELLS = 50_000, 2000
_MIN_PHRASE_SHARE = 0.3  # of the cells; a category has a blank only here and there
_MIN_RECURRENCES = 3  # the words of a language recur, and those of an identifier do not
_TEMPLATE_SHARE = 0.95  # a word that this share of the cells has, like "Order", says nothing
# Text has one of these shares of recurring words: among all its words, or among those that are
# neither part of a template nor reference numbers.
_RECURRING_OF_ALL, _RECURRING_OF_FREE = 0.3, 0.2

# These put a blank between words. Scripts without blanks are read a character at a time.
_WORD_BREAKS = [
    (r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}!?]", r" \0 "),
    (r"'", ""),
    (r"[^\pL\pM\pN\p{So}!?]+", " "),
]


@dataclasses.dataclass
class Text(Category):
    """A category whose first `num_words` words have keys too."""

    kind = "text"

    num_words: int = 0

    @classmethod
    def fit(cls, values: pd.Series, source: Source = IN_MEMORY) -> Self | None:  # type: ignore[override]
        """Return the column if it holds many different phrases, made of words that recur."""
        sample = values.iloc[:: len(values) // _SAMPLE_ROWS + 1]
        cells = distinct_texts(sample)[0][:-1][:_SAMPLE_CELLS]
        if len(cells) <= MANY_LEVELS:
            return None
        is_phrase = pd.Series(cells, dtype=object).str.contains(r"\S\s+\S|[^\x00-\u0dff]{2}")
        if is_phrase.mean() < _MIN_PHRASE_SHARE:
            return None
        words = _split_words(cells).explode().dropna()
        counts = words.map(words.value_counts())
        recurs = words.str.contains(r"[^\W\d]").astype(bool) & (counts >= _MIN_RECURRENCES)
        is_template = counts > _TEMPLATE_SHARE * len(cells)
        is_free = ~is_template & ~words.str.contains(r"\d").astype(bool)
        is_text = (recurs & ~is_template).mean() > _RECURRING_OF_ALL
        is_text |= recurs[is_free].mean() > _RECURRING_OF_FREE
        return cls.fit_as_text(values) if is_text else None

    @classmethod
    def fit_as_text(cls, values: pd.Series) -> Self:
        """Return the fitted column, whether or not the values look like text."""
        column = super().fit(values)
        cells = distinct_texts(values)[0]
        lengths = _split_words(cells[:: len(cells) // (5 * _SAMPLE_CELLS) + 1]).map(len)
        column.num_words = int(np.clip(2 * lengths.quantile(0.99), _MIN_WORDS, _MAX_WORDS))
        return column

    @property
    def num_keys(self) -> int:
        return 1 + self.num_words

    def describe(self) -> str:
        return f"text of {self.num_levels:,} different values, read to word {self.num_words}"

    def identifies_rows(self, values: pd.Series, source: Source) -> bool:
        return False

    def _keys(self, levels: Any) -> Tensor:
        spaced = TensorOps.rewrite(tf.convert_to_tensor(levels, tf.string), _WORD_BREAKS)
        words = tf.strings.split(spaced)
        keys = words.with_values(hash_texts(words.values)).to_tensor(shape=[None, self.num_words])
        return tf.concat([super()._keys(levels), keys], axis=1)


def _split_words(cells: np.ndarray) -> pd.Series:
    return pd.Series(NumpyOps.rewrite(NumpyOps.fold(cells), _WORD_BREAKS), dtype=object).str.split()
