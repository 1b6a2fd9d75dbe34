"""Trees as tables of the leaves that each value of a feature leaves open.

The method is QuickScorer's (Lucchese and others, 2015). Every leaf of a tree has a bit. A table
holds, for each bin of each feature, the mask of the leaves that such a value can still reach. The
AND of a row's masks keeps exactly one bit in each tree.

Masks grow with the number of leaves, so a deep tree is cut in two. The masks cover its top, whose
"leaves" are the roots of low subtrees, and a few steps of plain descent cover the rest.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

LARGEST = float(np.finfo("float32").max)

_MOST_TABLE_BYTES = 2**26
_JOINT_BINS = 128  # Features with few bins share one table of at most this many rows.
_MOST_WORDS = 63  # The exponent of a float64 can tell 63 x 32 bits apart.
# These are nanoseconds on one core, for each row and tree. Only their ratios matter.
_COST_OF_MASK_BYTE, _COST_OF_WORD, _COST_OF_STEP, _COST_OF_GENERAL_STEP = 0.25, 3, 18, 40


class Nodes(NamedTuple):
    """The weights of a `TreeEnsemble` that route a row, under the same names."""

    roots: np.ndarray
    successors: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    vocabularies: np.ndarray = np.zeros((0, 0))
    category_offsets: np.ndarray = np.zeros(0, int)
    category_goes_right: np.ndarray = np.zeros(0, int)


class LeafOrder:
    """Numbers each tree's leaves from left to right, so that the leaves under a node are a range.

    Args:
        roots: Each tree's first node.
        successors: Each node's two children, which for a leaf are the leaf itself.
        is_split: Whether each node is followed further, if some splits are to count as leaves.

    Attributes:
        children: The successors, as `(nodes, 2)`.
        levels: The splits at each depth.
        leaves: All leaves, tree by tree and from left to right.
        tree: Each node's tree.
        first: The number, within its tree, of the leftmost leaf under each node.
        count: How many leaves lie under each node.
    """

    def __init__(
        self, roots: np.ndarray, successors: np.ndarray, is_split: np.ndarray | None = None
    ) -> None:
        self.children = children = successors.reshape(-1, 2)
        if is_split is None:
            is_split = children[:, 0] != children[:, 1]
        self.levels, reached, leaves = [], roots, []
        while len(reached):
            leaves.append(reached[~is_split[reached]])
            self.levels.append(reached[is_split[reached]])
            reached = children[self.levels[-1]].ravel()
        self.levels.pop()

        self.tree, self.first = np.zeros((2, len(children)), int)
        self.tree[roots], self.count = np.arange(len(roots)), np.ones(len(children), int)
        for level in reversed(self.levels):
            self.count[level] = self.count[children[level, 0]] + self.count[children[level, 1]]
        for level in self.levels:
            left, right = children[level].T
            self.first[left] = self.first[level]
            self.first[right] = self.first[level] + self.count[left]
            self.tree[left] = self.tree[right] = self.tree[level]

        self.tree_starts = np.cumsum(self.count[roots]) - self.count[roots]
        unordered = np.concatenate(leaves)
        self.leaves = np.empty_like(unordered)
        self.leaves[self.tree_starts[self.tree[unordered]] + self.first[unordered]] = unordered

    def splits_in_order(self) -> np.ndarray:
        """Return all splits, tree by tree and from left to right, however they are stored."""
        splits = np.concatenate(self.levels)
        return splits[np.lexsort((self.first[self.children[splits, 1]], self.tree[splits]))]


@dataclasses.dataclass(frozen=True)
class LeafMasks:
    """The tables of one forest.

    A value's bin is the number of its feature's `edges` below it, with NaN as -inf. Features with
    few bins are looked up together: the sum of their bins' `offsets` is the number of their mask.

    Attributes:
        features: The features that the tops split on, with the categorical ones last.
        edges: `(features, bins)`, filled up with infinity.
        offsets: `(features, bins)`.
        groups: The group of each feature. A group has one lookup.
        masks: `(masks, words, trees)`.
        top: The order of the nodes that have a bit.
        steps: How far below those nodes the leaves can lie.
    """

    features: np.ndarray
    edges: np.ndarray
    offsets: np.ndarray
    groups: np.ndarray
    masks: np.ndarray
    top: LeafOrder
    steps: int

    @classmethod
    def of(cls, nodes: Nodes, num_features: int, categorical: tuple[int, ...]) -> Self | None:
        """Return None where the descent alone is quicker, or the tables would be too large."""
        whole = LeafOrder(nodes.roots, nodes.successors)
        if not whole.levels:  # The layer may not have been filled in yet.
            return None
        # A source is a numeric feature, or `num_features` plus the position of a categorical one.
        sources = nodes.columns - num_features * (nodes.columns >= num_features)
        heights = np.zeros(len(nodes.columns), int)
        for level in reversed(whole.levels):
            heights[level] = 1 + heights[whole.children[level]].max(axis=1)
        costs = _costs_by_steps(nodes, whole, heights, sources, num_features)
        steps = min(costs, key=costs.__getitem__, default=None)
        if steps is None or costs[steps] > _COST_OF_GENERAL_STEP * len(whole.levels):
            return None
        top = LeafOrder(nodes.roots, nodes.successors, heights > steps) if steps else whole

        maker, splits, features, binned = _MaskMaker(nodes, top), np.concatenate(top.levels), [], []
        for source in np.unique(sources[splits]):
            own, position = splits[sources[splits] == source], source - num_features
            if position < 0:
                binned.append(maker.numeric(own, source))
            else:
                binned.append(maker.categorical(own, nodes.vocabularies[position]))
            features.append(source if position < 0 else categorical[position])
        edges, offsets, groups, masks = _joined(binned)
        return cls(np.array(features, "int32"), edges, offsets, groups, masks, top, steps)


class _MaskMaker:
    """Makes the masks of the trees' tops. Each is `(words, trees)`, with a bit for each leaf."""

    def __init__(self, nodes: Nodes, order: LeafOrder) -> None:
        self.nodes, self.order, self.children = nodes, order, order.children
        bits, self.num_words = _word_layout(order.count[nodes.roots].max())
        filled = np.arange(bits * self.num_words + 1)[:, None] - bits * np.arange(self.num_words)
        self.lowest_bits = ((1 << filled.clip(0, bits)) - 1).astype(f"uint{bits}")
        # Masks are ANDed as int64, so empty trees fill up the last one.
        padding = -len(nodes.roots) % (64 // bits)
        self.all_leaves = np.pad(self._under(nodes.roots).T, [(0, 0), (0, padding)])

    def numeric(self, splits: np.ndarray, feature: int) -> tuple[np.ndarray, ...]:
        """Return a feature's bin edges, each bin's mask number, and the masks. Bin 0 is NaN."""
        thresholds, trees = self.nodes.thresholds[splits], self.order.tree[splits]
        edges = np.unique(np.r_[np.float32(-np.inf), thresholds])
        ranks = np.searchsorted(edges, thresholds)
        left, right = (self._under(side) for side in self.children[splits].T)
        # A split closes its left leaves to every bin above it, and its right ones to the others.
        above, below = np.zeros((2, len(edges) + 1, *self.all_leaves.shape), left.dtype)
        words, trees = np.arange(self.num_words), trees[:, None]
        np.bitwise_or.at(above, (ranks[:, None] + 1, words, trees), left)
        np.bitwise_or.at(below, (ranks[:, None], words, trees), right)
        closed = _running_or(above) | _running_or(below[::-1])[::-1]
        closed[0], missing_goes_right = 0, self.nodes.columns[splits, None] != feature
        np.bitwise_or.at(closed[0], (words, trees), np.where(missing_goes_right, left, right))
        return edges, np.arange(len(closed)), self.all_leaves & ~closed

    def categorical(self, splits: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, ...]:
        """Do the same for categories. Each known one has a bin, and unknown ones lie between."""
        known, splits = known[~np.isnan(known)], splits[np.argsort(self.order.tree[splits])]
        # Processors flush subnormal numbers to zero, so the edge below 0 must be a normal one.
        below = np.where(known == 0, -np.finfo("float32").tiny, np.nextafter(known, -np.inf))
        edges = np.r_[-np.inf, np.c_[below, known].ravel()]
        codes = np.zeros(len(edges) + 1, int)  # These are the codes of `TreeEnsemble.split_inputs`.
        codes[0], codes[2::2] = 1, 2 + np.arange(len(known))

        entries = np.arange(2 + len(known))[:, None] + self.nodes.category_offsets[splits]
        left, right = (self._under(side).T for side in self.children[splits].T)
        closed = np.where(self.nodes.category_goes_right[entries][:, None] > 0, left, right)
        trees, starts = np.unique(self.order.tree[splits], return_index=True)
        masks = np.repeat(self.all_leaves[None], len(closed), axis=0)
        masks[..., trees] &= ~np.bitwise_or.reduceat(closed, starts, axis=2)
        return edges, codes, masks

    def _under(self, nodes: np.ndarray) -> np.ndarray:
        """Return the bits of the leaves under each node, as `(nodes, words)`."""
        first = self.order.first[nodes]
        return self.lowest_bits[first + self.order.count[nodes]] ^ self.lowest_bits[first]


def _costs_by_steps(
    nodes: Nodes, order: LeafOrder, heights: np.ndarray, sources: np.ndarray, num_features: int
) -> dict[int, float]:
    """Estimate the time of a lookup for each number of steps that could be left to the descent."""
    splits = np.concatenate(order.levels)
    heights, sources, trees = heights[splits], sources[splits], order.tree[splits]
    # The last steps read only numeric splits, and a node's number must fit in its record.
    most_steps = heights[sources >= num_features].min(initial=len(order.levels)) - 1
    if 2 * len(nodes.columns) << column_bits(num_features) >= 2**31:
        most_steps = 0
    keys = sources << 32 | nodes.thresholds[splits].view("uint32")
    known = np.count_nonzero(~np.isnan(nodes.vocabularies), axis=1)

    costs: dict[int, float] = {}
    for steps in range(most_steps + 1):
        if min(costs.values(), default=np.inf) < _COST_OF_STEP * steps:
            break
        bits, words = _word_layout(1 + np.bincount(trees[heights > steps]).max())
        if words > _MOST_WORDS:
            continue
        used, bins = np.unique(np.unique(keys[heights > steps]) >> 32, return_counts=True)
        bins[used >= num_features] = known[used[used >= num_features] - num_features]
        groups, mask_bytes = _grouped(bins + 2), words * bits // 8
        table_rows = sum(math.prod(bins[group] + 2) for group in groups)
        if table_rows * mask_bytes * len(nodes.roots) <= _MOST_TABLE_BYTES:
            masking = _COST_OF_MASK_BYTE * mask_bytes * len(groups) + _COST_OF_WORD * words
            costs[steps] = masking + _COST_OF_STEP * (steps + 0.5 if steps else 0)
    return costs


def _word_layout(leaves: int) -> tuple[int, int]:
    """Return the bits of a word, and the words that hold this many leaves."""
    bits = 8 if leaves <= 8 else 16 if leaves <= 16 else 32
    return bits, math.ceil(leaves / bits)


def _grouped(sizes: np.ndarray) -> list[list[int]]:
    """Group the features, so that each group has at most `_JOINT_BINS` combinations of bins."""
    groups: list[list[int]] = [[]]
    for index in np.argsort(sizes, kind="stable").tolist():
        if groups[-1] and sizes[index] * math.prod(sizes[groups[-1]]) > _JOINT_BINS:
            groups.append([])
        groups[-1].append(index)
    return groups


def _joined(binned: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
    """Return all features' edges, their bins' offsets, their groups, and one table of masks."""
    edges = np.full((len(binned), 1 + max(len(each[0]) for each in binned)), np.inf, "float32")
    offsets, group_of = np.zeros(edges.shape, "int32"), np.zeros(len(binned), "int32")
    tables: list[np.ndarray] = []
    for number, group in enumerate(_grouped(np.array([len(masks) for *_, masks in binned]))):
        joint = ~np.zeros_like(binned[0][2][:1])
        for index in group:
            own_edges, mask_of_bin, masks = binned[index]
            edges[index, : len(own_edges)] = own_edges
            offsets[index, : len(mask_of_bin)] = len(joint) * mask_of_bin
            joint = (masks[:, None] & joint).reshape(-1, *masks.shape[1:])
        offsets[group[0]] += sum(map(len, tables))
        group_of[group] = number
        tables.append(joint)
    return edges, offsets, group_of, np.concatenate(tables)


def node_records(nodes: Nodes, num_features: int) -> np.ndarray:
    """Pack each node into one int64, since gathers are the slowest part of a step.

    From the highest bits down, it holds the threshold, twice the node's number, and the column.
    """
    lower_half = 2 * np.arange(len(nodes.columns)) << column_bits(num_features) | nodes.columns
    return nodes.thresholds.view("int32").astype("int64") << 32 | lower_half


def column_bits(num_features: int) -> int:
    """Return the bits that number the columns of `TreeEnsemble.split_inputs`."""
    return (3 * num_features).bit_length()


def _running_or(masks: np.ndarray) -> np.ndarray:
    """OR each mask with all before it. NumPy does that several times as fast on int64."""
    flat = masks.reshape(len(masks), -1).view("int64")
    return np.bitwise_or.accumulate(flat).view(masks.dtype).reshape(masks.shape)
