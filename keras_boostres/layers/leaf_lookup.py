"""Finds the leaves of a `TreeEnsemble` by table lookups, in standard TensorFlow ops.

The method is QuickScorer's (Lucchese and others, 2015). Every leaf of a tree has a bit. A table
holds, for each bin of each feature, the mask of the leaves that such a value can still reach. The
AND of a row's masks keeps exactly one bit in each tree.

Masks grow with the number of leaves, so a deep tree is cut in two. The masks cover its top, whose
"leaves" are the roots of low subtrees, and a few steps of plain descent cover the rest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import keras
import numpy as np

from keras_boostres._backend.ops import gather, in_pieces, runs_on_tensorflow_kernels
from keras_boostres._backend.prediction import is_serving
from keras_boostres._typing import Tensor

LARGEST = float(np.finfo("float32").max)

_MOST_TABLE_BYTES = 2**26
_BYTES_AT_ONCE = 2**20  # The masks of so many rows stay in the processor's cache.
_JOINT_BINS = 128  # Features with few bins share one table of at most this many rows.
_MOST_WORDS = 7  # The exponent of a float32 can tell 7 x 32 bits apart.
# Nanoseconds on one core, for each row and tree. Only their ratios matter.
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


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`. TensorFlow's `gather_nd` copies short rows faster than `gather`."""
    if not runs_on_tensorflow_kernels():
        return gather(values, indices)
    import tensorflow as tf

    return tf.gather_nd(tf.convert_to_tensor(values), tf.expand_dims(indices, -1))


class LeafLookup:
    """Keeps a layer's lookup tables, which are made from its weights at the first call.

    A trace holds the tables as constants, so it checks that the trees are still the same.
    """

    def __init__(self, num_features: int, categorical: tuple[int, ...], rounding: str | None):
        self.num_features, self.categorical, self.rounding = num_features, categorical, rounding
        self._snapshot: Sequence[Tensor] = ()
        self._tables: _Tables | None = None

    def leaves(
        self, x: Tensor, weights: Sequence[keras.Variable], descend: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return what `descend(x)` does. `weights` are the fields of `Nodes`, in their order."""
        if not runs_on_tensorflow_kernels():
            return descend(x)
        import tensorflow as tf

        with tf.init_scope():
            if not (self._snapshot and self._is_current(weights)):
                nodes = Nodes(*(weight.numpy() for weight in weights))
                self._tables = _Tables.if_quicker(
                    nodes, self.num_features, self.categorical, self.rounding
                )
                self._snapshot = [_as_integers(tf.constant(part)) for part in nodes[: len(weights)]]
        if (tables := self._tables) is None:
            return descend(x)
        if is_serving():
            return tables.leaves(x)
        look_up = functools.partial(in_pieces, tables.leaves, x, tables.rows_at_once)
        if tf.executing_eagerly():
            return look_up()
        return tf.cond(self._is_current(weights), look_up, lambda: descend(x))

    def _is_current(self, weights: Sequence[keras.Variable]) -> Tensor:
        import tensorflow as tf

        pairs = zip(weights, self._snapshot, strict=True)
        return tf.reduce_all([tf.reduce_all(_as_integers(w.value) == old) for w, old in pairs])


class LeafOrder:
    """Numbers each tree's leaves from left to right, so that the leaves under a node are a range.

    Args:
        roots: Each tree's first node.
        children: `(nodes, 2)`.
        is_split: Whether each node is followed further. The others count as leaves.

    Attributes:
        levels: The splits at each depth.
        leaves: All leaves, tree by tree and from left to right.
        tree: Each node's tree.
        first: The number, within its tree, of the leftmost leaf under each node.
        count: How many leaves lie under each node.
    """

    def __init__(self, roots: np.ndarray, children: np.ndarray, is_split: np.ndarray) -> None:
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


class _Masks:
    """Makes the masks of the trees' tops. Each is `(words, trees)`, with a bit for each leaf."""

    def __init__(self, nodes: Nodes, order: LeafOrder) -> None:
        self.nodes, self.order, self.children = nodes, order, nodes.successors.reshape(-1, 2)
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


class _Tables:
    """The constants of one forest, and the ops that read them.

    A value's bin is the number of its feature's `edges` below it. Features with few bins are
    looked up together: each bin has an offset, and the sum of a group's offsets is its mask.
    """

    @classmethod
    def if_quicker(
        cls, nodes: Nodes, num_features: int, categorical: tuple[int, ...], rounding: str | None
    ) -> Self | None:
        """Return None where the descent alone is quicker, or the tables would be too large."""
        children = nodes.successors.reshape(-1, 2)
        is_split = children[:, 0] > np.arange(len(children))
        if not is_split.any():  # The layer may not have been filled in yet.
            return None
        whole = LeafOrder(nodes.roots, children, is_split)
        # A source is a numeric feature, or `num_features` plus the position of a categorical one.
        sources = nodes.columns - num_features * (nodes.columns >= num_features)
        heights = np.zeros(len(children), int)
        for level in reversed(whole.levels):
            heights[level] = 1 + heights[children[level]].max(axis=1)
        costs = _costs_by_steps(nodes, whole, heights, sources, num_features)
        steps = min(costs, key=costs.__getitem__, default=None)
        if steps is None or costs[steps] > _COST_OF_GENERAL_STEP * len(whole.levels):
            return None
        top = LeafOrder(nodes.roots, children, heights > steps) if steps else whole
        return cls(nodes, top, steps, sources, num_features, categorical, rounding)

    def __init__(
        self,
        nodes: Nodes,
        top: LeafOrder,
        steps: int,
        sources: np.ndarray,
        num_features: int,
        categorical: tuple[int, ...],
        rounding: str | None,
    ) -> None:
        import tensorflow as tf

        masks, splits = _Masks(nodes, top), np.concatenate(top.levels)
        self.features, binned = [], []
        for source in np.unique(sources[splits]):
            own, position = splits[sources[splits] == source], source - num_features
            if position < 0:
                binned.append(masks.numeric(own, source))
            else:
                binned.append(masks.categorical(own, nodes.vocabularies[position]))
            self.features.append(source if position < 0 else categorical[position])
        edges, offsets, self.groups, table = _joined(binned)
        self.num_numeric = sum(feature not in categorical for feature in self.features)
        self.edges, self.offsets = tf.constant(edges), tf.constant(offsets.ravel())
        self.offset_starts = np.arange(0, offsets.size, offsets.shape[1], dtype="int32")[:, None]
        self.masks = tf.constant(table.reshape(len(table), -1).view("int64"))
        self.mask_shape, self.word_type = table.shape[1:], table.dtype
        self.rows_at_once = max(_BYTES_AT_ONCE // table[0].nbytes, 64)
        self.rounding, self.steps, self.tree_starts = rounding, steps, top.tree_starts

        self.first_leaf = int(np.count_nonzero(nodes.successors[::2] > np.arange(len(sources))))
        self.leaf_numbers = None  # `pack` stores the leaves in this order, and older files do not.
        if steps:
            self.column_bits = _column_bits(num_features)
            records = _records(nodes, self.column_bits)
            self.subtrees = tf.constant(records[top.leaves])
            self.successors = tf.constant(records[nodes.successors])
        elif (np.diff(top.leaves) != 1).any():
            self.leaf_numbers = tf.constant(top.leaves - self.first_leaf, tf.int32)

    def leaves(self, x: Tensor) -> Tensor:
        """Return each row's leaf in each tree, as `(rows, trees)`."""
        positions = self._positions(self._reachable(x))
        if self.steps:
            return self._descend(x, take(self.subtrees, positions)) - self.first_leaf
        return positions if self.leaf_numbers is None else take(self.leaf_numbers, positions)

    def _reachable(self, x: Tensor) -> Tensor:
        """Return the AND of each row's masks, as `(rows, words, trees)`."""
        import tensorflow as tf

        raw = tf.gather(tf.transpose(x), np.array(self.features, "int32"))
        values = tf.clip_by_value(raw, -LARGEST, LARGEST)
        if self.rounding and self.num_numeric < len(self.features):
            numbers, codes = values[: self.num_numeric], values[self.num_numeric :]
            values = tf.concat([numbers, getattr(keras.ops, self.rounding)(codes)], 0)
        bins = tf.searchsorted(self.edges, tf.where(tf.math.is_nan(raw), -np.inf, values))
        offsets = take(self.offsets, bins + self.offset_starts)
        num_groups = int(self.groups.max()) + 1
        first, *others = tf.unstack(tf.math.unsorted_segment_sum(offsets, self.groups, num_groups))

        reachable = tf.gather(self.masks, first)
        for rows in others:
            # Without this order, all the gathers would run first and overflow the cache.
            with tf.control_dependencies([reachable]):
                reachable = tf.bitwise.bitwise_and(reachable, tf.gather(self.masks, rows))
        words = tf.reshape(tf.bitcast(reachable, self.word_type), (-1, *self.mask_shape))
        return words[..., : len(self.tree_starts)]

    def _positions(self, words: Tensor) -> Tensor:
        """Return the place of each tree's one bit among all trees' leaves.

        As a float, a word with one bit is a power of two, and its exponent says which bit it is.
        """
        import tensorflow as tf

        powers, exponent_of_first_bit = tf.cast(words, tf.float32), 127
        if (num_words := self.mask_shape[0]) > 1:
            scales = 2.0 ** (32 * np.arange(num_words) - 126)
            powers, exponent_of_first_bit = tf.matmul(scales[None].astype("float32"), powers), 1
        exponents = tf.bitwise.right_shift(tf.bitcast(tf.squeeze(powers, 1), tf.int32), 23)
        return exponents + (self.tree_starts - exponent_of_first_bit).astype("int32")

    def _descend(self, x: Tensor, records: Tensor) -> Tensor:
        """Walk down the last steps from the nodes of `records`, and return the nodes reached."""
        import tensorflow as tf
        from tensorflow import bitwise

        missing, finite = tf.math.is_nan(x), tf.clip_by_value(x, -LARGEST, LARGEST)
        table = tf.concat([tf.where(missing, side, finite) for side in (-np.inf, np.inf)], 1)
        row_starts = tf.range(0, tf.size(table), table.shape[1])[:, None]
        table = tf.reshape(table, [-1])
        for _ in range(self.steps):
            lower_half = tf.cast(records, tf.int32)
            thresholds = tf.bitcast(tf.cast(bitwise.right_shift(records, 32), tf.int32), tf.float32)
            columns = bitwise.bitwise_and(lower_half, 2**self.column_bits - 1)
            goes_right = tf.cast(take(table, row_starts + columns) > thresholds, tf.int32)
            left = bitwise.right_shift(lower_half, self.column_bits)
            records = take(self.successors, left + goes_right)
        return bitwise.right_shift(tf.cast(records, tf.int32), self.column_bits + 1)


def _costs_by_steps(
    nodes: Nodes, order: LeafOrder, heights: np.ndarray, sources: np.ndarray, num_features: int
) -> dict[int, float]:
    """Estimate the time of a lookup for each number of steps that could be left to the descent."""
    splits = np.concatenate(order.levels)
    heights, sources, trees = heights[splits], sources[splits], order.tree[splits]
    # The last steps read only numeric splits, and a node's number must fit in its record.
    most_steps = heights[sources >= num_features].min(initial=len(order.levels)) - 1
    if 2 * len(nodes.columns) << _column_bits(num_features) >= 2**31:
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


def _records(nodes: Nodes, column_bits: int) -> np.ndarray:
    """Pack each node into one int64, since gathers are the slowest part of a step.

    From the highest bits down, it holds the threshold, twice the node's number, and the column.
    """
    lower_half = 2 * np.arange(len(nodes.columns)) << column_bits | nodes.columns
    return nodes.thresholds.view("int32").astype("int64") << 32 | lower_half


def _column_bits(num_features: int) -> int:
    return (3 * num_features).bit_length()


def _running_or(masks: np.ndarray) -> np.ndarray:
    """OR each mask with all before it. NumPy does that several times as fast on int64."""
    flat = masks.reshape(len(masks), -1).view("int64")
    return np.bitwise_or.accumulate(flat).view(masks.dtype).reshape(masks.shape)


def _as_integers(values: Tensor) -> Tensor:
    """Return the bits of floats, so that a comparison finds NaN equal to NaN."""
    import tensorflow as tf

    return tf.bitcast(values, tf.int32) if values.dtype == tf.float32 else values
