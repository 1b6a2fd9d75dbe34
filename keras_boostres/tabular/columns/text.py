"""Columns of text."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres._typing import Tensor
from keras_boostres.tabular.columns.category import Category
from keras_boostres.tabular.columns.string_ops import NumpyOps, TensorOps, distinct_texts, hashed

MAX_WORDS = 400
_SAMPLE = 2000
_FEWEST_TEXTS = 30
# Scripts without blanks are read a character at a time.
_BREAKS = [
    (r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}!?]", r" \0 "),
    (r"'", ""),
    (r"[^\pL\pM\pN\p{So}!?]+", " "),
]


@dataclasses.dataclass
class Text(Category):
    """A category whose first `num_words` words count too."""

    kind = "text"

    num_words: int = 0

    @classmethod
    def fit(cls, values: pd.Series, levels: Sequence[Any] = ()) -> Self | None:  # type: ignore[override]
        """Return the column if it holds many different phrases, made of words that recur."""
        cells = distinct_texts(values.iloc[:: len(values) // 50_000 + 1])[0][:-1][:_SAMPLE]
        has_blank = pd.Series(cells, dtype=object).str.contains(r"\S\s+\S|[^\x00-\u0dff]{2}")
        if len(cells) <= _FEWEST_TEXTS or has_blank.mean() < 0.3:
            return None
        words = _words(cells).explode().dropna()
        counts = words.map(words.value_counts())
        recurs = words.str.contains(r"[^\W\d]").astype(bool) & (counts >= 3)
        # Reference numbers, and the wording that all cells share, say nothing either way.
        is_shared = counts > 0.95 * len(cells)
        is_telling = ~is_shared & ~words.str.contains(r"\d").astype(bool)
        is_text = (recurs & ~is_shared).mean() > 0.3 or recurs[is_telling].mean() > 0.2
        return cls.of_words(values) if is_text else None

    @classmethod
    def of_words(cls, values: pd.Series) -> Self:
        column = super().fit(values)
        cells = distinct_texts(values)[0]
        lengths = _words(cells[:: len(cells) // (5 * _SAMPLE) + 1]).map(len)
        column.num_words = int(np.clip(2 * lengths.quantile(0.99), 8, MAX_WORDS))
        return column

    @property
    def num_keys(self) -> int:
        return 1 + self.num_words

    def describe(self) -> str:
        return f"text of {self.num_levels:,} different values, read to word {self.num_words}"

    def identifies_rows(self, values: pd.Series) -> bool:
        return False

    def _keys(self, levels: Any) -> Tensor:
        import tensorflow as tf

        words = tf.strings.split(
            TensorOps.rewrite(tf.convert_to_tensor(levels, tf.string), _BREAKS)
        )
        keys = words.with_values(hashed(words.values)).to_tensor(shape=[None, self.num_words])
        return tf.concat([super()._keys(levels), keys], axis=1)


def _words(cells: np.ndarray) -> pd.Series:
    return pd.Series(NumpyOps.rewrite(NumpyOps.fold(cells), _BREAKS), dtype=object).str.split()
