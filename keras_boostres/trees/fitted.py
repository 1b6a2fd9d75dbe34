"""Fitted trees in one form, whichever library grew them."""

import dataclasses
from typing import Any, NoReturn

import numpy as np


@dataclasses.dataclass
class Tree:
    """Arrays with one entry a node. Node 0 is the root, and a leaf's children are -1."""

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # lower values go left
    missing_left: np.ndarray
    values: np.ndarray  # (nodes, width)
    ties_left: bool = True
    # A categorical node's (listed categories, whether they go left, whether unknown ones do).
    # Known categories that are not listed go the other way.
    categorical: dict[int, tuple[np.ndarray, bool, bool]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Forest:
    """`link(baseline + sum of the trees)`. Trees of width 1 take turns over the outputs."""

    trees: list[Tree]
    num_features: int
    baseline: np.ndarray
    link: str
    # How a categorical value is made whole: "trunc", "floor" or not at all.
    category_rounding: str | None = None
    # Each categorical feature's known values, where that is more than its nodes list.
    known_categories: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    # The labels that a feature's codes 0, 1, ... stand for.
    category_labels: dict[int, list[Any]] = dataclasses.field(default_factory=dict)


def refuse(fitted: Any, what: str) -> NoReturn:
    raise ValueError(f"from_trees cannot reproduce {type(fitted).__name__} with {what}.")
