"""Trees as tables of the leaves that each value of a feature leaves open.

Every leaf has a bit. The AND of a row's masks, one a feature, keeps one bit in each tree. The idea
is QuickScorer's (Lucchese and others, 2015).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

_MOST_BYTES = 2**26
_JOINT_BINS = 128  # features with few bins share a table of at most so many rows
# Nanoseconds on one core: for a byte of a mask, a word's leaf, and a tree's level in the descent.
_BYTE_COST, _WORD_COST, _LEVEL_COST = 0.15, 10, 40
LARGEST = float(np.finfo("float32").max)


class Nodes(NamedTuple):
    """What routes a row in a `TreeEnsemble`, under the names of its weights."""

    roots: np.ndarray
    successors: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    vocabularies: np.ndarray = np.zeros((0, 0))
    category_offsets: np.ndarray = np.zeros(0, int)
    category_goes_right: np.ndarray = np.zeros(0, int)


@dataclasses.dataclass(frozen=True)
class LeafMasks:
    """The tables. A value's bin is the number of its feature's `edges` below it, with NaN as -inf.

    Attributes:
        features: Those that are split on, the categorical ones last.
        edges: `(features, bins)`, filled up with infinity.
        steps: `(features, bins)`: what a bin adds to the row number of its feature's group.
        groups: Each feature's. A group has one lookup.
        masks: `(rows, words)`. Word `w * trees + t` holds the w-th run of tree t's leaves.
        leaves: `(words, 1 + bits)`: 0 for a word without a bit, and then each bit's leaf.
    """

    features: np.ndarray
    num_numeric: int
    edges: np.ndarray
    steps: np.ndarray
    groups: np.ndarray
    masks: np.ndarray
    leaves: np.ndarray
    num_trees: int
    words_a_tree: int

    @classmethod
    def of(cls, nodes: Nodes, num_features: int, categorical: tuple[int, ...]) -> Self | None:
        """None where the descent is quicker, or the tables would be too large."""
        trees = _Trees.of(nodes)
        if trees is None:
            return None
        splits = list(_splits_by_feature(nodes, trees.num_splits, num_features, categorical))
        groups = _grouped([split.num_cases for split in splits])
        sizes = [math.prod(splits[i].num_cases for i in group) for group in groups]
        row_bytes = trees.num_words * trees.bits // 8
        cost = _BYTE_COST * len(groups) * row_bytes + _WORD_COST * trees.num_words
        if sum(sizes) * row_bytes > _MOST_BYTES or cost > _LEVEL_COST * trees.num_steps:
            return None

        width = 1 + max(len(split.edges) for split in splits)
        edges = np.full((len(splits), width), np.inf, "float32")
        steps, group_of = np.zeros(edges.shape, "int32"), np.zeros(len(splits), "int32")
        masks, start = np.empty((sum(sizes), trees.num_words), trees.dtype), 0
        for number, group in enumerate(groups):
            table, group_of[group] = trees.all_leaves[None], number
            for index in group:
                split = splits[index]
                edges[index, : len(split.edges)] = split.edges
                steps[index, : len(split.cases)] = len(table) * split.cases
                table = (trees.open_leaves(split)[:, None] & table).reshape(-1, trees.num_words)
            steps[group[0]] += start
            masks[start : start + len(table)], start = table, start + len(table)
        features = np.array([split.feature for split in splits], "int32")
        numeric = sum(isinstance(split, _NumericSplits) for split in splits)
        layout = trees.leaves, len(nodes.roots), trees.words_a_tree
        return cls(features, numeric, edges, steps, group_of, masks, *layout)


class _NumericSplits:
    """The splits on one feature. Case 0 is a missing value, and each other bin is a case."""

    def __init__(self, feature: int, indices: np.ndarray, nodes: Nodes) -> None:
        self.feature, self.indices = feature, indices
        self.edges = np.unique(np.r_[np.float32(-np.inf), nodes.thresholds[indices]])
        self.cases = np.arange(len(self.edges) + 1)
        self.num_cases = len(self.cases)
        self.ranks = np.searchsorted(self.edges, nodes.thresholds[indices])
        self.missing_goes_right = nodes.columns[indices] != feature

    def goes_right(self, cases: np.ndarray) -> np.ndarray:
        """`(cases, splits)`."""
        return np.where(cases[:, None] > 0, cases[:, None] > self.ranks, self.missing_goes_right)


class _CategoricalSplits:
    """Each known category has a bin that holds it alone. The cases are the layer's codes."""

    def __init__(self, feature: int, indices: np.ndarray, nodes: Nodes, known: np.ndarray) -> None:
        self.feature, self.indices, known = feature, indices, known[~np.isnan(known)]
        # Processors flush subnormal numbers to zero.
        below = np.where(known == 0, -np.finfo("float32").tiny, np.nextafter(known, -np.inf))
        self.edges = np.r_[-np.inf, np.c_[below, known].ravel()]
        self.cases = np.zeros(len(self.edges) + 1, int)
        self.cases[0], self.cases[2::2] = 1, 2 + np.arange(len(known))
        self.num_cases = 2 + len(known)
        self.offsets, self.table = nodes.category_offsets[indices], nodes.category_goes_right

    def goes_right(self, cases: np.ndarray) -> np.ndarray:
        return self.table[cases[:, None] + self.offsets] > 0


_Splits = _NumericSplits | _CategoricalSplits


def _splits_by_feature(
    nodes: Nodes, num_splits: int, num_features: int, categorical: tuple[int, ...]
) -> Iterator[_Splits]:
    columns = nodes.columns[:num_splits]
    columns = np.where(columns < 2 * num_features, columns % num_features, columns)
    for column in np.unique(columns):
        indices, position = np.flatnonzero(columns == column), column - 2 * num_features
        if position < 0:
            yield _NumericSplits(column, indices, nodes)
        else:
            yield _CategoricalSplits(
                categorical[position], indices, nodes, nodes.vocabularies[position]
            )


def _grouped(sizes: list[int]) -> list[list[int]]:
    groups: list[list[int]] = [[]]
    for index in np.argsort(sizes, kind="stable").tolist():
        if groups[-1] and sizes[index] * math.prod(sizes[i] for i in groups[-1]) > _JOINT_BINS:
            groups.append([])
        groups[-1].append(index)
    return groups


class _Trees:
    """Numbers each tree's leaves from left to right, so that a node's are a range of bits."""

    @classmethod
    def of(cls, nodes: Nodes) -> Self | None:
        """None if there is no split, as in a layer that has not been filled in."""
        children = nodes.successors.reshape(-1, 2)
        splits = int(np.count_nonzero(children[:, 0] > np.arange(len(children))))
        return cls(nodes.roots, children, splits) if splits else None

    def __init__(self, roots: np.ndarray, children: np.ndarray, num_splits: int) -> None:
        self.children, self.num_splits = children, num_splits
        levels = [roots[roots < num_splits]]
        while len(levels[-1]):
            below = children[levels[-1]].ravel()
            levels.append(below[below < num_splits])
        self.num_steps = len(roots) * (len(levels) - 1)
        self.counts, self.firsts, self.tree_of = np.zeros((3, len(children)), int)
        self.counts[num_splits:], self.tree_of[roots] = 1, np.arange(len(roots))
        for level in reversed(levels):
            self.counts[level] = self.counts[children[level]].sum(axis=1)
        for level in levels:
            left, right = children[level].T
            self.firsts[left] = self.firsts[level]
            self.firsts[right] = self.firsts[level] + self.counts[left]
            self.tree_of[left] = self.tree_of[right] = self.tree_of[level]

        most = self.counts[roots].max()
        self.bits = 8 if most <= 8 else 16 if most <= 16 else 32
        self.dtype, self.num_trees = np.dtype(f"uint{self.bits}"), len(roots)
        self.words_a_tree = int(-(-most // self.bits))
        together = 64 // self.bits  # words are ANDed as int64
        self.num_words = -(-self.words_a_tree * len(roots) // together) * together

    @functools.cached_property
    def leaves(self) -> np.ndarray:
        leaves = np.zeros((self.num_words, 1 + self.bits), "int32")
        words, bits = self._places(np.arange(self.num_splits, len(self.children)))
        leaves[words, 1 + bits] = np.arange(len(words))
        return leaves

    @functools.cached_property
    def all_leaves(self) -> np.ndarray:
        masks = np.zeros(self.num_words, self.dtype)
        words, bits = self._places(np.arange(self.num_splits, len(self.children)))
        np.bitwise_or.at(masks, words, (1 << bits).astype(self.dtype))
        return masks

    def open_leaves(self, splits: _Splits) -> np.ndarray:
        """`(cases, words)`: the leaves that no split on this feature turns away from."""
        firsts, counts = self.firsts[splits.indices], self.counts[splits.indices]
        spans = (firsts + counts - 1) // self.bits - firsts // self.bits + 1
        # One entry for each split and each word that it has leaves in, ordered by word.
        owners = np.repeat(np.arange(len(spans)), spans)
        runs = np.arange(len(owners)) + (firsts // self.bits - np.cumsum(spans) + spans)[owners]
        words = runs * self.num_trees + self.tree_of[splits.indices][owners]
        order = np.argsort(words)
        owners, runs = owners[order], runs[order]
        words, starts = np.unique(words[order], return_index=True)
        left, right = (
            self._bits_of(side, runs) for side in self.children[splits.indices[owners]].T
        )

        masks = np.tile(self.all_leaves, (splits.num_cases, 1))
        bounds = [*range(0, splits.num_cases, 64), splits.num_cases]  # which bounds the memory
        for low, high in itertools.pairwise(bounds):
            closed = np.where(splits.goes_right(np.arange(low, high))[:, owners], left, right)
            masks[low:high, words] &= ~np.bitwise_or.reduceat(closed, starts, axis=1)
        return masks

    def _places(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runs, bits = np.divmod(self.firsts[leaves], self.bits)
        return runs * self.num_trees + self.tree_of[leaves], bits

    def _bits_of(self, nodes: np.ndarray, runs: np.ndarray) -> np.ndarray:
        first = self.firsts[nodes] - runs * self.bits
        low, high = np.clip([first, first + self.counts[nodes]], 0, self.bits)
        return ((1 << high) - (1 << low)).astype(self.dtype)
