"""How a column writes its categories, and the one name that each has."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns import hidden_names, missing
from keras_boostres.tabular.columns.texts import InArrays, Texts, distinct_texts
from keras_boostres.tabular.rare_values import FEW_ROWS

# What a change of dtype adds to a value.
_DTYPE_MARKS = [(r"^(-?\d+)[.,]0$", r"\1"), (r"^(\d{4}-\d\d-\d\d)[ tT]00:00:00$", r"\1")]
_NUMERALS = [
    (r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2"),
    (r"^(-?)0+(\d+(?:\.\d*)?)$", r"\1\2"),
    (r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0+)$", r"\1\2"),
]
_FULL_STOP = [(r"(\pL)\.$", r"\1")]
_BOOLEANS = [("false", "true"), ("0", "1"), ("f", "t"), ("no", "yes"), ("n", "y")]
TRUTH_VALUES = {word for pair in _BOOLEANS for word in pair}


@dataclasses.dataclass(kw_only=True)
class CategoryFormat:
    """Names ignore dtype, padding, letter case and Unicode form, unless training needs them.

    Attributes:
        cased: The names, in lower case, whose letter case tells values apart, as in m and M.
        keeps_zeros: Whether zeros do, as in 01 and 1, or 1.1 and 1.10.
        ignores_full_stop: Whether a full stop after a name's last letter makes no difference.
        missing_words: The names that mean a missing value.
    """

    cased: list[str] = dataclasses.field(default_factory=list)
    keeps_zeros: bool = False
    ignores_full_stop: bool = False
    missing_words: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, values: pd.Series, levels: Sequence[Any] = ()) -> Self:
        """`levels` are known to differ from each other, and not to be missing."""
        cells, indices = distinct_texts(values)
        declared = distinct_texts(pd.Series(levels, dtype=object))[0][:-1]
        exact = set(InArrays.fold(np.r_[cells[np.unique(indices)], declared], ignore_case=False))
        # "Oslo" and "OSLO" are one city, but codes such as "m" and "M" may differ on purpose.
        codes = [name for name in exact if len(name) <= 2 and name.lower() not in ("no", "na")]
        written = cls(
            cased=sorted({*_repeated(codes), *_repeated(set(declared))}), keeps_zeros=True
        )
        names = set(written.names(InArrays, np.array(list(exact), object)))
        merged = InArrays.rewrite(np.array(list(names), object), _NUMERALS)
        written.keeps_zeros = len(set(merged)) < len(names)
        merged = InArrays.rewrite(np.array(list(names), object), _FULL_STOP)
        written.ignores_full_stop = len(set(merged)) == len(names)

        categories = names - set(missing.ALWAYS)
        if categories == names:  # then NA is how this column says that a value is missing
            categories -= {"na"}
        categories |= set(InArrays.fold(declared)) - {""}
        written.missing_words = sorted({*missing.ALWAYS, *missing.UNLESS_A_CATEGORY} - categories)
        return written

    def names(self, ops: Texts, cells: Any) -> Any:
        names = ops.fold(cells)
        if self.cased:
            is_cased = hidden_names.is_among(ops, names, self.cased)
            names = ops.where(is_cased, ops.fold(cells, ignore_case=False), names)
        numerals = [] if self.keeps_zeros else _NUMERALS
        return ops.rewrite(names, _DTYPE_MARKS + numerals + _FULL_STOP * self.ignores_full_stop)

    def spellings(self, codes: dict[str, float]) -> dict[str, float]:
        """`codes`, and those of the other names that mean the same or nothing."""
        others = dict.fromkeys(self.missing_words, np.nan)
        for no, yes in _BOOLEANS:
            if codes.keys() == {no, yes}:
                others |= {words[0]: codes[no] for words in _BOOLEANS}
                others |= {words[1]: codes[yes] for words in _BOOLEANS}
        for name, code in codes.items():
            if name[1:].startswith("00000") and name.isdecimal() and not int(name[1:]):
                others[f"{int(name):.0e}"] = code  # R writes 100000 as 1e+05
        return others | codes

    def _with_rare_hidden(self, names: list[str], counts: np.ndarray) -> list[str]:
        """Hide those of the `names` that few rows have, and `cased`, which is never shown.

        A truth value names nobody, and its other spellings are found from its text.
        """
        self.cased = hidden_names.hide(self.cased)
        return [
            name if count > FEW_ROWS or name in TRUTH_VALUES else hidden
            for name, hidden, count in zip(names, hidden_names.hide(names), counts, strict=True)
        ]


def _repeated(names: Any) -> list[str]:
    folded = pd.Series(InArrays.fold(np.array(list(names), object)))
    return folded[folded.duplicated()].tolist()
